"""One run: rounds of jobs with a fault in each, then the drain and the audit."""

import itertools
import multiprocessing
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import echomq
from echomq.model.job import SECOND
from tools.chaos import audit, history, producer
from tools.chaos.app import beat
from tools.chaos.deployments import Deployment, Fault
from tools.chaos.rules import QUEUES, TICK
from tools.chaos.workers import Workers
from tools.waiting import wait_until

_PRODUCERS = 2
_SHORT_TIMEOUT = "?timeout=1"  # Shorter than many faults, so that producers are told of failures.
_TIMEOUT = 120
_QUIET = 4.0  # Longer than between heartbeats, which pick up undelivered outbox messages.


def run_rounds(
    deployment: Deployment,
    folder: Path,
    seed: int,
    jobs: int,
    faults: int,
    report: Callable[[str], None],
) -> None:
    """Leave the history in `folder`. The seed fixes the jobs and faults, but not the timing."""
    rng, spawn = random.Random(seed), multiprocessing.get_context("spawn")
    setup = deployment.url + _SHORT_TIMEOUT, folder
    with (
        echomq.App(deployment.url, timeout=_TIMEOUT) as app,
        ProcessPoolExecutor(_PRODUCERS, spawn, producer.prepare, setup) as producers,
    ):
        warm_up = [producers.submit(producer.drain_stale_queue) for _ in range(_PRODUCERS)]
        with Workers(deployment.url, folder) as workers:
            for future in warm_up:
                future.result()
            kinds = [
                Fault("worker killed", workers.kill, 3),
                Fault("worker frozen", workers.freeze, 3),
                *deployment.faults,
            ]
            plan = list(itertools.islice(_shuffled(kinds, rng), faults))
            app.schedule(
                echomq.Recurring("beat", beat.prepare(), every=TICK / SECOND, missed="all")
            )
            turns, done = itertools.count(1), 0
            for number, fault in enumerate(plan):
                opened = time.monotonic()
                quota = -(-(jobs - done) // (faults - number) // _PRODUCERS)
                working = [
                    producers.submit(producer.produce, seed, next(turns), quota)
                    for _ in range(_PRODUCERS)
                ]
                time.sleep(rng.uniform(0.05, 0.25))
                began = time.monotonic()
                fault.inject(random.Random(rng.random()))
                history.write(folder, [history.Injected(fault.name, time.monotonic() - began)])
                done += sum(future.result(_TIMEOUT) for future in working)
                _wait_for_backlog(app, 4 * jobs // faults + 500)
                took = time.monotonic() - opened
                report(f"{number + 1}/{faults} {fault.name}, {took:.1f} s; {done:,} jobs")
            app.unschedule("beat", queue=beat.queue)
            _drain(app, lambda: producers.submit(producer.drain_stale_queue).result())
    for events in audit.take(deployment):
        history.write(folder, events)


def _shuffled(kinds: list[Fault], rng: random.Random) -> Iterator[Fault]:
    """Every kind comes once before any comes twice, so a short run has them all."""
    yield from rng.sample(kinds, len(kinds))
    deck = [fault for fault in kinds for _ in range(fault.weight)]
    while True:
        yield from rng.sample(deck, len(deck))


def _wait_for_backlog(app: echomq.App, most: int) -> None:
    """Producers must not run far ahead, or most jobs would run after the last fault."""

    def is_short() -> bool:
        time.sleep(0.05)
        return sum(app.queue(name).counts().pending for name in QUEUES) <= most

    wait_until(is_short, "the workers to catch up", _TIMEOUT)


def _drain(app: echomq.App, drain_stale_queue: Callable[[], None]) -> None:
    """Wait until no job can move. Parts of a flow that was never admitted stay blocked."""
    last, changed_at = None, 0.0

    def is_over() -> bool:
        nonlocal last, changed_at
        time.sleep(0.1)
        drain_stale_queue()
        counts = [app.queue(name).counts() for name in QUEUES]
        if counts != last:
            last, changed_at = counts, time.monotonic()
            return False
        if any(count.pending or count.active or count.scheduled for count in counts):
            return False
        return not any(count.blocked for count in counts) or time.monotonic() > changed_at + _QUIET

    with suppress(TimeoutError):  # The checker names the jobs that are stuck.
        wait_until(is_over, "the queues to drain", _TIMEOUT / 2)
