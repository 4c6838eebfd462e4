"""One run: rounds of jobs with a fault in each, then the drain and the audit."""

import itertools
import multiprocessing
import random
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import echomq
from echomq.model.job import SECOND
from tools.chaos import audit, history, producer, uses
from tools.chaos.app import beat
from tools.chaos.deployments import Deployment
from tools.chaos.faults import Fault, IsolatedFault
from tools.chaos.history import Injected, Stuck, Watched, now
from tools.chaos.rules import CLOCK_STEP, LIMITED, PATIENCE, QUEUES, RULES, TICK
from tools.chaos.workers import Workers
from tools.waiting import wait_until

_PRODUCERS = 2
_PROCESSES = _PRODUCERS + 2  # One is for what a fault itself enqueues, and one for limited jobs.
_SHORT_TIMEOUT = "?timeout=1"  # Shorter than many faults, so that producers are told of failures.
_QUIET = 4.0  # Longer than between heartbeats, which pick up undelivered outbox messages.


class UnknownFault(LookupError):
    """The deployment has no fault of that name."""


def run_rounds(
    deployment: Deployment,
    folder: Path,
    seed: int,
    jobs: int,
    faults: int | None,
    only: Iterable[str],
    report: Callable[[str], None],
) -> None:
    """Leave the history in `folder`. The seed fixes the jobs and faults, but not the timing.

    With no number of `faults`, each kind comes once. `only`, unless empty, names the kinds to use.
    """
    spawn = multiprocessing.get_context("spawn")
    setup = deployment.url + _SHORT_TIMEOUT, folder
    with (
        echomq.App(deployment.url, timeout=2 * PATIENCE) as app,
        ProcessPoolExecutor(_PROCESSES, spawn, producer.prepare, setup) as producers,
    ):
        warm_up = [producers.submit(producer.drain_stale_queue) for _ in range(_PROCESSES)]
        with Workers(deployment.url, folder) as workers:
            for future in warm_up:
                future.result()
            run = _Run(deployment, folder, seed, app, producers, workers)
            plan = run.plan(faults, set(only))
            app.schedule(
                echomq.Recurring("beat", beat.prepare(), every=TICK / SECOND, missed="all")
            )
            try:
                with run.pressing_on_limiters():
                    for number, fault in enumerate(plan):
                        opened = time.monotonic()
                        run.round(fault, -(-(jobs - run.acknowledged) // (len(plan) - number)))
                        run.wait_for_backlog(4 * jobs // len(plan) + 500)
                        took, done = time.monotonic() - opened, run.acknowledged
                        step = f"{number + 1}/{len(plan)} {fault.name}"
                        report(f"{step}, {took:.1f} s; {done:,} jobs")
            except TimeoutError as error:
                history.write(folder, [Stuck(fault.name, str(error))])
            app.unschedule("beat", queue=beat.queue)
            run.drain()
            history.write(folder, audit.holdings(deployment))
    for events in audit.take(deployment):
        history.write(folder, events)


class _Run:
    def __init__(
        self,
        deployment: Deployment,
        folder: Path,
        seed: int,
        app: echomq.App,
        producers: ProcessPoolExecutor,
        workers: Workers,
    ) -> None:
        self._deployment, self._folder, self._seed = deployment, folder, seed
        self._app, self._producers, self._workers = app, producers, workers
        self._rng, self._turns = random.Random(seed), itertools.count(1)
        self._steps_back = 0
        self.acknowledged = 0

    def plan(self, count: int | None, only: set[str]) -> list[Fault | IsolatedFault]:
        """Every kind comes once before any comes twice, so a short run has them all."""
        kinds = [
            Fault("worker killed", self._workers.kill, 3),
            Fault("worker frozen", self._workers.freeze, 3),
            *([Fault("server filled", self._fill, 2)] if self._deployment.is_small else []),
            *self._deployment.faults,
        ]
        if unknown := only - (names := {fault.name for fault in kinds}):
            raise UnknownFault(f"no fault {min(unknown)!r}, only: {', '.join(sorted(names))}")
        kinds = [fault for fault in kinds if not only or fault.name in only]
        return list(itertools.islice(_shuffled(kinds, self._rng), count or len(kinds)))

    @contextmanager
    def pressing_on_limiters(self) -> Iterator[None]:
        """All through the faults, jobs and `with` blocks want more than the limiters allow."""
        for name in LIMITED:  # A worker that is ready may not have declared them yet.
            self._app.queue(name).limit(max_pending=RULES[name].queue.max_pending)
            self._app.queue(name).limit_groups(max_pending=RULES[name].group.max_pending)
        end = self._folder / "end-of-limited-jobs"
        arguments = self._seed, next(self._turns), end
        feeder = self._producers.submit(producer.keep_limited_queues_full, *arguments)
        try:
            with uses.outside_jobs(self._app, self._folder, self._seed):
                yield
        finally:
            end.touch()
        feeder.result()

    def round(self, fault: Fault | IsolatedFault, jobs: int) -> None:
        rng = random.Random(self._rng.random())
        if isinstance(fault, IsolatedFault):
            self._isolated_round(fault, jobs, rng)
            return
        fault.prepare()
        working = self._produce(jobs)
        began = now()
        fault.inject(rng)
        history.write(self._folder, [Injected(fault.name, began, now())])
        self._collect(working)

    def _isolated_round(self, fault: IsolatedFault, jobs: int, rng: random.Random) -> None:
        """Long jobs run all through it, and short ones keep coming, until the file `end` exists."""
        injection = fault.prepare(rng)
        self._workers.thaw_all()
        turn, opened = next(self._turns), now()
        end = self._folder / f"end-of-{turn}"
        try:
            self._collect([self._producers.submit(producer.start_long_jobs, turn, end)])
            steady = self._producers.submit(producer.produce_steadily, next(self._turns), end)
            working = self._produce(jobs)
            began = now()
            with injection:
                injected = Injected(fault.name, began, now(), fault.step)
                history.write(self._folder, [injected])
                self._steps_back += fault.step < 0
                time.sleep(fault.watch)
                until = now()
        finally:
            end.touch()
        self._collect([steady, *working])
        # A lease that nobody holds is still active, so none can be lost after this.
        queues = RULES.keys() - LIMITED  # Those are never idle.
        self._wait_for_counts(queues, lambda counts: not counts.active, "every lease to end")
        history.write(self._folder, [Watched(fault.name, opened, injected.ended, until, now())])

    def _fill(self, rng: random.Random) -> None:
        """Fill the server with jobs that each write more than they free, then let them run."""
        parents = self._app.queue("sums")
        parents.pause()
        try:
            self._collect([self._producers.submit(producer.fill, next(self._turns))])
            time.sleep(rng.uniform(0, 1))
        finally:
            parents.resume()
        self._wait_for_counts(
            RULES, lambda counts: counts.pending + counts.scheduled < 50, "the server to drain"
        )

    def _produce(self, jobs: int) -> list[Future[int]]:
        """Start the round's producers, and give them time to get going."""
        quota = -(-jobs // _PRODUCERS)
        working = [
            self._producers.submit(producer.produce, self._seed, next(self._turns), quota)
            for _ in range(_PRODUCERS)
        ]
        time.sleep(self._rng.uniform(0.05, 0.25))
        return working

    def _collect(self, working: list[Future[int]]) -> None:
        self.acknowledged += sum(future.result() for future in working)

    def wait_for_backlog(self, most: int) -> None:
        """Producers must not run far ahead, or most jobs would run after the last fault."""
        self._wait_for_counts(QUEUES, lambda counts: counts.pending <= most, "workers to catch up")

    def _wait_for_counts(
        self, queues: Iterable[str], holds: Callable[[echomq.Counts], bool], what: str
    ) -> None:
        def all_hold() -> bool:
            time.sleep(0.05)
            return all(holds(self._app.queue(name).counts()) for name in queues)

        wait_until(all_hold, what, PATIENCE)

    def drain(self) -> None:
        """Wait until no job can move. Parts of a flow that was never admitted stay blocked."""
        if step := self._steps_back * CLOCK_STEP:  # Delays that began before those last longer.
            began = now()
            for server in self._deployment.primaries():
                server.step_clock(step / SECOND)
            history.write(self._folder, [Injected("", began, now(), step)])
        last, changed_at = None, 0.0

        def is_over() -> bool:
            nonlocal last, changed_at
            time.sleep(0.1)
            self._producers.submit(producer.drain_stale_queue).result()
            counts = [self._app.queue(name).counts() for name in QUEUES]
            if counts != last:
                last, changed_at = counts, time.monotonic()
                return False
            if any(count.pending or count.active or count.scheduled for count in counts):
                return False
            if self._app.bus.backend.run("sums", echomq.model.Exchange()).has_messages:
                return False  # Notices are on their way.
            is_quiet = time.monotonic() > changed_at + _QUIET
            return is_quiet or not any(count.blocked for count in counts)

        with suppress(TimeoutError):  # The checker names the jobs that are stuck.
            wait_until(is_over, "the queues to drain", PATIENCE)


def _shuffled(
    kinds: list[Fault | IsolatedFault], rng: random.Random
) -> Iterator[Fault | IsolatedFault]:
    yield from rng.sample(kinds, len(kinds))
    deck = [fault for fault in kinds for _ in range(fault.weight)]
    while True:
        yield from rng.sample(deck, len(deck))
