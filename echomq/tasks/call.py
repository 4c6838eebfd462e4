"""A call: a job described, but not enqueued."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

from msgspec import Struct

from echomq.model import Options
from echomq.styles import ASYNCIO, BLOCKING, block, twin_of
from echomq.tasks import envelope
from echomq.tasks.codec.lowering import Placeholder
from echomq.tasks.handle import Handle

if TYPE_CHECKING:
    from echomq.tasks.task import Task

R = TypeVar("R", covariant=True)

OUTPUT_BITS = 22  # An output's number is the place of its queue, then its place in that queue.


class Wiring(NamedTuple):
    """What sets a call apart from a plain one."""

    parents: tuple[Call[Any], ...] = ()  # Within a queue, the inputs come first and in order.
    headers: Mapping[str, Any] = {}
    tolerant: bool = False
    wait_for_room: float | None = None


class Call(Struct, Generic[R], eq=False):
    """A job that is described but not yet enqueued. `Task.prepare` makes one.

    Its arguments are already encoded, so later changes to them have no effect.
    """

    task: Task[Any, R, Any]
    """The task to call."""
    queue: str
    """The name of the queue that the job will go to."""
    options: Options
    payload: bytes
    wiring: Wiring | None
    ungrouped: bool = False  # By `using(group=None)`, so it takes no group from a parent.

    @property
    def output(self) -> R:
        """A placeholder for this call's result, to pass as an argument to another call.

        The other call then waits for this one, and gets the real result in its place.
        """
        return cast(R, Output(self))

    @property
    def parents(self) -> tuple[Call[Any], ...]:
        """The calls that this one depends on directly."""
        return self.wiring.parents if self.wiring else ()

    @property
    def wait_for_room(self) -> float | None:
        """For how many seconds its enqueue waits if the queue is full, if that was given."""
        return self.wiring.wait_for_room if self.wiring else None

    @property
    def args(self) -> tuple[Any, ...]:
        """A copy of the positional arguments. An output's `call` is the call that it stands for."""
        return tuple(self._decode().args)

    @property
    def kwargs(self) -> dict[str, Any]:
        """A copy of the keyword arguments."""
        return self._decode().kwargs

    def _decode(self) -> envelope.Envelope:
        counts = self.wiring.headers.get(envelope.INPUTS, ()) if self.wiring else ()
        outputs = {
            place << OUTPUT_BITS | n: Output(parent)
            for place, (queue, _) in enumerate(counts)
            for n, parent in enumerate(each for each in self.parents if each.queue == queue)
        }
        return envelope.read(self.payload, self.task.codec, outputs.__getitem__)

    def enqueue(self) -> Handle[R]:
        """Enqueue this call and every call that it depends on, either all or none.

        Returns:
            The `Handle` of this call's job.

        Raises:
            StoreError: The server did not confirm the write, as for `Task.enqueue`.
        """
        return block(self.task.app.submit_one(BLOCKING, self))

    @twin_of(enqueue)
    async def aenqueue(self) -> Handle[R]:
        return await self.task.app.submit_one(ASYNCIO, self)

    def __repr__(self) -> str:
        return f"<Call of {self.task.name} on {self.queue!r}>"


class Output(Placeholder):
    __slots__ = ("call",)

    def __init__(self, call: Call[Any]) -> None:
        self.call = call

    def __repr__(self) -> str:
        return f"<output of {self.call.task.name}>"

    def _too_early(self, *_: Any) -> Any:
        raise TypeError(f"{self!r} has no value yet: pass it, unchanged, to another call")

    __bool__ = __str__ = __format__ = _too_early


class Inputs(Struct):
    """Numbers the outputs in one call's arguments."""

    numbers: dict[Call[Any], int] = {}
    counts: dict[str, int] = {}  # By queue.

    def number(self, output: Output) -> int:
        call = output.call
        if call not in self.numbers:
            count = self.counts.get(call.queue, 0)
            self.counts[call.queue] = count + 1
            self.numbers[call] = [*self.counts].index(call.queue) << OUTPUT_BITS | count
        return self.numbers[call]
