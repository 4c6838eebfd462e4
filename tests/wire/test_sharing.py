"""Concurrent enqueues share round trips, and nothing else."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import echomq
from echomq import Admission
from tests.contract.moves import numbered, payloads
from tools.waiting import wait_until


@pytest.fixture
def queue(proxy, prefix):
    with echomq.connect(proxy.url, prefix=prefix, timeout=60) as bus:
        queue = bus.queue("jobs")
        queue.enqueue(b"")
        queue.purge()
        yield queue


def pending(queue):
    return {job.id: job.payload for job in queue.jobs("pending", limit=10_000)}


def from_threads(enqueue, calls):
    """The receipt or error of each call, all started together."""
    start = threading.Barrier(len(calls))

    def call(payload, options):
        start.wait()
        return enqueue(payload, **options)

    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(call, *arguments) for arguments in calls]
    return [future.exception() or future.result() for future in futures]


def from_tasks(aenqueue, calls):
    async def main():
        callers = (aenqueue(payload, **options) for payload, options in calls)
        return await asyncio.gather(*callers, return_exceptions=True)

    return asyncio.run(main())


@pytest.fixture(params=["threads", "tasks"])
def at_once(request):
    if request.param == "threads":
        return lambda queue, calls: from_threads(queue.enqueue, calls)
    return lambda queue, calls: from_tasks(queue.aenqueue, calls)


def test_a_hundred_callers_share_a_few_requests_and_each_gets_its_own_receipt(
    queue, proxy, at_once
):
    proxy.delay, before = 0.1, proxy.requests
    receipts = at_once(queue, [(payload, {}) for payload in numbered(100)])
    proxy.delay = 0
    assert proxy.requests - before < 50
    assert pending(queue) == {r.id: sent for r, sent in zip(receipts, numbered(100), strict=True)}


def test_callers_keep_their_own_options_admissions_and_errors(queue, proxy, at_once):
    kinds = [{}, {"group": "g"}, {"priority": 3}, {"unique": "k"}, {"delay": -1}]
    calls = [(payload, kinds[n % 5]) for n, payload in enumerate(numbered(50))]
    proxy.delay = 0.02
    outcomes = at_once(queue, calls)
    proxy.delay = 0
    for (payload, options), outcome in zip(calls, outcomes, strict=True):
        if "delay" in options:
            assert isinstance(outcome, echomq.InvalidInput)
            continue
        job = queue.get(outcome.id)
        assert {name: getattr(job, name) for name in options} == options
        assert (job.payload == payload) == (outcome.admission is Admission.ENQUEUED)
    assert len(pending(queue)) == 31


def test_callers_that_meet_an_outage_each_get_an_error_and_later_ones_succeed(
    proxy, prefix, at_once
):
    with echomq.connect(proxy.url, prefix=prefix, timeout=1) as bus:
        proxy.refuse()
        errors = at_once(bus.queue(), [(b"refused", {})] * 10)
        assert [type(error) for error in errors] == [echomq.Unavailable] * 10
        assert len(set(map(id, errors))) == 10
        proxy.accept()
        at_once(bus.queue(), [(b"taken", {})] * 10)
        assert payloads(bus.queue().jobs("pending")) == [b"taken"] * 10


def test_more_callers_than_fit_one_command_are_all_answered_in_order(queue):
    receipts = from_tasks(queue.aenqueue, [(payload, {}) for payload in numbered(2500)])
    assert list(pending(queue).items()) == [
        (receipt.id, sent) for receipt, sent in zip(receipts, numbered(2500), strict=True)
    ]


@pytest.mark.parametrize("victim", ["the sender", "one that waits", "one that was sent"])
def test_a_cancelled_caller_takes_no_other_with_it(queue, proxy, victim):
    cancelled = 0 if victim == "the sender" else 3

    async def main():
        await queue.acounts()
        proxy.delay, before = 0.05, proxy.requests
        tasks = [asyncio.create_task(queue.aenqueue(payload)) for payload in numbered(8)]
        await asyncio.sleep(0)
        if victim == "one that was sent":
            await tasks[0]
            await asyncio.sleep(0)
            # This blocks the loop, which so cannot read the reply before the cancellation.
            wait_until(lambda: proxy.requests >= before + 2, "the second batch to be sent")
        assert tasks.pop(cancelled).cancel()
        return [*await asyncio.gather(*tasks), await queue.aenqueue(b"8")]

    receipts = asyncio.run(main())
    proxy.delay = 0
    jobs, others = pending(queue), numbered(9)
    withdrawn = others.pop(cancelled)
    assert [jobs.pop(receipt.id) for receipt in receipts] == others
    assert list(jobs.values()) in ([[]] if victim == "one that waits" else [[], [withdrawn]])
