"""Claiming and settling for the queues of one server.

Each exchange settles what has ended and claims what `prefetch` allows. An idle queue is not
polled in a loop: a waiter thread blocks on its wake-up marker, and then claims on the spot.

For a backlog of short jobs, a second thread takes turns too. The server then works on one exchange
while the worker runs the jobs of the other.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from echomq.backends.base import Request, Waiter
from echomq.errors import StoreError
from echomq.model import Answer, Completion, Exchange, Exchanged, Job, Nack, Verdict
from echomq.model.job import SECOND
from echomq.model.tuning import BATCH, BYTES, RECORDS_AT_ONCE, WAKE_AGAIN
from echomq.queue.queue import report_missing
from echomq.styles import BLOCKING, ThreadEvent, block
from echomq.worker import logs
from echomq.worker.dispatcher import Dispatcher
from echomq.worker.lifecycle import CANNOT_START, Lifecycle
from echomq.worker.logs import logger
from echomq.worker.permits import Permits
from echomq.worker.prefetch import SLOW, Prefetch, Reservation
from echomq.worker.run import Run, Sent, ServedQueue
from echomq.worker.scheduler import Budget, Relay, Scheduler
from echomq.worker.waiters import Waiters

POLL_EVERY = 1.0
IDLE_POLL_EVERY = 12.0  # On a queue that nobody uses, as some hosts bill for each command.
_BACK_OFF = 0.2  # A wait is this share of the time for which nothing has happened.
REAP_GRACE = 5.0  # After a start, time for everyone to renew their leases.
OUTAGE_GRACE = 12.0  # The same after an outage or a step of the clock, as they may be retrying.
_OUTAGE = 2.0  # An answer that is this late counts as one.
_LAG = 20_000  # By when a claimed job has started, as far as rate limits go.

_BRIEFLY = 0.1  # So that a blocking fetch can begin soon after the last job ends.
_EARLY = 0.15  # A blocking fetch ends so long before its queue's next poll, and does for that.
_HEAD_START = 0.0002  # For a job to begin, with no rival for the GIL.
_UNCOVERED = 0.05  # How often an idle queue is polled until a wait is free for it.
_LEAVE_WITHIN = 1.0  # For the outcomes that are left at the exit.
_TINY_JOB = 0.0005  # One that ends this soon is waited for.
_ONE_WRITE = 64_000  # A server writes about 64 KiB to one client at a time.
_ROW_OVERHEAD = 70
_NOTHING = contextlib.nullcontext()


class Shared(NamedTuple):
    """What all of a worker's fetchers have in common."""

    lifecycle: Lifecycle
    prefetch: Prefetch
    dispatcher: Dispatcher
    permits: Mapping[ServedQueue, Permits]
    worker: int  # Its `worker_key`.
    lease: int
    is_burst: bool
    on_claim: Callable[[], None]
    after_turn: Callable[[], None]


class Fetcher:
    def __init__(self, queues: Sequence[ServedQueue], shared: Shared) -> None:
        self._queues, self._shared, self._prefetch = queues, shared, shared.prefetch
        self._backend, self._event = queues[0].queue.backend, queues[0].event
        self._is_alone = len(queues) == len(shared.prefetch.order)
        self._scheduler = Scheduler("scheduler", shared.lifecycle, self._event)
        self._relay = Relay(self._backend, shared.lifecycle, self._event)
        self._budget = Budget("budget", shared.lifecycle, self._event)
        self.backlogs = self._scheduler, self._relay, self._budget
        # A worker that runs anything does without: a handler can hold the GIL, and a job that the
        # server gave it meanwhile would wait though another worker is idle.
        self._may_block = self._is_alone and len(queues) == 1
        self._waiters = Waiters(queues, shared.lifecycle, self._wait, self._on_marker)

        self.lock = threading.Lock()  # For the next four, and the queues' fields of their fetcher.
        self._in_flight: list[tuple[ServedQueue, ThreadEvent]] = []  # With the lock released.
        self._has_second = False
        self._sleeps_until = 0.0
        self._is_blocking = False

    @property
    def is_busy(self) -> bool:
        is_sending = self._is_blocking or self.lock.locked() or self._in_flight
        return bool(is_sending) or any(queue.unanswered for queue in self._queues)

    def serve(self, is_second: bool = False) -> None:
        while not self._shared.lifecycle.over.is_set():
            with self.lock:
                if is_second and not self._prefetch.is_large:
                    self._has_second = False
                    return self._event.set()
                back_at = self._sleeps_until = self._turn()
            self._shared.after_turn()
            if (wait := back_at - time.monotonic()) > 0:
                self._event.block(wait)
        return self._event.set()  # For the other thread.

    def stop_waiting(self) -> None:
        self._waiters.close()

    def leave_outcomes(self) -> None:
        """At the exit. While a replica hangs, its primary still records what it is sent."""
        if time.monotonic() > self._backend.unconfirmed_at + self._backend.timeout:
            return
        deadline = time.monotonic() + _LEAVE_WITHIN
        for queue in self._queues:
            while time.monotonic() < deadline and (outcomes := _take_outcomes(queue))[0]:
                command, request, _ = self._prepare(queue, Reservation(0, 0, 0), None, *outcomes)
                request.deadline = 0  # One try, which does not wait for the replica.
                with contextlib.suppress(StoreError):
                    block(self._backend.send_request(BLOCKING, queue.name, command, request))

    def _turn(self) -> float:
        """Give each queue the exchange that it needs, and say when to come back."""
        now, queues = time.monotonic(), self._queues
        if len(queues) > 1:
            queues = [queue for queue in self._prefetch.order.copy() if queue.event is self._event]
        for queue in queues:
            must = bool(queue.ended) or queue.is_due or queue.poll_at <= now
            if queue.is_up and (must or queue.more):
                self._exchange(queue, must)
        return self._next_turn()

    def _next_turn(self) -> float:
        now = time.monotonic()
        back_at = min(self._shared.dispatcher.flush(now), now + POLL_EVERY)
        if next_up := self._prefetch.next_queue(now):
            if next_up.event is self._event:
                return 0
            next_up.event.set()
        for queue in self._queues:
            if queue.is_up and not self._is_in_flight(queue):
                back_at = min(back_at, 0 if queue.ended or queue.is_due else queue.poll_at)
                if queue.more and not self._is_alone:  # A slow server's fetcher would not wake it.
                    back_at = min(back_at, now + SLOW)
        return back_at

    def _is_in_flight(self, queue: ServedQueue) -> bool:
        return any(each is queue for each, _ in self._in_flight)

    def _exchange(self, queue: ServedQueue, must: bool) -> None:
        began, permits = time.monotonic(), self._shared.permits[queue]
        is_usual = queue.more and not (queue.unanswered or permits.is_used)
        may_overlap = is_usual and self._prefetch.is_large
        is_second = bool(self._in_flight) and self._is_in_flight(queue)
        if is_second and not may_overlap:
            return
        if not (share := self._prefetch.reserve(queue, began, must and not is_second)):
            return
        queue.is_due, reply = False, None
        if is_resend := bool(queue.unanswered):
            sent = queue.unanswered.popleft()
            # These count only if it had not been run.
            sent = sent._replace(command=sent.command._replace(want=share[0], prefetch=share[1]))
        else:
            asked = share
            if permits.is_used and share.want + share.prefetch == BATCH:
                # No more is claimed than a batch, so the rest is room to name the next one.
                asked = share._replace(prefetch=share.prefetch + BATCH)
            sent = self._prepare(queue, asked, permits.next_answer(), *_take_outcomes(queue))
        command, request, runs = sent
        request.began, request.deadline = began, began + self._backend.timeout
        is_overlapped = may_overlap and any(share[:2])
        try:
            with self._overlapping(queue) if is_overlapped else _NOTHING:
                reply = block(self._backend.send_request(BLOCKING, queue.name, command, request))
        except StoreError as error:
            self._note_outage(queue, sent, error)
        now = time.monotonic()
        # Short jobs wait for the take, so that they run during the next exchange, which is longer.
        asks_first = bool(reply and reply.wanted and permits.is_quick and self._prefetch.is_large)
        if reply:
            # With no room, a marker that it sets is for other workers: it must not wait on that.
            is_full = not share.want and (queue.more or 0 < reply.wake <= reply.now + SECOND)
            more = reply.more or (is_full and bool(reply.wake)) or is_resend
            more = more or is_second or self._is_in_flight(queue)  # Either reply may be the older.
            self._take(queue, reply, more, bool(runs), began, command.answer, not asks_first)
            queue.batch_size = _overlapping_size(reply.jobs) if is_overlapped else BATCH
            if runs:
                queue.timings.add(runs, command.tasks)
            # Another thread may be deciding whether a burst is over, and it takes no lock.
            if runs or reply.jobs:
                queue.busy_at = now
            elif not queue.more:
                queue.empty_at = began
            queue.held.difference_update(runs)
            queue.is_due |= is_resend  # That reply may be an old one.
            _log_refusals(reply.refused, command, is_resend)
        had_permits = bool(command.answer and command.answer.permits)
        self._prefetch.settle(queue, share, reply, now, had_permits)
        if not is_second and (permits.is_used or (reply and reply.wanted)):
            permits.end_claim(command.answer)
            self._ask(queue, reply)
        elif reply and reply.wanted:
            permits.start()  # That ends the overlapping, so the next exchange can ask.
        if asks_first:
            self._shared.dispatcher.dispatch()

    @contextlib.contextmanager
    def _overlapping(self, queue: ServedQueue) -> Iterator[None]:
        """Let the other thread take turns meanwhile. Replies are taken in the order of sending."""
        if not self._has_second:
            with contextlib.suppress(*CANNOT_START):
                self._shared.lifecycle.start_thread("fetcher", self.serve, True)
                self._has_second = True
        ahead, own = self._in_flight[-1:], (queue, ThreadEvent())
        self._in_flight.append(own)
        self.lock.release()
        try:
            yield
        finally:
            for _, answered in ahead:
                answered.block(SLOW)
            self.lock.acquire()
            self._in_flight.remove(own)
            own[1].set()

    def _ask(self, queue: ServedQueue, reply: Exchanged | None) -> None:
        """Tell the limiters what has ended, and take permits for the jobs that are next."""
        permits, wanted = self._shared.permits[queue], reply.wanted if reply else ()
        permits.ask(wanted)
        if wanted or permits.has_news:
            queue.more = queue.is_due = True

    def _prepare(
        self,
        queue: ServedQueue,
        share: Reservation,
        answer: Answer | None,
        runs: Sequence[Run] = (),
        completions: Sequence[Completion] = (),
        nacks: Sequence[Nack] = (),
    ) -> Sent:
        if runs:
            logs.flush_output()  # What they printed is out before anyone hears that they ended.
        now, lease = time.monotonic(), self._shared.lease
        reap = queue.reaping.limit(queue.reaping.heard[0], now)
        tasks = _task_names(sorted(runs, key=lambda run: bool(run.nack)) if nacks else runs)
        claim = *share[:2], lease, _LAG, True
        sender = tasks, self._shared.worker, answer
        command = Exchange(completions, nacks, True, reap, *claim, *sender)
        return Sent(command, Request(now, now + self._backend.timeout, fail_fast=True), runs)

    def _take(
        self,
        queue: ServedQueue,
        reply: Exchanged,
        more: bool,
        has_settled: bool,
        due: float,
        answer: Answer | None = None,
        dispatch: bool = True,
    ) -> None:
        now, shared = time.monotonic(), self._shared
        if reply.jobs:
            grants = shared.permits[queue].grants_for(answer)
            shared.dispatcher.admit(queue, reply.jobs, now, reply.costly, grants)
            if dispatch:
                shared.dispatcher.dispatch()
            shared.on_claim()
        self._hold_off_reaping(queue, reply.now, now, due)
        if queue.fetch_errors:
            logger.info("the queue %s is back", queue.name)
            queue.fetch_errors = []
        if reply.jobs or reply.has_leases or reply.has_messages or has_settled:
            queue.active_at = now
        more = more or bool(reply.wanted)
        queue.fetched_at, queue.more, queue.reap_due = now, more, reply.reap_due
        wait = 0.1 if reply.reap_due else self._poll_interval(queue, now)
        if reply.wake:
            wait = min(shared.permits[queue].delayed((reply.wake - reply.now) / SECOND, now), wait)
        if answer and answer.refused and 0 < reply.wake <= reply.now + WAKE_AGAIN:
            # A wake-up may have overtaken the refusal, so a burst has to ask again.
            queue.due_back_at = max(queue.due_back_at, now + wait)
        queue.poll_at = now + wait
        report_missing(queue.name, reply)
        if reply.schedule_due:
            self._scheduler.add(queue)
        if reply.budget_due:
            self._budget.add(queue)
        if reply.has_messages and (has_settled or not self._relay.is_resting(queue.name)):
            self._relay.add(queue.name)
        if not (more or shared.is_burst or self._waiters.cover(queue)):
            queue.poll_at = min(queue.poll_at, now + _UNCOVERED)

    def _poll_interval(self, queue: ServedQueue, now: float) -> float:
        """No marker tells of a lease, so a poll has to see one before it can run out."""
        longest = min(IDLE_POLL_EVERY, self._shared.lease / SECOND * 0.8)
        return max(POLL_EVERY, min((now - queue.active_at) * _BACK_OFF, longest))

    def _hold_off_reaping(self, queue: ServedQueue, time: int, now: float, due: float) -> None:
        """Whatever kept this worker from the server may have kept others from renewing."""
        reaping, lease = queue.reaping, self._shared.lease / SECOND
        is_late = queue.fetch_errors or now > due + _OUTAGE
        if not queue.fetched_at:
            reaping.hold(now, REAP_GRACE)
        elif is_late or (self._backend.has_real_clock and reaping.is_step(time, now, lease)):
            reaping.hold(now, OUTAGE_GRACE)
        elif now > queue.fetched_at + _OUTAGE:  # There may have been one between two polls.
            reaping.hold(now, REAP_GRACE)
        reaping.heard = time, min(due, now)

    def _note_outage(self, queue: ServedQueue, sent: Sent, error: StoreError) -> None:
        """Its heartbeat does the retrying, so that other queues are not kept waiting."""
        if sent.request.in_doubt:  # Only a resend can learn what it recorded and claimed.
            queue.unanswered.appendleft(sent)
        else:
            queue.ended.extendleft(reversed(sent.runs))
        if not queue.fetch_errors:
            logger.warning("the queue %s is out of reach; retrying: %s", queue.name, error)
        queue.fetch_errors = [*queue.fetch_errors[-1:], str(error)]
        queue.is_up, queue.more = False, True

    def _wait(self, waiter: Waiter, queues: list[ServedQueue]) -> str | None:
        """On a waiter's thread: block until one of these queues may have work, and say which."""
        would_fetch = self._may_block and waiter.can_fetch
        if would_fetch and self._fetch_when_ready(waiter):
            return None
        now = time.monotonic()
        if would_fetch:
            timeout = min(max((now - queues[0].busy_at) * _BACK_OFF, _BRIEFLY), IDLE_POLL_EVERY)
        else:
            timeout = min(self._poll_interval(queue, now) for queue in self._queues)
        return waiter.wait([queue.name for queue in queues], timeout)

    def _on_marker(self, queue: ServedQueue) -> None:
        """The waiter's own thread claims, which spares a job the hop to the fetcher's."""
        with self.lock:
            queue.more = queue.is_due = True
            if self._turn() < self._sleeps_until:
                self._event.set()

    def _fetch_when_ready(self, waiter: Waiter) -> bool:
        """Have the server claim jobs the moment that they come. False if the worker is not idle."""
        [queue] = self._queues
        if not (sent := self._begin_blocking(queue)):
            time.sleep(_TINY_JOB)
            if not (sent := self._begin_blocking(queue)):
                return False
        began, reply = sent.request.began, None
        interval = self._poll_interval(queue, queue.fetched_at)
        timeout = interval - min(interval, 1) * _EARLY
        try:
            reply = waiter.fetch(queue.name, sent.command, timeout, sent.request)
        except StoreError as error:
            with self.lock:
                self._note_outage(queue, sent, error)
        with self.lock:
            if reply:
                # An exchange that ran meanwhile may have learnt of something sooner.
                is_outdated = queue.fetched_at > began and reply.now <= queue.reaping.heard[0]
                poll_at, more = queue.poll_at, reply.more or (is_outdated and queue.more)
                self._take(queue, reply, more, False, began + timeout)
                queue.poll_at = min(queue.poll_at, poll_at) if is_outdated else queue.poll_at
            self._prefetch.settle(None, Reservation(sent.command.want, 0, began), reply, 0)
            if reply and reply.wanted:
                self._ask(queue, reply)
                self._exchange(queue, True)
            self._is_blocking = False
            if self._next_turn() < self._sleeps_until or self._prefetch.quota <= 0:
                self._event.set()
        time.sleep(_HEAD_START)
        return True

    def _begin_blocking(self, queue: ServedQueue) -> Sent | None:
        with self.lock:
            is_idle = queue.is_up and not queue.more
            if not (is_idle and (share := self._prefetch.reserve_all(time.monotonic()))):
                return None
            self._is_blocking = True
            return self._prepare(queue, share, self._shared.permits[queue].empty_answer)


def _overlapping_size(jobs: Sequence[Job]) -> int:
    """How many such jobs the server can send before it turns to the other exchange.

    The rest of a longer reply would wait for that script, and both would then come together.
    """
    count = _ONE_WRITE // (len(jobs[-1].payload) + _ROW_OVERHEAD) if jobs else BATCH
    return count if BATCH // 3 <= count < BATCH else BATCH


def _take_outcomes(queue: ServedQueue) -> tuple[list[Run], list[Completion], list[Nack]]:
    runs, completions, nacks, size, take = [], [], [], 0, queue.ended.popleft
    for _ in range(min(len(queue.ended), BATCH)):
        try:
            run = take()
        except IndexError:  # At the exit, two threads may be taking them.
            break
        runs.append(run)
        if nack := run.nack:
            nacks.append(nack)
            size += len(nack.traceback)
        else:
            job, result = run.job, run.result
            completions.append((job.id, job.attempts, result))
            if result:
                size += len(result)
        if run.records_used:  # Its records may be deleted with it.
            size += run.records_used * (BYTES // RECORDS_AT_ONCE)
        if size >= BYTES:
            break
    return runs, completions, nacks


def _task_names(runs: Sequence[Run]) -> list[str]:
    tasks = [run.task for run in runs]
    if tasks and tasks[0] and tasks.count(tasks[0]) == len(tasks):  # As in most batches.
        return [tasks[0].name] * len(tasks)
    return [task.name if task else "" for task in tasks]


def _log_refusals(refused: dict[int, Verdict], command: Exchange, is_resend: bool) -> None:
    outcomes = [*command.completions, *command.nacks] if refused else []
    for position, verdict in refused.items():
        level = logging.WARNING if verdict is Verdict.STALE else logging.INFO
        # After a long enough outage, the server no longer knows a resend for what it is.
        doubt = ", unless that was done just before the outage" * is_resend
        text = "the outcome of %s was not recorded%s: its lease is %s"
        logger.log(level, text, outcomes[position][0], doubt, verdict)
