"""Run Django's `tests/tasks` on a real server, with EchoMQ in the place of Django's two backends.

Usage: python -m tools.django_suite FOLDER, where FOLDER is `tests` in Django's source.
"""

import itertools
import logging
import sys
import unittest
from concurrent.futures import ThreadPoolExecutor

import django
from django.conf import settings

from echomq import Worker
from tools.servers import Server

# Each must fail, so that the list cannot outlive its reasons.
NOT_APPLICABLE = {
    "test_cannot_get_result": "the immediate backend has no results; this one has",
    "test_cannot_refresh_result": "the immediate backend has no results; this one has",
    "test_cannot_pass_run_after": "the immediate backend cannot defer; this one can",
    "test_throws_keyboard_interrupt": "a task's exception is not raised in the caller of enqueue",
    "test_refresh_result of DummyBackendTestCase": "it edits the dummy backend's own list",
    "test_refresh_result_async": "it edits the dummy backend's own list",
}


def put_in_place(url):
    from django.tasks.backends import dummy, immediate

    from echomq.django import Backend

    prefixes = (f"{url}?prefix=suite{n}" for n in itertools.count())

    class Waiting(Backend):
        """No worker runs. It has the two extras by which tests look into the dummy backend."""

        def __init__(self, alias, params):
            super().__init__(alias, params)
            self.clear()

        def clear(self):
            self.app.use(next(prefixes))
            self._ids = []

        @property
        def results(self):
            return [self.get_result(id) for id in self._ids]

        def enqueue(self, task, args, kwargs):
            return self._note(super().enqueue(task, args, kwargs))

        async def aenqueue(self, task, args, kwargs):
            return self._note(await super().aenqueue(task, args, kwargs))

        def _note(self, result):
            self._ids.append(result.id)
            return result

    class Immediate(Waiting):
        """A worker runs each job, and its result is then read from the server."""

        def _note(self, result):
            with ThreadPoolExecutor(1) as thread:
                thread.submit(Worker(self.app, [result.task.queue_name]).run, burst=True).result()
            return self.get_result(result.id)

    dummy.DummyBackend, immediate.ImmediateBackend = Waiting, Immediate


def cases(suite):
    for each in suite:
        yield from cases(each) if isinstance(each, unittest.TestSuite) else [each]


def main(folder):
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    settings.configure(INSTALLED_APPS=["echomq.django"], DATABASES={"default": database})
    logging.getLogger("echomq").addHandler(logging.NullHandler())
    with Server() as server:
        put_in_place(server.url)
        django.setup()
        suite = unittest.defaultTestLoader.discover(f"{folder}/tasks", top_level_dir=folder)
        for case in cases(suite):
            name = case.id().rpartition(".")[2]
            if NOT_APPLICABLE.keys() & {name, f"{name} of {type(case).__name__}"}:
                unittest.expectedFailure(case)
        result = unittest.TextTestRunner().run(suite)
    return 0 if result.wasSuccessful() and result.testsRun else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
