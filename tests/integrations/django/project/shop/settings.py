import json
import os

INSTALLED_APPS = ["echomq.django", "echomq.django.outbox", "shop"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["SHOP_DB"]}}
DATABASES.update(json.loads(os.environ.get("SHOP_DATABASES", "{}")))
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
TASKS = {
    "default": {
        "BACKEND": "echomq.django.Backend",
        "QUEUES": ["default", "mail", "spare"],
        "OPTIONS": {
            "url": os.environ.get("SHOP_URL", "memory://"),
            "modules": ["shop.reports"],
            "tasks": {"shop.tasks.count_apart": {"executor": "process"}},
            **json.loads(os.environ.get("SHOP_OPTIONS", "{}")),
        },
    },
    "other": {"BACKEND": "echomq.django.Backend", "OPTIONS": {"url": "memory://"}},
}
