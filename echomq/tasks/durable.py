"""Steps, sleeps, signals and children: work that a later attempt does not repeat.

Each is a record of the job, saved under the lease's token. To wait, a handler is unwound; when
the job runs again, the handler starts from the top and finds what it had done in the records.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import zlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

import msgpack

from echomq import model
from echomq.errors import InvalidInput, SignalTimeout, Stale
from echomq.model import Job, State, Verdict, Way
from echomq.model.job import FINISHED, MAX_RECORDS
from echomq.queue import Queue, checks
from echomq.queue.base import require_lease
from echomq.queue.checks import Duration
from echomq.queue.watching import Key
from echomq.styles import ASYNCIO, BLOCKING, Style, block, twins
from echomq.tasks.call import Call
from echomq.tasks.codec import Codec
from echomq.tasks.control import Fail, Suspend
from echomq.tasks.flows import FlowWriter, closure, pages_of
from echomq.tasks.graph import read_jobs
from echomq.tasks.handle import encoded, outcome_of
from echomq.tasks.hints import hints_of
from echomq.tasks.submitting import wrapped

if TYPE_CHECKING:
    from echomq.tasks.task import Task

P = ParamSpec("P")
T = TypeVar("T")

_NO_SIGNAL = b""  # Saved in a signal's place once the wait for it has timed out.
_MAX_CHILDREN = 500_000  # Their ids are one record.
_READABLE = 4096  # A longer list of children is compressed, to keep its script short.


class Durable:
    job: Job
    task: Task[Any, Any, Any]
    queue: Queue
    ended = False  # Its outcome is decided, though its thread may live on.
    _saved: dict[str, bytes] | None = None
    names_used: set[str] | None = None

    def _lease(self) -> tuple[str, int]:
        if self.ended:
            raise Stale(f"this attempt at {self.job.id} has ended")
        return self.job.id, self.job.attempts

    async def _find(self, style: Style, kind: str, name: str) -> tuple[str, bytes | None]:
        """The record's full name, and its value if an earlier attempt saved one."""
        record = f"{kind}:{checks.text(f'a {kind} name', name)}"
        self._lease()
        if self.task.batch:  # A retry may be in another batch, and would find the wrong values.
            raise Fail(f"{self.task.name} runs in batches, so it cannot have a durable {kind}")
        self.names_used = self.names_used or set()
        if record in self.names_used:
            raise Fail(f"the {kind} name {name!r} is used twice in one run; give each its own")
        self.names_used.add(record)
        if self._saved is None:
            self._saved = await self.queue._records(style, self.job.id) if self.job.records else {}
        return record, self._saved.get(record)

    async def _save(self, style: Style, record: str, value: bytes) -> bytes:
        """Gives the value that stands, which is another's if that was saved first."""
        verdict = await self.queue._send(style, model.Record(*self._lease(), record, value))
        if verdict is Verdict.TAKEN:
            return (await self.queue._records(style, self.job.id))[record]
        self._require(verdict)
        return value

    def _require(self, verdict: Verdict) -> None:
        if verdict is Verdict.FULL:
            raise Fail(f"a job may have at most {MAX_RECORDS:,} steps, sleeps and signals")
        require_lease(verdict, *self._lease())

    async def _step(self, style: Style, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        record, saved = await self._find(style, "step", name)
        app = self.task.app
        codec = Codec(lambda: [*_return_hint(function), *app.hints()], app.registered)
        if saved is None:
            try:
                value = await _awaited(style, name, function(*args, **kwargs))
                with _for_good():
                    packed = encoded(codec, f"the result of the step {name!r}", value)
                saved = await self._save(style, record, packed)
            except BaseException:
                assert self.names_used
                self.names_used.discard(record)  # The handler may catch this and try again.
                raise
        return codec.decode(saved)

    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the function and save its result. Later attempts get that, and do not call it."""
        return block(self._step(BLOCKING, name, function, args, kwargs))  # type: ignore[no-any-return]

    @overload
    async def astep(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def astep(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    async def astep(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await self._step(ASYNCIO, name, function, args, kwargs)

    async def _time_left(self, style: Style, kind: str, name: str, duration: int) -> int:
        """Of a wait that began when the job first came here, by the store's clock."""
        record, saved = await self._find(style, kind, name)
        if saved and msgpack.unpackb(saved) <= self.job.at:
            return 0
        now = (await self.queue._send(style, model.Stats())).now
        saved = saved or await self._save(style, record, msgpack.packb(now + duration))
        return max(int(msgpack.unpackb(saved)) - now, 0)

    async def _sleep(self, style: Style, name: str, duration: Duration) -> None:
        """Free the slot and go on after `duration`, on whichever worker. It spends no retry."""
        if left := await self._time_left(style, "sleep", name, checks.micros("duration", duration)):
            raise Suspend(Way.RELEASE, left)

    sleep, asleep = twins(_sleep)

    async def _wait_for(self, style: Style, name: str, timeout: Duration | None = None) -> Any:
        """Free the slot until `handle.signal(name, value)`, and give the value.

        A signal that was sent earlier counts. Raises `SignalTimeout`.
        """
        patience = None if timeout is None else checks.micros("timeout", timeout)
        record, saved = await self._find(style, "signal", name)
        if saved is None:
            left = 0 if patience is None else await self._time_left(style, "wait", name, patience)
            if patience is None or left:
                raise Suspend(Way.AWAIT, left, record)
            saved = await self._save(style, record, _NO_SIGNAL)
        if saved == _NO_SIGNAL:
            raise SignalTimeout(f"the signal {name!r} did not come in time")
        return self.task.app.codec.decode(saved)

    wait_for, await_for = twins(_wait_for)

    async def _gather(
        self, style: Style, name: str, calls: Iterable[Call[Any]], allow_failures: bool
    ) -> list[Any]:
        record, saved = await self._find(style, "gather", name)
        app = self.task.app
        if saved is None:
            if children := list(calls):
                await self._adopt(style, record, children)
                raise Suspend(Way.JOIN, tolerant=allow_failures)
            saved = await self._save(style, record, _pack_children([]))
        keys = _unpack_children(saved)
        jobs = await read_jobs(style, app.bus, dict.fromkeys(keys), results=True)
        if self._must_join(record, jobs.values()):
            raise Suspend(Way.JOIN, tolerant=allow_failures)
        return outcomes(app.codec, keys, jobs, allow_failures)

    def _must_join(self, record: str, children: Iterable[Job | None]) -> bool:
        """Whether an attempt adopted children, and then was lost or failed before it could wait.

        The job's counts do not say whose children they are, so they go to its newest gather.
        """
        job = self.job
        if job.waiting and any(child and child.state not in FINISHED for child in children):
            return True
        gathers = [name for name in self._saved or () if name.startswith("gather:")]
        return bool(job.waiting or job.broken) and gathers[-1:] == [record]

    async def _adopt(self, style: Style, record: str, children: list[Call[Any]]) -> None:
        if not all(isinstance(child, Call) for child in children) or len(children) > _MAX_CHILDREN:
            raise Fail(f"gather takes up to {_MAX_CHILDREN:,} calls made by task.prepare")
        app, holder = self.task.app, (self.queue.name, self.job.id)
        with wrapped(app, children) as outgoing:
            with _for_good():
                writer = FlowWriter(app.bus, closure(children), outgoing.headers, holder, children)

            def adoption() -> model.Adoption:
                keys = [writer.keys[child] for child in children]
                parents = pages_of([*dict.fromkeys(keys)])
                return model.Adoption(*self._lease(), parents, record, _pack_children(keys))

            self._require(await writer.write(style, adoption))

    def gather(
        self, name: str, calls: Iterable[Call[T]], *, allow_failures: bool = False
    ) -> list[T]:
        """Run the calls as jobs, free the slot until they end, and give their results in order."""
        return block(self._gather(BLOCKING, name, calls, allow_failures))

    async def agather(
        self, name: str, calls: Iterable[Call[T]], *, allow_failures: bool = False
    ) -> list[T]:
        return await self._gather(ASYNCIO, name, calls, allow_failures)


def _pack_children(keys: list[Key]) -> bytes:
    packed = msgpack.packb(keys)
    return packed if len(packed) <= _READABLE else msgpack.packb(zlib.compress(packed, 1))


def _unpack_children(packed: bytes) -> tuple[Key, ...]:
    keys: tuple[Key, ...] | bytes = msgpack.unpackb(packed, use_list=False)
    return _unpack_children(zlib.decompress(keys)) if isinstance(keys, bytes) else keys


@contextlib.contextmanager
def _for_good() -> Iterator[None]:
    """What is refused once would be refused on every retry."""
    try:
        yield
    except InvalidInput as error:
        raise Fail(str(error)) from None


async def _awaited(style: Style, name: str, value: Any) -> Any:
    if inspect.iscoroutine(value) and style.blocking:
        value.close()
        raise Fail(f"the step {name!r} is async: use `await current().astep(...)`")
    return await value if inspect.isawaitable(value) else value


def _return_hint(function: Any) -> list[Any]:
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, type):
        return [function]
    return [hints_of(function).get("return")] if inspect.isroutine(inspect.unwrap(function)) else []


def outcomes(
    codec: Codec, keys: Iterable[Any], jobs: dict[Any, Job | None], allow_failures: bool
) -> list[Any]:
    """Dependencies' results. An error stands for a missing one, if failures are allowed."""
    values = []
    for key in keys:
        job = jobs[key]
        values.append(outcome_of(codec, key[1], job))
        if not allow_failures and (job is None or job.state is not State.COMPLETED):
            raise Fail(f"dependency {values[-1]}")
    return values
