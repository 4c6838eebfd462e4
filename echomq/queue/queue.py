"""`Queue`, the interface to one queue: bytes in, bytes out."""

from __future__ import annotations

import logging
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from types import EllipsisType
from typing import Any, NamedTuple, TypeVar, Unpack

from echomq import ids, model
from echomq.backends.base import Backend
from echomq.errors import Gone, InvalidInput, QueueFull, ReplayRefused, Stale, StoreError
from echomq.model import Command, Exchange, Exchanged, Job, NackKind, Receipt, State, Verdict
from echomq.model.job import FOREVER, SECOND
from echomq.model.tuning import BATCH
from echomq.queue import budget, headroom, validation
from echomq.queue.backpressure import timeout_of
from echomq.queue.batching import (
    PLAIN_BATCH,
    EnqueueCoalescer,
    chunks,
    next_enqueue,
    partial_enqueue,
)
from echomq.queue.dependencies import read_cause
from echomq.queue.groups import Group, Pausable
from echomq.queue.job_writes import ProgressCoalescer, RecordCoalescer
from echomq.queue.outbox import relay
from echomq.queue.reaping import ReapLimit
from echomq.queue.reasons import ABSENT, Reason, reasons_for
from echomq.queue.validation import Duration, JobOptions, body, lease_of, micros, whole
from echomq.styles import Style, twins

R = TypeVar("R")
T = TypeVar("T")

logger = logging.getLogger("echomq")

_NO_OPTIONS = model.Options()
_NOT_REPLAYED = {
    Verdict.GONE: "there is no such job",
    Verdict.STALE: "it is not dead",
    Verdict.TAKEN: "another job holds its unique key",
    Verdict.STRANDED: "a job that it depends on did not complete; replay that one",
}
# Dependants go before what they wait on, so that they are removed and not failed.
_PURGE_ORDER = (State.BLOCKED, *(state for state in State if state is not State.BLOCKED))


class Counts(NamedTuple):
    """The number of a queue's jobs in each state."""

    pending: int
    """Jobs that are waiting for a worker or for a limit."""
    active: int
    """Jobs that a worker holds."""
    scheduled: int
    """Jobs that are due later, including retries and sleeps."""
    blocked: int
    """Jobs that are waiting for other jobs or for a signal."""
    dead: int
    """Jobs that failed for good and are still stored."""
    completed: int
    """All the jobs that have ever completed, including those no longer stored."""
    cancelled: int
    """All the jobs that have ever been cancelled, including those no longer stored."""

    @classmethod
    def of(cls, summary: model.Summary) -> Counts:
        live = {name: summary.sizes[State(name)] for name in cls._fields[:5]}
        return cls(**live, completed=summary.totals.completed, cancelled=summary.totals.cancelled)


class Queue(Pausable):
    """One queue. `App.queue` and `Bus.queue` return it.

    Use it to count, pause, limit and clean up the jobs of tasks. You can also use it without tasks,
    with payloads of bytes and your own consumer loop. The methods that take a `Style` are for
    EchoMQ's upper layers, and not for users.

    Attributes:
        name: The queue's name.

    Example:
        >>> queue = connect("memory://").queue("builds")
        >>> receipt = queue.enqueue(b"build 42")
        >>> job = queue.claim(lease=30)
        >>> job.payload
        b'build 42'
        >>> queue.complete(job.id, job.attempts)
    """

    def __init__(self, backend: Backend, name: str) -> None:
        self.backend = backend
        self.name = name
        self.coalescer = EnqueueCoalescer(backend, name)
        self.record_coalescer = RecordCoalescer(backend, name)
        self.progress_coalescer = ProgressCoalescer(backend, name)
        self._reaping = ReapLimit()
        self._worker_names: dict[int, str] = {}

    def __repr__(self) -> str:
        return f"<Queue {self.name!r} on {self.backend!r}>"

    # Sending commands

    def send(self, style: Style, command: Command[R]) -> Coroutine[Any, Any, R]:
        """Run a command of the model on this queue."""
        return self.backend.send(style, self.name, command)

    async def write(self, style: Style, command: Command[R]) -> R:
        """`send`, for a command that a full server may refuse."""
        run = headroom.current_writer()
        send = partial(headroom.send, style, self.backend, self.name, command, run)
        return await headroom.patiently(style, run, send)

    async def send_and_relay(self, style: Style, command: Command[R]) -> R:
        """`send`, for a command that can end jobs: whoever ends one tells its dependants."""
        reply = await self.send(style, command)
        if reply.has_messages:  # type: ignore[attr-defined]
            await relay(style, self.backend, self.name)
        return reply

    async def fetch(
        self, style: Style, wanted: Sequence[str], *, payloads: bool, results: bool
    ) -> AsyncGenerator[Job | None]:
        """The job, or None, for each id. They are read a page at a time."""
        done = 0
        while done < len(wanted):
            page = await self.send(style, model.Get(wanted[done : done + BATCH], payloads, results))
            done += len(page)
            for job in page:
                yield job

    async def admit(
        self,
        style: Style,
        options: Sequence[model.Options],
        payloads: Sequence[bytes],
        receipts: list[T],
        receipts_for: Callable[[list[str], list[model.Admission]], Iterable[T]],
        wait: float | None = None,
    ) -> None:
        """Send checked jobs in batches, adding to `receipts` as each is confirmed.

        Each job waits for room in a full queue for up to `wait`.
        """
        start, limit, run = 0, PLAIN_BATCH, headroom.current_writer()
        while start < len(payloads):
            command, count = next_enqueue(options, payloads, start, limit)
            write = partial(self._admit_some, style, command)
            try:
                reply = await headroom.with_room(style, self.backend, run, write, wait)
            except StoreError as error:
                raise partial_enqueue(receipts, count, error) from error
            receipts += receipts_for(reply.ids, reply.admissions)
            start += len(reply.ids)
            if reply.refused or limit < PLAIN_BATCH:  # Payloads that are refused travel in vain.
                limit = min(2 * len(reply.ids), PLAIN_BATCH)

    async def _admit_some(
        self, style: Style, command: model.Enqueue, past_cap: bool
    ) -> model.Admitted:
        """The jobs before the first that has no room. With none, it raises `QueueFull`."""
        when_full = model.WhenFull.ADMIT if past_cap else model.WhenFull.STOP
        reply = await self.write(style, command._replace(when_full=when_full))
        if not reply.ids:
            raise QueueFull(self.name, *reply.refused[0])
        if run := headroom.current_writer():
            run.has_enqueued = True
        return reply

    # Producing

    async def _enqueue(
        self,
        style: Style,
        payload: bytes,
        *,
        wait_for_room: Duration | None = None,
        **options: Unpack[JobOptions],
    ) -> Receipt:
        """Add a job of raw bytes, and return once the server has stored it.

        Args:
            payload: Up to 16 MiB.
            wait_for_room: How long to wait if the queue or group is at its `max_pending`.
            **options: `JobOptions`, such as `delay`, `priority` and `group`.

        Returns:
            A `Receipt` with the job's id.

        Raises:
            InvalidInput: The payload or an option is not valid.
            QueueFull: The queue or the group had no room in time.
            StoreError: The server did not confirm the write.
        """
        wait = None if wait_for_room is None else timeout_of(wait_for_room)
        checked = validation.job_options(options) if options else _NO_OPTIONS
        payload = body("the payload", payload)
        return Receipt(*await self.coalescer.submit(style, checked, payload, wait))

    enqueue, aenqueue = twins(_enqueue)

    async def _enqueue_many(
        self,
        style: Style,
        payloads: Iterable[bytes],
        *,
        wait_for_room: Duration | None = None,
        **options: Unpack[JobOptions],
    ) -> list[Receipt]:
        """Add many jobs in order. All are checked first, but they are not written atomically.

        Args:
            payloads: The bytes of each job.
            wait_for_room: How long a job waits if the queue or group is at its `max_pending`.
            **options: `JobOptions` for all the jobs, except `id`.

        Returns:
            A `Receipt` for each payload.

        Raises:
            PartialEnqueue: The server failed or the queue was full. It says which jobs were
                written.
        """
        if options.get("id") is not None:
            raise InvalidInput("an id names one job, so enqueue_many takes none")
        checked = validation.job_options(options)
        bodies = [body("a payload", payload) for payload in payloads]
        receipts: list[Receipt] = []
        alike, wait = [checked] * len(bodies), timeout_of(wait_for_room)
        await self.admit(style, alike, bodies, receipts, partial(map, Receipt), wait)
        return receipts

    enqueue_many, aenqueue_many = twins(_enqueue_many)

    # Consuming. Each write is fenced by the lease's token.

    async def _exchange(self, style: Style, command: Exchange) -> Exchanged:
        reply = await self.send_and_relay(style, command)
        report_missing(self.name, reply)
        if reply.budget_due:
            await budget.share_out(style, self.backend, self.name)
        return reply

    async def _try_claim(self, style: Style, want: int, lease: int) -> Exchanged:
        reaping, now, seconds, reap = self._reaping, time.monotonic(), lease / SECOND, FOREVER
        if reaping.heard[0]:
            reap = reaping.limit(reaping.expected(now, seconds), now)
        reply = await self._exchange(
            style, Exchange(promote=True, reap=reap, want=want, lease=lease)
        )
        if self.backend.has_real_clock:
            if reaping.is_step(reply.now, time.monotonic(), seconds):
                reaping.hold(now, seconds)  # Every holder has to renew within a lease.
            reaping.heard = reply.now, now
        return reply

    async def _claim_many(
        self, style: Style, count: int, *, lease: Duration = 30, wait: Duration = 0
    ) -> list[Job]:
        """Take up to `count` jobs, as `claim` takes one, each with this `lease`.

        Returns:
            The jobs. The list is empty if there were none within `wait`.
        """
        whole("count", count, 0)
        lease_micros = micros("lease", lease, positive=True)
        deadline = time.monotonic() + validation.seconds("wait", wait)
        jobs: list[Job] = []
        while len(jobs) < count:
            want = min(count - len(jobs), BATCH)
            try:
                reply = await self._try_claim(style, want, lease_micros)
            except StoreError:
                if jobs:  # Raising would strand these until their leases ran out.
                    break
                raise
            jobs += reply.jobs
            if reply.more:
                continue
            if jobs or (left := deadline - time.monotonic()) <= 0:
                break
            due_in = (reply.wake - reply.now) / SECOND if reply.wake else 1
            await self.backend.wait(style, [self.name], min(left, due_in, 1))
        return jobs

    claim_many, aclaim_many = twins(_claim_many)

    async def _claim(self, style: Style, *, lease: Duration = 30, wait: Duration = 0) -> Job | None:
        """Take the next job, and hold it under a lease.

        Args:
            lease: How long you hold the job. After that, another consumer may get it.
            wait: How long to wait if no job can start now.

        Returns:
            The `Job`, or None. Its `attempts` is the token that `complete`, `fail`, `release`,
            `extend` and `progress` need.
        """
        return next(iter(await self._claim_many(style, 1, lease=lease, wait=wait)), None)

    claim, aclaim = twins(_claim)

    async def _settle(self, style: Style, command: Exchange, id: str, token: int) -> None:
        reply = await self._exchange(style, command)
        require_lease(reply.refused.get(0, Verdict.OK), id, token)

    async def _complete(self, style: Style, id: str, token: int, result: bytes = b"") -> None:
        """Mark a claimed job as completed.

        Args:
            id: The job's id.
            token: The job's `attempts` when you claimed it.
            result: Up to 16 MiB, stored for the job's `keep`.

        Raises:
            LeaseLost: You no longer hold the job.
        """
        completion = (*lease_of(id, token), body("the result", result))
        await self._settle(style, Exchange(completions=[completion]), id, token)

    complete, acomplete = twins(_complete)

    async def _fail(
        self,
        style: Style,
        id: str,
        token: int,
        error: str = "failed",
        *,
        retry_in: Duration | None = None,
        traceback: str = "",
    ) -> None:
        """Record a failure of the claimed job `id`, which you hold under `token`.

        Args:
            error: What went wrong. It is cut to 512 bytes.
            retry_in: Run the job again after this long. With None, the job is dead.
            traceback: More detail. It is cut to 8 KiB.

        Raises:
            LeaseLost: You no longer hold the job.
        """
        nack = model.Nack(
            *lease_of(id, token),
            kind=NackKind.DIE if retry_in is None else NackKind.RETRY,
            delay=0 if retry_in is None else micros("retry_in", retry_in),
            text=validation.clipped(str(error), validation.MAX_ERROR),
            traceback=validation.clipped(str(traceback), validation.MAX_TRACEBACK),
        )
        await self._settle(style, Exchange(nacks=[nack]), id, token)

    fail, afail = twins(_fail)

    async def _release(self, style: Style, id: str, token: int, *, delay: Duration = 0) -> None:
        """Give back the job `id`, which you hold under `token`, without counting a failure.

        Args:
            delay: How long until it can be claimed again.

        Raises:
            LeaseLost: You no longer hold the job.
        """
        nack = model.Nack(*lease_of(id, token), NackKind.RELEASE, micros("delay", delay))
        await self._settle(style, Exchange(nacks=[nack]), id, token)

    release, arelease = twins(_release)

    async def _extend(self, style: Style, id: str, token: int, lease: Duration = 30) -> bool:
        """Renew the lease of the job `id`, which you hold under `token`.

        Args:
            lease: How long from now the lease lasts.

        Returns:
            True if the job has been cancelled, so that you should stop working on it.

        Raises:
            LeaseLost: You no longer hold the job.
        """
        command = model.Extend([lease_of(id, token)], micros("lease", lease, positive=True))
        [verdict] = await self.send(style, command)
        require_lease(verdict, id, token)
        return verdict is Verdict.CANCELLING

    extend, aextend = twins(_extend)

    async def _progress(self, style: Style, id: str, token: int, value: bytes) -> None:
        """Save the progress of the job `id`, which you hold under `token`.

        Args:
            value: Up to 1 KiB. It becomes the job's `progress`.

        Raises:
            LeaseLost: You no longer hold the job.
        """
        value = body("progress", value, validation.MAX_PROGRESS)
        report = model.Progress(*lease_of(id, token), value)
        require_lease(await self.progress_coalescer.submit(style, report), id, token)

    progress, aprogress = twins(_progress)

    async def _promote(self, style: Style) -> int:
        """Make the jobs that are due pending, as every claim does. Return how many."""
        total = 0
        while moved := (await self._exchange(style, Exchange(promote=True))).promoted:
            total += moved
        return total

    promote, apromote = twins(_promote)

    async def _reap(self, style: Style) -> int:
        """Take back the jobs whose leases have run out, as every claim does. Return how many."""
        total = 0
        while moved := (await self._exchange(style, Exchange(reap=FOREVER))).reaped:
            total += moved
        return total

    reap, areap = twins(_reap)

    # Reading

    async def _counts(self, style: Style) -> Counts:
        """Return how many jobs are in each state."""
        return Counts.of(await self.send(style, model.Stats()))

    counts, acounts = twins(_counts)

    async def _get(self, style: Style, id: str) -> Job | None:
        """Return the `Job` with this `id`, or None if it is not stored."""
        return (await self.send(style, model.Get([ids.validate(id)])))[0]

    get, aget = twins(_get)

    async def _list(
        self, style: Style, state: State, offset: int, end: int, **bodies: bool
    ) -> AsyncGenerator[Job]:
        while offset < end:
            page = await self.send(style, model.List(state, offset, end - offset, **bodies))
            offset += len(page) or end
            for job in filter(None, page):
                yield job

    async def _jobs(
        self, style: Style, state: State | str, *, offset: int = 0, limit: int = 100
    ) -> list[Job]:
        """List a page of the jobs in one state.

        Pending jobs come in the order of claiming: those with no group first, and then group by
        group. The others come in the order of the time when they are due, their lease ends, they
        were blocked, they died or they expire.

        Args:
            state: A `State`, or its name, such as "dead".
            offset: How many jobs to skip.
            limit: The most jobs to return.
        """
        state = validation.state(state)
        end = whole("offset", offset, 0) + whole("limit", limit, 0)
        return [job async for job in self._list(style, state, offset, end)]

    jobs, ajobs = twins(_jobs)

    async def _errors(self, style: Style, id: str) -> list[model.Fault]:
        """Return the last ten failures and lost leases of the job `id`, oldest first."""
        return await self.send(style, model.Faults(ids.validate(id)))

    errors, aerrors = twins(_errors)

    async def worker_name(self, style: Style, run: model.RunStart | None) -> str | None:
        """The id of an attempt's worker, if the queue still knows it."""
        if not (run and run.worker):
            return None
        if run.worker not in self._worker_names:
            names = await self.send(style, model.WorkerNames())
            self._worker_names = {model.worker_key(name): name for name in names}
        return self._worker_names.get(run.worker)

    async def read_records(self, style: Style, id: str) -> dict[str, bytes]:
        """Return what the steps and signals of the job `id` have saved, oldest first."""
        records: dict[str, bytes] = {}
        while page := await self.send(style, model.Records(ids.validate(id), len(records))):
            records.update(page)
        return records

    records, arecords = twins(read_records, "records")

    async def with_cause(self, style: Style, job: Job) -> Job:
        """If the job died of a dependency, give it an error that names one that still fails.

        The store keeps the first cause, which may have been replayed since.
        """
        if not job.stranded:
            return job
        return job._replace(last_error=await read_cause(style, self.backend, self.name, job))

    async def _why(self, style: Style, id: str) -> Reason:
        """Return the `Reason` why the job `id` is not running."""
        [job] = await self.send(style, model.Get([ids.validate(id)], False, False))
        if job is None:
            return ABSENT
        job = await self.with_cause(style, job)
        return (await reasons_for(style, self.backend, self.name, [job]))[0]

    why, awhy = twins(_why)

    # Managing

    async def cancel_job(self, style: Style, id: str) -> bool:
        """Cancel the job `id`, or tell it to stop if it is running.

        Returns:
            False if it was too late, because the job had completed, was cancelled or is not stored.
        """
        reply = await self.send_and_relay(style, model.Cancel([ids.validate(id)]))
        return reply.verdicts[0] is not Verdict.GONE

    cancel, acancel = twins(cancel_job, "cancel")

    async def _remove(self, style: Style, id: str) -> bool:
        """Delete the job `id`, whatever its state. Return False if there was none."""
        reply = await self.send_and_relay(style, model.Remove([ids.validate(id)]))
        return reply.verdicts[0] is Verdict.OK

    remove, aremove = twins(_remove)

    async def _replay(self, style: Style, id: str) -> None:
        """Run the dead job `id` again, with all its retries available.

        Raises:
            ReplayRefused: The job cannot be replayed. The message says why.
        """
        [verdict], _ = await self.send_and_relay(style, model.Replay([ids.validate(id)]))
        if verdict is not Verdict.OK:
            raise ReplayRefused(f"cannot replay {id}: {_NOT_REPLAYED[verdict]}")

    replay, areplay = twins(_replay)

    async def _replay_all(self, style: Style, where: Callable[[Job], bool] | None = None) -> int:
        """Replay all the dead jobs that can be replayed, and return how many.

        Args:
            where: Replay only the jobs for which this function returns True.
        """
        end, replayed = (await self.send(style, model.Stats())).sizes[State.DEAD], 0
        # All are read first, as replaying one can take its dependants out of the list too.
        dead = self._list(style, State.DEAD, 0, end, payloads=where is not None, results=False)
        chosen = [job.id async for job in dead if where is None or where(job)]
        for chunk in chunks(chosen):
            reply = await self.send_and_relay(style, model.Replay(chunk))
            replayed += reply.verdicts.count(Verdict.OK)
        return replayed

    replay_all, areplay_all = twins(_replay_all)

    async def _purge(self, style: Style, *states: State | str) -> int:
        """Delete jobs for good, and return how many.

        Args:
            *states: Delete the jobs in these states. With none, delete all the queue's jobs.
        """
        wanted = {validation.state(state) for state in states} or set(State)
        while (await self.send_and_relay(style, model.Exchange())).trim_due:
            pass  # Expired outcomes are in no count, so they go first.
        removed = 0
        for state in filter(wanted.__contains__, _PURGE_ORDER):
            # Counted first, so that it ends though producers go on.
            left = (await self.send(style, model.Stats())).sizes[state]
            while left > 0:
                verdicts, _ = await self.send_and_relay(style, model.Purge(state))
                left -= len(verdicts) or left
                removed += verdicts.count(Verdict.OK)
        return removed

    purge, apurge = twins(_purge)

    async def _keep_at_most(self, style: Style, size: int | None) -> None:
        """Limit the memory that the queue's completed and cancelled jobs take.

        Args:
            size: The limit in bytes. None restores the default, a share of the budget for all
                queues.
        """
        await self.send(style, model.Cap(None if size is None else whole("size", size, 0)))

    keep_at_most, akeep_at_most = twins(_keep_at_most)

    # Limits. An omitted limit stays, and None clears one.

    def group(self, name: str) -> Group:
        """Return the `Group` with this `name`, to limit or pause it."""
        return Group(self, name)

    async def _change(self, style: Style, changes: Mapping[str, Any], hold: int = 0) -> None:
        await self.send(style, model.Limit(model.Scope.QUEUE, changes, hold=hold))

    async def _limit(
        self,
        style: Style,
        *,
        concurrency: int | EllipsisType | None = ...,
        rate: str | EllipsisType | None = ...,
        max_pending: int | EllipsisType | None = ...,
    ) -> None:
        """Change the limits of the whole queue, across all workers.

        A limit that you leave out stays as it is, and None removes one. The change lasts until
        `App.limit` in the code changes the same limit.

        Args:
            concurrency: The most jobs that run at once.
            rate: The most total cost that starts in any window, such as "100/s" or "5/10s".
            max_pending: With this many jobs pending, an enqueue raises `QueueFull`.

        Example:
            >>> app.queue("mail").limit(rate="10/s", concurrency=None)
        """
        changes = validation.limits(concurrency=concurrency, rate=rate, max_pending=max_pending)
        await self._change(style, changes)

    limit, alimit = twins(_limit)

    async def _limit_groups(
        self,
        style: Style,
        *,
        concurrency: int | EllipsisType | None = ...,
        rate: str | EllipsisType | None = ...,
        ordered: bool | EllipsisType | None = ...,
        max_pending: int | EllipsisType | None = ...,
    ) -> None:
        """Change the limits of each group that has no such limit of its own.

        `concurrency`, `rate`, `ordered` and `max_pending` mean the same as in `App.limit_groups`. A
        limit that you leave out stays as it is, and None removes one.
        """
        changes = validation.limits(
            concurrency=concurrency, rate=rate, ordered=ordered, max_pending=max_pending
        )
        await self.send(style, model.Limit(model.Scope.GROUPS, changes))

    limit_groups, alimit_groups = twins(_limit_groups)

    async def _limit_dead(
        self,
        style: Style,
        *,
        count: int | EllipsisType | None = ...,
        age: Duration | EllipsisType | None = ...,
    ) -> None:
        """Keep at most `count` dead jobs, and none for longer than `age` after it died.

        Workers delete the others for good, starting with those that died first. A limit that you
        leave out stays as it is, and None removes one.
        """
        changes = validation.dead_limit(count=count, age=age)
        await self.send(style, model.Limit(model.Scope.DEAD, changes))

    limit_dead, alimit_dead = twins(_limit_dead)


def require_lease(verdict: Verdict, id: str, token: int) -> None:
    if verdict is Verdict.GONE:
        raise Gone(f"{id} has finished or is absent")
    if verdict is Verdict.STALE:
        raise Stale(f"{id} is not active under token {token}")


def report_missing(queue: str, reply: Exchanged) -> None:
    for id in reply.missing:
        logger.error("skipped %s on %s: its row is missing from the server", id, queue)
