import pytest
from django.core import checks
from django.core.management import call_command
from django.db import transaction
from django.test import override_settings

from echomq import Misconfigured


def reported(queues=("default", "mail"), **options):
    entry = {"BACKEND": "echomq.django.Backend", "QUEUES": queues, "OPTIONS": options}
    with override_settings(TASKS={"default": entry}):
        return [f"{message.id} {message.msg}" for message in checks.run_checks()]


def test_good_options_and_the_migration_pass(shop):
    own = {"unique": lambda name: name, "debounce": 5, "group": "{name}", "executor": "process"}
    assert reported(outbox=True, on_commit=True, tasks={"shop.tasks.greet": own}) == []
    call_command("makemigrations", "echomq_outbox", check=True, dry_run=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"retry": 1}, "E001 'retry' is not one of"),
        ({"timeout": "soon"}, "E001 timeout must be"),
        ({"url": "http://:secret@localhost"}, "E001"),
        ({"tasks": ["shop.tasks.echo"]}, "E001 'tasks' is a dict"),
        ({"tasks": {"shop.tasks.echo": {"retries": -1}}}, "E001 for the task 'shop.tasks.echo'"),
        ({"on_commit": "replica"}, "E001 'on_commit' names the database 'replica'"),
        ({"outbox": ["default", "replica"]}, "E001 'outbox' names the database 'replica'"),
        ({"queues": ["default", "mail", "a b"]}, "E002 a queue's name"),
        ({"modules": ["shop.nowhere"]}, "E003 ModuleNotFoundError"),
        ({"tasks": {"shop.tasks.ehco": {}}}, "E003"),
    ],
)
def test_a_bad_option_is_reported(shop, options, expected):
    [message] = reported(**options)
    assert expected in message
    assert "secret" not in message


class OnlyShop:
    def allow_migrate(self, db, app_label, **_):
        return app_label == "shop"


def test_an_outbox_needs_its_app_and_a_routers_consent(shop):
    with override_settings(INSTALLED_APPS=["echomq.django", "shop"]):
        assert "needs 'echomq.django.outbox' in INSTALLED_APPS" in reported(outbox=["default"])[0]
    with override_settings(DATABASE_ROUTERS=[OnlyShop()]):
        assert "E004" in reported(outbox=True)[0]


def test_a_missing_migration_is_named(shop, configure, alias):
    configure(outbox=alias)
    assert checks.run_checks(databases=[alias]) == []
    call_command("migrate", "echomq_outbox", "zero", database=alias, verbosity=0)
    try:
        assert [message.id for message in checks.run_checks(databases=[alias])] == ["echomq.W001"]
        with pytest.raises(Misconfigured, match=r"manage\.py migrate"), transaction.atomic(alias):
            shop.echo.enqueue()
    finally:
        call_command("migrate", database=alias, verbosity=0)
