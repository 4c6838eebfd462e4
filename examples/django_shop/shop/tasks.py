from shop.models import Order

try:
    from django.tasks import task
except ImportError:  # Django 5.2
    from django_tasks import task


@task
def confirm(order_id):
    """A job runs again if its worker dies, so this is safe to repeat."""
    order = Order.objects.get(id=order_id)
    if not order.confirmed:
        print(f"Thank you for order {order.id}: {order.quantity} of {order.product}")
        order.confirmed = True
        order.save()
