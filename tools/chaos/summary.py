"""What a history shows, for people: the faults that were injected, and what was found."""

from collections import Counter
from collections.abc import Iterator

from tools.chaos import limiters
from tools.chaos.checker import Violation, most_pending
from tools.chaos.history import Injected, Joined, Refunded, Took
from tools.chaos.outbox.records import Findings
from tools.chaos.rules import LIMITED, RULES, STALE
from tools.chaos.timeline import History

_SHOWN = 5


def summarise(history: History, violations: list[Violation]) -> Iterator[str]:
    jobs = [job for job in history.jobs.values() if job.queue != STALE]
    nacks = Counter("lost" if s.lost else "failed" for job in jobs for s in job.nacks)
    yield _row(
        "faults", Counter(injected.fault for injected in history.of[Injected] if injected.fault)
    )
    yield _row(
        "calls", Counter("queue full" if sent.full else sent.answer for sent in history.sent)
    )
    yield _row("outcomes", Counter(job.state for job in history.jobs.values()))
    yield _row("workers' leases that ended badly", nacks)
    yield f"flows joined: {len({joined.id for joined in history.of[Joined]}):,}"
    yield f"ticks: {sum(job.serial is None for job in jobs):,}"
    yield _row(
        "limited starts", Counter("jobs" if t.serial else "blocks" for t in history.of[Took])
    )
    changes = Counter(f"{closed.how}s checked" for closed, _ in limiters.reopenings(history))
    yield _row("holds and corrections", changes + Counter(refunds=len(history.of[Refunded])))
    for peak in limiters.peaks(history):
        raw = f"{peak.raw} by first and last lines alone"
        yield f"highest use of {peak.limit}: {peak.certain} ({raw})"
    pending = max(most_pending(history).values(), default=0)
    yield f"most pending under a cap of {RULES[LIMITED[0]].queue.max_pending}: {pending}"
    yield from _violations(violations)


def summarise_outbox(
    found: Findings, faults: Counter[str], violations: list[Violation]
) -> Iterator[str]:
    yield _row("faults", faults)
    yield _row("rows committed", Counter(c.producer for c in found.committed if c.part == 0))
    yield f"flows among them: {sum(call.part == 1 for call in found.committed):,}"
    yield _row("calls in them", Counter(call.queue for call in found.committed))
    yield _row("jobs completed", Counter(found.completed))
    yield f"jobs delivered again: {len({s.job_id for s in found.started if s.token > 1}):,}"
    yield from _violations(violations)


def _violations(violations: list[Violation]) -> Iterator[str]:
    yield _row("violations", Counter(violation.promise for violation in violations))
    shown: Counter[str] = Counter()
    for promise, detail in violations:
        shown[promise] += 1
        if shown[promise] <= _SHOWN:
            yield f"  {promise}: {detail}"


def _row(title: str, counts: Counter[str]) -> str:
    parts = ", ".join(f"{name} {count:,}" for name, count in counts.most_common())
    return f"{title}: {counts.total():,}" + (f" ({parts})" if parts else "")
