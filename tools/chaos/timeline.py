"""A run's events, indexed, with the servers' times put on this machine's clock.

A server's clock is always a whole number of `CLOCK_STEP`s from the machine's. So a server's time
gives the machine's exactly, once something else places it within one such step: a lease was granted
just before its handler began, and it ended after it was granted.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from echomq.model.job import SECOND
from tools.chaos.history import Event, Injected, Sent, Started, Stored, Trimmed
from tools.chaos.rules import CLOCK_STEP


class History:
    def __init__(self, events: Iterable[Event]) -> None:
        self.of: defaultdict[type, list[Any]] = defaultdict(list)
        for event in events:
            self.of[type(event)].append(event)
        self.sent: list[Sent] = self.of[Sent]
        self.steps: list[Injected] = [fault for fault in self.of[Injected] if fault.step]
        self.jobs: dict[str, Stored] = {job.id: job for job in self.of[Stored]}
        self.starts: dict[str, list[Started]] = {}
        for start in sorted(self.of[Started], key=lambda start: start.token):
            self.starts.setdefault(start.id, []).append(start)
        if self.steps:
            for job, starts in self.runs():
                _undo_steps(job, starts)
        if self.of[Trimmed]:
            doomed = {sent.serial for sent in self.sent if sent.doomed}
            for id in self.starts.keys() - self.jobs.keys():
                self.jobs[id] = job = _assumed_complete(self.starts[id][-1])
                job.state = "cancelled" if job.serial in doomed else job.state
        self.by_serial = {job.serial: job for job in self.jobs.values()}

    def runs(self) -> Iterator[tuple[Stored, list[Started]]]:
        return ((job, self.starts.get(id, [])) for id, job in self.jobs.items())

    def elapsed(self, since: int, until: int) -> int:
        """The time between two moments. A forward step counts as time that has passed."""
        steps = (step.step for step in self.steps if step.began <= until and since <= step.ended)
        return until - since + sum(step for step in steps if step > 0)


def most_at_once(spans: Iterable[tuple[int, int]]) -> int:
    """At one instant, spans end before others begin, as a script settles and then claims."""
    steps = sorted(step for begin, end in spans for step in ((begin, 1), (end, -1)))
    return max(accumulate(step for _, step in steps), default=0)


def _undo_steps(job: Stored, starts: list[Started]) -> None:
    if not starts:
        return
    for start in starts:
        start.at = _before(start.at, start.began)
    for nack in job.nacks:
        start = next((start for start in starts if start.token >= nack.token), starts[-1])
        # If no handler ran under its token, the job's next start came soon after it.
        nack.at = (_before if start.token > nack.token else _after)(nack.at, start.at)
    job.at = _after(job.at, starts[-1].at)


def _after(time: int, moment: int) -> int:
    """Move `time` by whole steps to just after `moment`, with slack so that a fault shows."""
    earliest = moment - 5 * SECOND
    return earliest + (time - earliest) % CLOCK_STEP


def _before(time: int, moment: int) -> int:
    latest = moment + 5 * SECOND
    return latest - (latest - time) % CLOCK_STEP


def _assumed_complete(last: Started) -> Stored:
    """Stand in for a dropped outcome. The queue's count of completions shows if that is untrue."""
    token = last.token
    return Stored(
        last.id,
        last.queue,
        last.serial,
        "completed",
        token,
        last.at,
        token,
        last.group,
        (),
        token - 1,
    )
