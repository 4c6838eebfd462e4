"""Compares the jobs that ran with the calls that were committed.

A job that is delivered again keeps its id, has a new token, and completes once. A second job has
another id, or repeats a token, or else adds one to its queue's lifetime total.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tools.chaos.checker import Violation
from tools.chaos.outbox.records import Findings, Started


def check(found: Findings) -> list[Violation]:
    return [
        *_calls(found),
        *_totals(found),
        *(Violation("leftovers", leftover) for leftover in found.leftovers),
        *(Violation("survival", exit) for exit in found.exits),
    ]


def _calls(found: Findings) -> Iterator[Violation]:
    starts: dict[str, list[Started]] = defaultdict(list)
    for start in found.started:
        starts[start.name].append(start)
    for call in found.committed:
        own = starts.pop(call.name, [])
        ids = sorted({start.job_id for start in own})
        if not own:
            yield Violation("lost", f"{call.name} was committed as {call.job_id}, and never ran")
        elif len(ids) > 1:
            yield Violation("second job", f"{call.name} ran as {' and '.join(ids)}")
        elif len(set(own)) < len(own):
            yield Violation("second job", f"{ids[0]} started twice under one token")
        elif ids != [call.job_id]:
            yield Violation(
                "handles", f"{call.name} was stored as {call.job_id}, and ran as {ids[0]}"
            )
    for name, own in starts.items():
        yield Violation("not committed", f"{name} ran as {own[0].job_id}")


def _totals(found: Findings) -> Iterator[Violation]:
    if (rows := sum(call.part == 0 for call in found.committed)) != found.rows:
        yield Violation("progress", f"{rows:,} of {found.rows:,} rows were committed")
    calls = Counter(call.queue for call in found.committed)
    for queue, completed in found.completed.items():
        if completed != calls[queue]:
            yield Violation("totals", f"{queue} completed {completed:,} of {calls[queue]:,} jobs")
