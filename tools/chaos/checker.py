"""The promises, checked against a history. Only the server's times and tokens count."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from echomq import ids
from echomq.model.job import SECOND
from echomq.model.tuning import MAX_LOST
from tools.chaos.history import (
    Counted,
    Event,
    Exited,
    Joined,
    Left,
    Sent,
    Started,
    Stored,
    Suspended,
)
from tools.chaos.rules import RATE_WINDOW, RULES, TICK, Limits, Rules


class Violation(NamedTuple):
    promise: str
    detail: str


class History:
    """The events, indexed."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.of: defaultdict[type, list[Any]] = defaultdict(list)
        for event in events:
            self.of[type(event)].append(event)
        self.sent: list[Sent] = self.of[Sent]
        self.jobs: dict[str, Stored] = {job.id: job for job in self.of[Stored]}
        self.by_serial = {job.serial: job for job in self.jobs.values()}
        self.starts: dict[str, list[Started]] = {}
        for start in sorted(self.of[Started], key=lambda start: start.token):
            self.starts.setdefault(start.id, []).append(start)

    def runs(self) -> Iterator[tuple[Stored, list[Started]]]:
        return ((job, self.starts.get(id, [])) for id, job in self.jobs.items())


def one_outcome(history: History) -> Iterator[str]:
    """Every acknowledged job has exactly one outcome, and a refused one has none."""
    for sent in history.sent:
        job = history.by_serial.get(sent.serial)
        if sent.answer == "enqueued" and (job is None or sent.id not in ("", job.id)):
            yield f"{sent.id or sent.serial} was acknowledged and is lost"
        elif job and sent.answer in ("not written", "duplicate"):
            yield f"{job.id} exists, though its producer was told: {sent.answer}"
        elif job and job.state == "dead" and not sent.fatal and _lost(job) < MAX_LOST:
            yield f"{job.id} is dead for no reason"
    serials = Counter(job.serial for job in history.jobs.values() if job.serial is not None)
    yield from (f"call {serial} became {n} jobs" for serial, n in serials.items() if n > 1)
    yield from (f"{id} ran and is lost" for id in history.starts.keys() - history.jobs.keys())
    for job, starts in history.runs():
        if job.state not in ("completed", "dead"):
            yield f"{job.id} is still {job.state}"
        elif job.state == "completed" and not starts:
            yield f"{job.id} completed and never ran"
    completed = Counter(job.queue for job in history.jobs.values() if job.state == "completed")
    for counted in history.of[Counted]:
        if counted.completed != (jobs := completed[counted.queue]):
            yield f"{counted.queue} took {counted.completed} completions for {jobs} jobs"


def fencing(history: History) -> Iterator[str]:
    """A token is handed out once, ends once, and is refused after the next is handed out."""
    for job, starts in history.runs():
        if len({start.token for start in starts}) < len(starts):
            yield f"{job.id} was started twice under one token"
        if starts and starts[-1].token > job.token:
            yield f"{job.id} ran under token {starts[-1].token}, and ended under {job.token}"
        endings = [nack.token for nack in job.nacks]
        if job.state == "completed":
            endings.append(job.token)
            if job.returned_by != job.token:
                yield f"{job.id} took the result of token {job.returned_by} under {job.token}"
        if len(set(endings)) < len(endings):
            yield f"a lease of {job.id} ended twice"
        for nack in job.nacks:
            if nack.raised_by not in (None, nack.token):
                yield f"{job.id} took the error of token {nack.raised_by} under {nack.token}"


def reruns(history: History) -> Iterator[str]:
    """A job runs again only after a failure, a lease that ran out, or waiting for children."""
    suspended = {(event.id, event.token) for event in history.of[Suspended]}
    for job, starts in history.runs():
        nacks = {nack.token: nack for nack in job.nacks}
        for start, following in pairwise(starts):
            nack = nacks.get(start.token)
            forgotten = job.forgotten and start.token < min(nacks)
            if not (nack or forgotten or (job.id, start.token) in suspended):
                yield f"{job.id} ran again, though token {start.token} neither failed nor was lost"
            elif nack and following.at < nack.at:
                yield f"{job.id} ran again while token {start.token} held it"
            elif nack and nack.lost and nack.at < start.at + start.lease:
                yield f"{job.id} was taken from token {start.token} before its lease ran out"


def limits(history: History) -> Iterator[str]:
    """No queue or group passes its concurrency or rate, and an ordered group keeps its order."""
    limiters: defaultdict[tuple[str, str | None], list[Started]] = defaultdict(list)
    for job, starts in history.runs():
        if RULES.get(job.queue, Rules()) != Rules():
            for group in {None, job.group}:
                limiters[job.queue, group] += starts
    for (queue, group), starts in limiters.items():
        name, rules = f"{group} of {queue}" if group else queue, RULES[queue]
        starts.sort(key=lambda start: start.at)
        for excess in _excesses(history, starts, rules.group if group else rules.queue):
            yield f"{name} {excess}"
        if group and rules.ordered:
            yield from (
                f"{name} ran {a.id} before {b.id}" for a, b in pairwise(starts) if a.id > b.id
            )


def _excesses(history: History, starts: list[Started], allowed: Limits) -> Iterator[str]:
    if allowed.concurrency:
        spans = [(start.at, _end_of(start, history.jobs[start.id])) for start in starts]
        # At one instant, leases end before others begin: a script settles and then claims.
        steps = sorted([(begin, 1) for begin, _ in spans] + [(end, -1) for _, end in spans])
        if (peak := max(accumulate(step for _, step in steps), default=0)) > allowed.concurrency:
            yield f"had {peak} jobs active, past its limit of {allowed.concurrency}"
    if allowed.rate:
        pairs = zip(starts, starts[allowed.rate :], strict=False)
        if any(last.at - first.at < RATE_WINDOW for first, last in pairs):
            yield f"started more than {allowed.rate} jobs in one window"


def _end_of(start: Started, job: Stored) -> int:
    endings = {job.token: job.at} | {nack.token: nack.at for nack in job.nacks}
    return max(endings.get(start.token, 0), start.at)


def unique_keys(history: History) -> Iterator[str]:
    """Jobs with one key never overlap, and a duplicate names a job with its key."""
    owners: defaultdict[str, dict[str, Stored]] = defaultdict(dict)
    keyed = [sent for sent in history.sent if sent.unique]
    for sent in keyed:
        if job := history.by_serial.get(sent.serial):
            owners[sent.unique][job.id] = job
    for key, jobs in owners.items():
        for earlier, later in pairwise(sorted(jobs)):
            if _created(later) + 1000 <= jobs[earlier].at:
                yield f"{later} was admitted while {earlier} held the key {key!r}"
    for sent in keyed:
        if sent.answer == "duplicate" and sent.id not in owners[sent.unique]:
            yield f"call {sent.serial} was refused for {sent.id}, which never had its key"


def timing(history: History) -> Iterator[str]:
    """A delay is served in full, and a schedule makes one job for each tick."""
    for sent in history.sent:
        starts = history.starts.get(sent.id) if sent.delay else None
        if starts and starts[0].at < _created(sent.id) + sent.delay:
            yield f"{sent.id} started before its delay had passed"
    ticks = sorted(starts[0].tick for starts in history.starts.values() if starts[0].tick)
    for earlier, later in pairwise(ticks):
        if later - earlier != TICK:
            yield (
                f"the tick at {later} fired twice"
                if later == earlier
                else f"no tick after {earlier}"
            )


def flows(history: History) -> Iterator[str]:
    """A flow is whole or absent, and a dependant starts after its parts, with their results."""
    parts_of = {}
    for sent in (sent for sent in history.sent if sent.parts):
        jobs = [history.by_serial.get(serial) for serial in (sent.serial, *sent.parts)]
        if all(jobs):
            parts_of[history.by_serial[sent.serial].id] = sent.parts
        elif any(jobs):
            yield f"only a part of flow {sent.serial} exists"
    for joined in history.of[Joined]:
        if joined.parts != parts_of.get(joined.id):
            yield f"{joined.id} was given the results of {joined.parts}"
        elif any(history.by_serial[serial].at > joined.at for serial in joined.parts):
            yield f"{joined.id} started before its parts had ended"


def leftovers(history: History) -> Iterator[str]:
    return (f"{left.key} was there {left.when}" for left in history.of[Left])


def survival(history: History) -> Iterator[str]:
    return (f"a worker exited with code {exited.code}" for exited in history.of[Exited])


PROMISES: dict[str, Callable[[History], Iterator[str]]] = {
    "one outcome": one_outcome,
    "fencing": fencing,
    "reruns": reruns,
    "limits": limits,
    "unique keys": unique_keys,
    "timing": timing,
    "flows": flows,
    "leftovers": leftovers,
    "survival": survival,
}


def check(history: History) -> list[Violation]:
    return [Violation(name, detail) for name, find in PROMISES.items() for detail in find(history)]


def _lost(job: Stored) -> int:
    return job.forgotten + sum(nack.lost for nack in job.nacks)


def _created(id: str) -> int:
    """When the server minted an id, rounded down to the millisecond."""
    return round(ids.time_of(id).timestamp() * SECOND)
