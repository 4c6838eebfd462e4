"""The testing kit inside Django's `TestCase`."""

import unittest

import pytest
from asgiref.sync import sync_to_async
from django.db import transaction
from django.test import TestCase

from echomq.django import enqueue_on_commit
from echomq.testing import Kit


@pytest.mark.parametrize("option", ["on_commit", "outbox", None])
def test_jobs_see_the_rows_of_a_test_case(shop, configure, alias, option, heard):
    app = configure(**({option: alias} if option else {}))
    native, rows = app.task(shop.count.func, name="native"), shop.NewJob.objects.using(alias)

    def place(keeps=True):
        with transaction.atomic(alias):
            rows.create(item="tea")
            handle = enqueue_on_commit(native.prepare(alias), using=alias)
            results = [task.enqueue(alias) for task in (shop.count, shop.count_later)]
            transaction.set_rollback(not keeps, alias)
        return handle, results

    def values(handle, results):
        return [handle.result(0), *(r.task.get_result(r.id).return_value for r in results)]

    class Case(TestCase):
        databases = frozenset([alias])

        def setUp(self):
            self.kit = self.enterContext(Kit(app))

        def test_blocking(self):
            placed = place()
            assert len(self.kit.enqueued()) == 3
            assert self.kit.drain() == 3
            assert values(*placed) == [1, 1, 1]
            assert rows.count() == 1

        async def test_async(self):
            placed = await sync_to_async(place)()
            assert await self.kit.adrain() == 3
            assert await sync_to_async(values)(*placed) == [1, 1, 1]

        def test_rollback(self):
            place(keeps=False)
            assert self.kit.drain() == (0 if option else 2)

        def test_capture_too(self):
            with self.captureOnCommitCallbacks(using=alias, execute=True):
                place()
                assert self.kit.drain() == 3
            assert self.kit.drain() == 0

        def test_a_job_writes_and_enqueues(self):
            shop.restock.enqueue(alias)
            assert self.kit.drain() == (2 if option else 3)
            assert rows.count() == 1

    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(Case).run(result)
    assert not "\n".join(text for _, text in result.errors + result.failures)
    assert (result.testsRun, rows.count()) == (5, 0)
