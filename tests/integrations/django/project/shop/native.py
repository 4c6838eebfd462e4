from echomq import App
from shop.models import NewJob

app = App("memory://")


@app.task
def place(item: str) -> int:
    return NewJob.objects.create(item=item).pk
