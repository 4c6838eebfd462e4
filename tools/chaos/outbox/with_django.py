"""`python -m tools.chaos.outbox.with_django PRODUCER SEED` produces through Django's outbox."""

import contextlib
import sys
import time

import django
from django import db
from django.db.transaction import atomic

from echomq import App
from tools.chaos.outbox.workload import INSERT, NEXT_ROW, PAUSE, RollBack, Workload, for_psycopg


def produce(name: str, workload: Workload, app: App) -> None:
    while True:
        try:
            with contextlib.suppress(RollBack), atomic(), db.connection.cursor() as cursor:
                [row] = cursor.execute(for_psycopg(NEXT_ROW), {"producer": name}).fetchone()
                if not (transaction := workload.transaction(row)):
                    time.sleep(PAUSE)
                    continue
                for step in transaction.steps:
                    with contextlib.suppress(RollBack), atomic(savepoint=step.in_savepoint):
                        handles = app.enqueue_many(step.calls)
                        cursor.executemany(for_psycopg(INSERT), step.stored(handles))
                        if step.is_undone:
                            raise RollBack
                if transaction.is_undone:
                    raise RollBack
        except db.Error:
            db.connection.close()
            time.sleep(PAUSE)


if __name__ == "__main__":
    django.setup()
    from tools.chaos.outbox.django_tasks import app, tasks

    name, seed = sys.argv[1:]
    produce(name, Workload(tasks, name, seed), app)
