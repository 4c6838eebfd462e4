"""The project in `project/`, set up in this process, on whichever Django is installed."""

import copy
import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from urllib.parse import urlsplit

import django
import pytest
from django.conf import settings
from django.core.management import call_command
from django.db import connections
from django.test import override_settings

from echomq import Worker
from echomq.django import framework, get_app
from echomq.django.backend import load

PROJECT = Path(__file__).parent / "project"


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """Gives the environment that it needs."""
    env = {"SHOP_DB": str(tmp_path_factory.mktemp("shop") / "db.sqlite3")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOP_DB", env["SHOP_DB"])
        patch.setenv("DJANGO_SETTINGS_MODULE", "shop.settings")
        sys.path.append(str(PROJECT))
        django.setup()
    call_command("migrate", run_syncdb=True, verbosity=0)
    import_module("shop.tasks")
    return env


@pytest.fixture
def configure(project, url):
    """Point the default backend at this test's URL, with these options. Gives its app."""
    overrides, apps = [], []

    def configure(**options):
        tasks = copy.deepcopy(settings.TASKS)
        tasks["default"]["OPTIONS"].update({"url": url, **options})
        overrides.append(override_settings(TASKS=tasks))
        overrides[-1].enable()
        apps.append(get_app())
        return apps[-1]

    yield configure
    for app in apps:
        app.close()
    for override in reversed(overrides):
        override.disable()


@pytest.fixture
def shop(configure):
    configure()
    import_module("shop.models").NewJob.objects.all().delete()
    tasks = import_module("shop.tasks")
    tasks.used_connections.clear()
    return tasks


@pytest.fixture
def drain(shop):
    """Run what is due, then refresh the results."""

    def drain(*results, concurrency=1):
        Worker(load(), ["default", "mail", "spare"], concurrency=concurrency).run(burst=True)
        for result in results:
            result.refresh()

    return drain


@pytest.fixture
def heard():
    """Each signal's name, with its task's id, status and exception at that moment."""
    heard = []
    names = {
        getattr(framework.signals, f"task_{n}"): n for n in ("enqueued", "started", "finished")
    }

    def receive(signal, task_result, **_):
        heard.append((names[signal], task_result.id, task_result.status, sys.exc_info()[0]))

    for signal in names:
        signal.connect(receive)
    yield heard
    for signal in names:
        signal.disconnect(receive)


@pytest.fixture
def manage(project, url):
    """Run `manage.py echomq_worker --burst`."""

    def manage(*args, **options):
        command = [sys.executable, PROJECT / "manage.py", "echomq_worker", "--burst", *args]
        env = {**os.environ, **project, "SHOP_URL": url, "SHOP_OPTIONS": json.dumps(options)}
        env["SHOP_DATABASES"] = json.dumps(settings.DATABASES)
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)

    return manage


@pytest.fixture
def add_database(project):
    """Add a PostgreSQL database to DATABASES as `pg`, with its tables."""

    def add_database(url, **given):
        url = urlsplit(url)
        own = {"HOST": url.hostname, "PORT": url.port, "USER": url.username, "NAME": url.path[1:]}
        own |= {"ENGINE": "django.db.backends.postgresql", **given}
        settings.DATABASES["pg"] = own
        connections.configure_settings(settings.DATABASES)
        call_command("migrate", database="pg", run_syncdb=True, verbosity=0)
        connections["pg"].close()
        return "pg"

    yield add_database
    if "pg" in settings.DATABASES:
        connections["pg"].close()
        connections["pg"].close_pool()
        del connections["pg"], settings.DATABASES["pg"]


@pytest.fixture(params=["sqlite", "postgresql"])
def alias(request, shop, add_database):
    if request.param == "sqlite":
        return "default"
    return add_database(request.getfixturevalue("database_url"))
