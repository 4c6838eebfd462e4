from django import forms
from django.db import transaction
from django.db.models import F
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_POST

from shop.models import Order, Product
from shop.tasks import confirm


class Basket(forms.Form):
    product = forms.CharField(max_length=50)
    quantity = forms.IntegerField(min_value=1, max_value=1000)


@require_POST
@transaction.atomic
def place_order(request):
    basket = Basket(request.POST)
    if not basket.is_valid():
        return JsonResponse(basket.errors, status=422)
    order = Order.objects.create(**basket.cleaned_data)

    # The job is a row in this transaction, so Valkey may be down just now.
    result = confirm.enqueue(order.id)

    in_stock = Product.objects.filter(name=order.product, stock__gte=order.quantity)
    if not in_stock.update(stock=F("stock") - order.quantity):
        transaction.set_rollback(True)  # This undoes the order and its job.
        return JsonResponse({"detail": "out of stock"}, status=409)
    return JsonResponse({"id": order.id, "job": result.id}, status=201)


def show_order(request, id):
    order = get_object_or_404(Order, id=id)
    return JsonResponse({"id": order.id, "confirmed": order.confirmed})
