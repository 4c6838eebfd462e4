"""Changing many jobs. They are given by id, so none is touched that was not counted."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from echomq import model
from echomq.model import State, Verdict
from echomq.model.job import KEPT
from echomq.queue import Bus
from echomq.queue.batching import chunks
from echomq.styles import Style
from echomq.tasks.flow_graph import dependants_first, read_jobs

_WAITING = (State.SCHEDULED, State.BLOCKED, State.PENDING)


class Match(NamedTuple):
    id: str
    queue: str
    state: State  # When it was found.


class Action(StrEnum):
    REPLAY = "replay"
    CANCEL = "cancel"
    REMOVE = "remove"

    @property
    def states(self) -> list[State]:
        """Those of the jobs that it can change."""
        if self is Action.REPLAY:
            return [State.DEAD]
        return [state for state in State if self is Action.REMOVE or state not in KEPT]

    @property
    def done(self) -> str:
        """As in "3 jobs were replayed"."""
        return {"replay": "replayed", "cancel": "cancelled", "remove": "removed"}[self]

    def command(self, ids: list[str], seen: State) -> model.Command[model.Verdicts]:
        """It leaves alone a job that has since gone so far that the choice might be another."""
        if self is Action.REPLAY:
            return model.Replay(ids)
        states = _WAITING if seen in _WAITING else (seen,)
        if self is Action.REMOVE:
            # It may have been cancelled by the removal of its parent.
            return model.Remove(ids, states if seen in KEPT else (*states, State.CANCELLED))
        return model.Cancel(ids, states if seen is State.DEAD else (*_WAITING, State.ACTIVE))


REASONS = {
    Verdict.CANCELLING: "asked to stop, as they were running",
    Verdict.STALE: "left alone, as they had moved on to another state",
    Verdict.GONE: "already gone",
    Verdict.STRANDED: "refused, as they died of a dependency: they come back when it is replayed",
    Verdict.TAKEN: "refused, as another job has their unique key",
}


@dataclass
class Report:
    """What became of the jobs."""

    verdicts: Counter[Verdict] = field(default_factory=Counter)
    queues: Counter[str] = field(default_factory=Counter)  # How many were changed on each.

    @property
    def changed(self) -> int:
        """Running jobs that were asked to stop count too."""
        return self.queues.total()

    def add(self, other: Report) -> None:
        """Count another step's jobs too."""
        self.verdicts.update(other.verdicts)
        self.queues.update(other.queues)

    def notes(self) -> list[str]:
        """A line for each thing that happened, other than the plain change."""
        return [f"{n:,} {text}." for v, text in REASONS.items() if (n := self.verdicts[v])]


async def change(
    style: Style, bus: Bus, action: Action, matches: Iterable[Match]
) -> AsyncGenerator[Report]:
    """Change the jobs a batch at a time, oldest first, and report on each batch."""
    rest, layers = sorted(matches), []
    if action is not Action.REPLAY:
        # Dependants go first, so that they do not die of a dependency.
        blocked = [(queue, id) for id, queue, state in rest if state is State.BLOCKED]
        rest = [match for match in rest if match.state is not State.BLOCKED]
        ordered = await dependants_first(style, bus, blocked)
        if gone := len(blocked) - sum(map(len, ordered)):
            yield Report(Counter({Verdict.GONE: gone}))
        layers = [[Match(id, queue, State.BLOCKED) for queue, id in layer] for layer in ordered]
    for layer in (*layers, rest):
        alike: dict[tuple[str, State], list[str]] = defaultdict(list)
        for id, queue, state in layer:
            alike[queue, state].append(id)
        for (queue, state), ids in alike.items():
            for chunk in chunks(ids):
                command = action.command([*chunk], state)
                replies, _ = await bus.queue(queue).send_and_relay(style, command)
                by_key = dict(zip(((queue, id) for id in chunk), replies, strict=True))
                if action is Action.CANCEL:  # Those that went with their parents count too.
                    late = [key for key, verdict in by_key.items() if verdict is Verdict.STALE]
                    jobs = await read_jobs(style, bus, late, results=False)
                    by_key |= {key: Verdict.OK for key, job in jobs.items() if job and job.orphaned}
                verdicts = Counter(by_key.values())
                changed = verdicts[Verdict.OK] + verdicts[Verdict.CANCELLING]
                yield Report(verdicts, Counter({queue: changed}))
