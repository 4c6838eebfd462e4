import os

DEBUG = True
SECRET_KEY = "only for this example"
ROOT_URLCONF = "shop.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

INSTALLED_APPS = ["echomq.django", "echomq.django.outbox", "shop"]
TASKS = {"default": {"BACKEND": "echomq.django.Backend", "OPTIONS": {"outbox": True, "retries": 5}}}

if name := os.environ.get("PGDATABASE"):
    DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": name}}
else:
    DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.sqlite3"}}
