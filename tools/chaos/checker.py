"""The promises, checked against a history."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise, product
from typing import NamedTuple

from echomq.model.job import SECOND
from echomq.model.tuning import MAX_LOST
from tools.chaos import limiters, readers
from tools.chaos.history import (
    Counted,
    Exited,
    Joined,
    Left,
    Released,
    Started,
    Stored,
    Stuck,
    Suspended,
    Told,
    Took,
    Trimmed,
    Watched,
)
from tools.chaos.rules import LONGEST_STALL, RATE_WINDOW, RULES, STALE, STEADY, TICK, Limits, Rules
from tools.chaos.timeline import History, most_at_once


class Violation(NamedTuple):
    promise: str
    detail: str


def one_outcome(history: History) -> Iterator[str]:
    """Every acknowledged job has exactly one outcome, and a refused one has none."""
    for sent in history.sent:
        job = history.by_serial.get(sent.serial)
        if sent.doomed and not job and history.of[Trimmed]:
            continue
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
        if job.state not in ("completed", "dead", "cancelled"):
            yield f"{job.id} is still {job.state}"
        elif job.state == "completed" and not starts:
            yield f"{job.id} completed and never ran"
    completed = Counter(job.queue for job in history.jobs.values() if job.state == "completed")
    completed.update({told.notice: told.queue for told in history.of[Told]}.values())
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
    """A job runs again only after a failure, a lease that ran out, or waiting for children.

    The lease may be that of its place in a named limiter.
    """
    suspended = {(event.id, event.token) for event in history.of[Suspended]}
    stopped = {released.use for released in history.of[Released] if released.stopped}
    for job, starts in history.runs():
        nacks = {nack.token: nack for nack in job.nacks}
        for start, following in pairwise(starts):
            nack = nacks.get(start.token)
            forgotten = job.forgotten and start.token < min(nacks, default=job.token)
            gave_way = (job.id, start.token) in suspended or f"{job.id} {start.token}" in stopped
            if not (nack or forgotten or gave_way):
                yield f"{job.id} ran again, though token {start.token} neither failed nor was lost"
            elif nack and following.at < nack.at:
                yield f"{job.id} ran again while token {start.token} held it"
            elif nack and nack.lost and history.elapsed(start.at, nack.at) < start.lease:
                yield f"{job.id} was taken from token {start.token} before its lease ran out"


def retries(history: History) -> Iterator[str]:
    """Only its handler's own error costs a job a retry. A full or absent server does not."""
    for sent in history.sent:
        job = history.by_serial.get(sent.serial)
        spent = max((s.failures for s in history.starts.get(job.id, [])), default=0) if job else 0
        if job and spent > sent.failures:
            yield f"{job.id} spent {spent} retries, and its handler failed {sent.failures} times"


def healthy_jobs(history: History) -> Iterator[str]:
    """An isolated fault takes no lease from a worker, nor grants one that no worker hears of."""
    losers = {job.serial: job for job in history.jobs.values() if job.queue != STALE and _lost(job)}
    for sent in (sent for sent in history.sent if sent.serial in losers):
        job = losers[sent.serial]
        started = {start.token for start in history.starts.get(job.id, [])}
        for watched, nack in product(history.of[Watched], job.nacks):
            # An older job may have been held by a worker that was killed or frozen.
            if nack.lost and watched.opened <= sent.called and nack.at <= watched.closed:
                harm = (
                    "was taken from a healthy worker"
                    if nack.token in started
                    else "spent an attempt that never ran"
                )
                yield f"{job.id} {harm}, after {watched.fault}"


def progress(history: History) -> Iterator[str]:
    """Soon after an isolated fault everything goes on, and after any fault the queues drain."""
    first_starts = [starts[0] for starts in history.starts.values()]
    moments = {
        "the schedule": [start.at for start in first_starts if start.tick],
        "the rate": [start.at for start in first_starts if start.group == STEADY],
        "the limiters": [took.began for took in history.of[Took] if took.serial],
        "enqueues": list(
            {s.answered for s in history.sent if s.answer == "enqueued" and not s.capped}
        ),
    }
    for watched, (what, times) in product(history.of[Watched], moments.items()):
        within = sorted(time for time in times if watched.since < time < watched.until)
        gap = max(b - a for a, b in pairwise([watched.since, *within, watched.until]))
        if gap > LONGEST_STALL:
            yield f"{what} stopped for {gap / SECOND:.1f} s after {watched.fault}"
    yield from (f"the run {stuck.error}, after {stuck.fault}" for stuck in history.of[Stuck])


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
        if (peak := most_at_once(spans)) > allowed.concurrency:
            yield f"had {peak} jobs active, past its limit of {allowed.concurrency}"
    if allowed.rate:
        pairs = zip(starts, starts[allowed.rate :], strict=False)
        if any(history.elapsed(first.at, last.at) < RATE_WINDOW for first, last in pairs):
            yield f"started more than {allowed.rate} jobs in one window"


def _end_of(start: Started, job: Stored) -> int:
    endings = {job.token: job.at} | {nack.token: nack.at for nack in job.nacks}
    return max(endings.get(start.token, 0), start.at)


def caps(history: History) -> Iterator[str]:
    """No queue or group takes a job past its `max_pending`."""
    for (queue, group), peak in most_pending(history).items():
        cap = (RULES[queue].group if group else RULES[queue].queue).max_pending
        if cap and peak > cap:
            name = f"{group} of {queue}" if group else queue
            yield f"{name} had {peak} jobs pending, past its cap of {cap}"


def most_pending(history: History) -> dict[tuple[str, str | None], int]:
    """A job was surely pending from its producer's answer until its first claim."""
    spans = defaultdict(list)
    for sent in (sent for sent in history.sent if sent.capped):
        first = next(iter(history.starts.get(sent.id, ())), None)
        if first and first.token == 1 and sent.answered < first.at:
            for group in {None, first.group}:
                spans[first.queue, group].append((sent.answered, first.at))
    return {place: most_at_once(each) for place, each in spans.items()}


def children(history: History) -> Iterator[str]:
    """A child has its parent's group, and is cancelled with it. No other job is."""
    for sent in history.sent:
        if job := history.by_serial.get(sent.serial):
            if sent.group and job.group != sent.group:
                yield f"{job.id} is in the group {job.group!r}, not in {sent.group!r}"
            if sent.doomed and job.state != "cancelled":
                yield f"{job.id} should have been cancelled, and is {job.state}"
            elif job.state == "cancelled" and not sent.doomed:
                yield f"{job.id} was cancelled, and its parent was not"


def unique_keys(history: History) -> Iterator[str]:
    """Jobs with one key never overlap, and a duplicate names a job with its key."""
    owners: defaultdict[str, dict[str, Stored]] = defaultdict(dict)
    keyed = [sent for sent in history.sent if sent.unique]
    admitted_by = {}
    for sent in keyed:
        if job := history.by_serial.get(sent.serial):
            owners[sent.unique][job.id] = job
            # A call that got no answer may have been written later.
            first = history.starts.get(job.id, [job])[0]
            admitted_by[job.id] = sent.answered if sent.answer == "enqueued" else first.at
    for key, jobs in owners.items():
        for earlier, later in pairwise(sorted(jobs)):
            if admitted_by[later] < jobs[earlier].at:
                yield f"{later} was admitted while {earlier} held the key {key!r}"
    for sent in keyed:
        if sent.answer == "duplicate" and sent.id not in owners[sent.unique]:
            yield f"call {sent.serial} was refused for {sent.id}, which never had its key"


def timing(history: History) -> Iterator[str]:
    """A delay is served in full, and a schedule makes one job for each tick."""
    for sent in history.sent:
        starts = history.starts.get(sent.id) if sent.delay else None
        if starts and history.elapsed(sent.called, starts[0].at) < sent.delay:
            yield f"{sent.id} started before its delay had passed"
    ticks = [starts[0].tick for _, starts in sorted(history.starts.items()) if starts[0].tick]
    steps_back = sum(injected.step < 0 for injected in history.steps)
    for earlier, later in pairwise(ticks):
        if later < earlier and steps_back:  # It counts anew from the clock's new time.
            steps_back -= 1
        elif later - earlier != TICK:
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
        start = next(start for start in history.starts[joined.id] if start.token == joined.token)
        if joined.parts != parts_of.get(joined.id):
            yield f"{joined.id} was given the results of {joined.parts}"
        elif any(history.by_serial[serial].at > start.at for serial in joined.parts):
            yield f"{joined.id} started before its parts had ended"


def notices(history: History) -> Iterator[str]:
    """Each ending has exactly one job for each handler that wants it, however often that runs."""
    told = {each.notice: (each.handler, each.id, each.state) for each in history.of[Told]}
    found = Counter(told.values())
    wanted = {("deaths", job.id, job.state) for job in history.jobs.values() if job.state == "dead"}
    roots = (history.by_serial.get(sent.serial) for sent in history.sent if sent.parts)
    wanted |= {("sums", job.id, job.state) for job in roots if job}
    for handler, id, state in sorted(wanted | found.keys()):
        if (count := found[handler, id, state]) != ((handler, id, state) in wanted):
            yield f"{handler} got {count} notices that {id} is {state}"


def leftovers(history: History) -> Iterator[str]:
    return (f"{left.key} was there {left.when}" for left in history.of[Left])


def survival(history: History) -> Iterator[str]:
    return (f"a worker exited with code {exited.code}" for exited in history.of[Exited])


PROMISES: dict[str, Callable[[History], Iterator[str]]] = {
    "one outcome": one_outcome,
    "fencing": fencing,
    "reruns": reruns,
    "retries": retries,
    "healthy jobs": healthy_jobs,
    "progress": progress,
    "limits": limits,
    "named limiters": limiters.check,
    "caps": caps,
    "children": children,
    "unique keys": unique_keys,
    "timing": timing,
    "flows": flows,
    "streams": readers.check,
    "notices": notices,
    "leftovers": leftovers,
    "survival": survival,
}


def check(history: History) -> list[Violation]:
    return [Violation(name, detail) for name, find in PROMISES.items() for detail in find(history)]


def _lost(job: Stored) -> int:
    return job.forgotten + sum(nack.lost for nack in job.nacks)
