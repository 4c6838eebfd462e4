"""The tasks, on the app of Django's backend."""

from echomq.django import get_app
from tools.chaos.outbox.tasks import declare

app = get_app()
tasks = declare(app)
