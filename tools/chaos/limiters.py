"""The check of named limiters, from what handlers and `with` blocks recorded of themselves."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from echomq.model.job import SECOND
from tools.chaos.history import Closed, Halted, Refunded, Released, Started, Took
from tools.chaos.rules import BUDGETS, HOLD, LEASE
from tools.chaos.timeline import History, most_at_once

# A worker renews its places before half of its lease has gone, so they outlast a freeze this long.
_SAFE_FREEZE = LEASE // 2


class Peak(NamedTuple):
    """The highest use of one limit, by any of its keys."""

    limit: str
    allowed: int
    certain: int
    raw: int  # By first and last lines alone, whatever was frozen, stalled or stepped.


def check(history: History) -> Iterator[str]:
    """No named limiter passes its concurrency or a rate, or starts a job while it is closed."""
    for peak in peaks(history):
        if peak.certain > peak.allowed:
            yield f"{peak.limit} reached {peak.certain}"
    for closed, start in reopenings(history):
        if (waited := history.elapsed(closed.called, start.began)) < HOLD:
            yield f"{start.id} started {waited / SECOND:.2f} s after its key's {closed.how}"


def reopenings(history: History) -> Iterator[tuple[Closed, Started]]:
    """Each closing of a key, with the first start of the job that needed that key next."""
    closings = {(closed.id, closed.token): closed for closed in history.of[Closed]}
    for sent in (sent for sent in history.sent if sent.parts):
        first, then = (history.by_serial.get(serial) for serial in (sent.parts[0], sent.serial))
        if first and then and (closed := closings.get((first.id, first.token))):
            yield from ((closed, start) for start in history.starts.get(then.id, [])[:1])


def peaks(history: History) -> Iterator[Peak]:
    uses: defaultdict[str, defaultdict[str, list[Took]]] = defaultdict(lambda: defaultdict(list))
    for took in sorted(history.of[Took], key=lambda took: took.began):
        for id in took.costs:
            uses[id.partition(" ")[0]][id].append(took)
    for name, keys in sorted(uses.items()):
        budget = BUDGETS[name]
        if most := budget.concurrency:
            found = [_most_places(history, each) for each in keys.values()]
            yield Peak(f"{name} ({most} at once)", most, *map(max, zip(*found, strict=True)))
        for most, window in budget.rates:
            found = [_most_cost(history, id, each, window) for id, each in keys.items()]
            limit = f"{name} ({most} in {window // 1000} ms)"
            yield Peak(limit, most, *map(max, zip(*found, strict=True)))


def _most_places(history: History, uses: list[Took]) -> tuple[int, int]:
    """A place counts until its last line, its worker's death, or its lease's end in a freeze."""
    ends = {released.use: released.ended for released in history.of[Released]}
    certain, raw = [], []
    for took in uses:
        halts = [halt for halt in history.of[Halted] if halt.pid == took.pid]
        deaths = (halt.began for halt in halts if not halt.ended)
        end = ends.get(took.use) or max([took.began, *deaths])
        lapses = (
            halt.began + _SAFE_FREEZE
            for halt in halts
            if halt.ended and halt.ended > max(took.since, halt.began + _SAFE_FREEZE)
        )
        raw.append((took.began, end))
        certain.append((took.began, max(took.began, min([end, *lapses]))))
    return most_at_once(certain), most_at_once(raw)


def _most_cost(history: History, id: str, uses: list[Took], window: int) -> tuple[int, int]:
    """In the window that ends with each start. A lowered cost counts from when it was sent."""
    refunds = {each.use: each for each in history.of[Refunded] if each.limiter == id}
    times = [took.began for took in uses]
    certain = raw = 0
    for end in times:
        costs = []
        for took in uses[bisect_right(times, end - window) : bisect_left(times, end + 1)]:
            refund = refunds.get(took.use)
            cost = refund.cost if refund and refund.called <= end else took.costs[id]
            costs.append((cost, history.elapsed(took.since, end) < window))
        certain = max(certain, sum(cost for cost, is_certain in costs if is_certain))
        raw = max(raw, sum(cost for cost, _ in costs))
    return certain, raw
