"""The outbox's table through the ORM. Every query names its database, so no router moves it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from django import db
from django.apps import apps
from django.conf import settings
from django.db.backends.base.creation import TEST_DATABASE_PREFIX
from django.db.models import BinaryField, Case, Q, Value, When
from django.db.models.functions import Length
from django.db.models.lookups import LessThanOrEqual

from echomq.django import testcase
from echomq.errors import EchoMQError, Misconfigured, Unavailable
from echomq.outbox.table import Stored, Table, Where
from echomq.styles import running_loop
from echomq.tasks.app import App

T = TypeVar("T")

APP, LABEL = "echomq.django.outbox", "echomq_outbox"
_MISSING = ("no such table", 'relation "echomq_outbox" does not exist', "doesn't exist")
_LOOKUPS = {  # For fields of `Where`.
    "destination": "destination",
    "numbers": "number__in",
    "due_by": "due__lte",
    "created_by": "created__lte",
    "sent": "sent",
}
_BODY = Stored._fields.index("body")


def missing_table(alias: str) -> str:
    return f"the database {alias!r} has no outbox table: run `manage.py migrate --database {alias}`"


class ModelTable(Table):
    def __init__(self, app: App, alias: str) -> None:
        self._app, self._alias = app, alias
        self.name = f"{Table.name} on {alias}"
        database = os.path.basename(str(settings.DATABASES[alias].get("NAME", "")))
        self.identity = f"{database} {Table.name}"

    @property
    def is_shared(self) -> bool:  # type: ignore[override]
        """Jobs that stay in memory are a test's, whose rows only its own connection may see."""
        connection = db.connections[self._alias]
        is_in_memory = connection.vendor == "sqlite" and connection.is_in_memory_db()
        return not (is_in_memory or self._app.bus.backend.is_private)

    def _rows(self, where: Where) -> Any:
        rows = apps.get_model(LABEL, "Row").objects.using(self._alias)
        given = {name: value for name, value in where._asdict().items() if value is not None}
        rows = rows.filter(**{_LOOKUPS[name]: given[name] for name in _LOOKUPS if name in given})
        if where.failing:
            rows = rows.filter(failures__gt=0)
        if where.after:
            due, number = where.after
            rows = rows.filter(Q(due__gt=due) | Q(number__gt=number), due__gte=due)
        if where.except_queues:
            rows = rows.exclude(queue__in=where.except_queues)
        if (other := where.except_destination) is not None:  # An index cannot serve `!=`.
            rows = rows.filter(Q(destination__lt=other) | Q(destination__gt=other))
        return rows

    def insert(self, values: list[dict[str, Any]]) -> list[int]:
        """In the app's transaction. An error is Django's own, unless the table is missing."""
        model, connection = apps.get_model(LABEL, "Row"), db.connections[self._alias]
        rows = [model(**each) for each in values]
        try:
            if connection.features.can_return_rows_from_bulk_insert:
                model.objects.using(self._alias).bulk_create(rows, batch_size=1000)
            else:
                for row in rows:
                    row.save(using=self._alias, force_insert=True)
        except db.Error as error:
            if isinstance(explained := self._explain(error), Misconfigured):
                raise explained from None
            raise
        return [row.number for row in rows]

    def _explain(self, error: Exception) -> EchoMQError:
        if any(words in str(error) for words in _MISSING):
            return Misconfigured(missing_table(self._alias))
        return Unavailable(f"cannot use {self.name}: {str(error).partition(chr(10))[0]}")

    def _run(self, work: Callable[[], T], unseen: T) -> T:
        """`unseen` is the answer where only a transaction that is still open could give one."""
        connection = db.connections[self._alias]
        if self.is_shared:
            if not (
                running_loop() or connection.in_atomic_block or testcase.in_transaction(connection)
            ):
                return self._execute(work)
            return testcase.call_on_thread(lambda: self._execute(work), [])
        tests = [c for c in testcase.open_connections() if c.alias == self._alias]
        if any(
            each.in_atomic_block and testcase.in_transaction(each) for each in (connection, *tests)
        ):
            return unseen
        if not running_loop() and tests in ([], [connection]):
            return self._execute(work)
        return testcase.call_on_thread(lambda: self._execute(work), tests)

    def _execute(self, work: Callable[[], T]) -> T:
        connection = db.connections[self._alias]
        options, was_open = connection.settings_dict, connection.connection is not None
        try:
            if not (connection.in_atomic_block or options["AUTOCOMMIT"]):
                connection.set_autocommit(True)
            return work()
        except db.Error as error:
            if not connection.in_atomic_block:
                connection.close()
                if was_open and connection.connection is None:  # The database may have restarted.
                    return self._execute(work)
            raise self._explain(error) from None
        finally:
            # A pool's connections are for everyone, and a test's database is about to be dropped.
            name = str(options["NAME"])
            is_test = name.startswith(TEST_DATABASE_PREFIX) or name == options["TEST"]["NAME"]
            if not connection.in_atomic_block and (is_test or options["OPTIONS"].get("pool")):
                connection.close()

    def select(
        self,
        where: Where,
        order: Sequence[str],
        limit: int,
        offset: int = 0,
        bodies: bool = True,
        largest: int | None = None,
    ) -> list[Stored]:
        names: list[Any] = [name for name in Stored._fields if bodies or name != "body"]
        if bodies and largest is not None:
            is_small = When(LessThanOrEqual(Length("body"), largest), then="body")
            names[_BODY] = Case(is_small, default=Value(b""), output_field=BinaryField())

        def read() -> list[Stored]:
            rows = self._rows(where).order_by(*order).values_list(*names)
            connection = db.connections[self._alias]
            if order and connection.vendor == "postgresql":
                # With a limit that it cannot see, it follows the index even on stale statistics.
                sql, values = rows.query.get_compiler(self._alias).as_sql()
                with connection.cursor() as cursor:
                    cursor.execute(f"{sql} LIMIT (SELECT {limit:d}) OFFSET {offset:d}", values)
                    rows = cursor.fetchall()
            else:
                rows = rows[offset : offset + limit]
            if bodies:
                return [*map(Stored._make, rows)]
            return [Stored._make((*row[:_BODY], b"", *row[_BODY:])) for row in rows]

        return self._run(read, [])

    def update(self, where: Where, values: Mapping[str, Any]) -> int:
        return int(self._run(lambda: self._rows(where).update(**values), 0))

    def delete(self, where: Where) -> None:
        self._run(lambda: self._rows(where).delete(), None)

    def count(self, where: Where, limit: int) -> int:
        return int(self._run(lambda: self._rows(where)[:limit].count(), 0))

    def release(self) -> None:
        for connection in db.connections.all(initialized_only=True):
            if connection.alias == self._alias:
                connection.close()
