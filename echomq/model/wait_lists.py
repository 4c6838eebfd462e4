"""Where pending jobs wait when they need named limiters, so that other jobs pass them by.

  needs     Their limiters' names with spaces between, and then any keys after a line break.
  shape     The names and, if there are keys, which of the limiters have one.
  subqueue  The jobs with the same needs and group. Its name has a tab between those.
  blocker   A shape or, if they have keys, needs: what a limiter has refused, until a timer.

Each subqueue is on one list, by rank and turn. That of its shape has those that may start a job
unless the shape is closed. The others are asleep, on the list of their needs or of their group.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice, takewhile
from typing import NamedTuple

from echomq.model.job import SECOND, Job
from echomq.model.state import Draft, Shape, Subqueue
from echomq.model.tuning import MAX_LAG, STRIDE, WAKE_AGAIN, WOKEN_AT_ONCE

__all__ = ["Reopen"]

READY, FOR_KEYS, FOR_GROUP = "skg"  # How the names of lists begin.
_FIRST = -(2**31)


def subqueue_of(job: Job) -> str:
    return f"{job.needs}\t{job.group or ''}"


@lru_cache(maxsize=4096)
def shape_of(needs: str) -> str:
    """Jobs with no key have their own budget, so their refusal must not stop those with one."""
    names, _, keys = needs.partition("\n")
    if not keys:
        return names
    return names + " " + "".join("?" if key is None else "*" for key in json.loads(keys))


def parts_of(subqueue: str) -> tuple[str, str, str]:
    """Its shape, needs and group."""
    needs, group = subqueue.split("\t", 1)
    return shape_of(needs), needs, group


def first_on(q: Draft, name: str, count: int) -> list[str]:
    entries = takewhile(lambda e: e[0] == name, q.wait_lists.iter_from((name, _FIRST, 0, b"")))
    return [entry[3].decode() for entry in islice(entries, count)]


def stride_of(q: Draft, subqueue: str, weight: int) -> int:
    """A group's subqueues share its turns, so more keys do not get it more of them."""
    shape, needs, group = parts_of(subqueue)
    return STRIDE * (q.ready_counts.get((shape, group), 1) if needs != shape else 1) // weight


def turn_after(q: Draft, subqueue: str, turn: int, stride: int, jobs: int) -> int:
    """One that was asleep, or outranked, catches up by only so many turns."""
    return max(turn, q.shapes[parts_of(subqueue)[0]].clock - MAX_LAG * STRIDE) + stride * jobs


def put(q: Draft, name: str, new: Subqueue | None) -> None:
    """Store a subqueue, or delete it, and keep the lists and its shape in step."""
    shape, needs, group = parts_of(name)
    old, change = q.subqueues.get(name), 0
    if old:
        q.wait_lists = q.wait_lists.discard((*old[:3], name.encode()))
        change -= old.place == READY + shape
    if new:
        q.wait_lists = q.wait_lists.add((*new[:3], name.encode()))
        change += new.place == READY + shape
    q.subqueues = q.subqueues.set(name, new) if new else q.subqueues.delete(name)
    if change and needs != shape:
        key, counts = (shape, group), q.ready_counts
        count = counts.get(key, 0) + change
        q.ready_counts = counts.set(key, count) if count else counts.delete(key)
    state = q.shapes.get(shape, Shape())
    state = state._replace(size=state.size + bool(new) - bool(old))
    q.shapes = q.shapes.set(shape, state) if state.size else q.shapes.delete(shape)
    if not state.size:
        q.open_shapes, q.timers = q.open_shapes.drop(shape), q.timers.drop("l" + shape)
    elif change > 0:
        _offer(q, shape)


def _offer(q: Draft, shape: str) -> None:
    if "l" + shape not in q.timers.times and shape not in q.open_shapes.times:
        send_to_back(q, shape)
        q.wake = True


def send_to_back(q: Draft, shape: str) -> None:
    q.shape_turn += 1
    q.open_shapes = q.open_shapes.put(shape, q.shape_turn)


def join(q: Draft, job: Job, weight: int) -> None:
    name, rank = subqueue_of(job), -job.priority
    shape, needs, _ = parts_of(name)
    if old := q.subqueues.get(name):
        put(q, name, old._replace(rank=min(old.rank, rank), size=old.size + 1))
    else:
        put(q, name, new := Subqueue(READY + shape, rank, 0, 1))
        put(q, name, new._replace(turn=q.shapes[shape].clock + stride_of(q, name, weight)))
    if rank < (old.rank if old else 0):  # The refusal was of a job that may have cost more.
        for blocker in dict.fromkeys([shape, needs]):
            if "l" + blocker in q.timers.times:
                reopen(q, blocker)


def leave(q: Draft, job: Job) -> None:
    """Its subqueue's rank may now be too good. The next claim that looks at it sees to that."""
    old = q.subqueues[name := subqueue_of(job)]
    put(q, name, old._replace(size=old.size - 1) if old.size > 1 else None)


def move(q: Draft, subqueue: str, place: str) -> None:
    put(q, subqueue, q.subqueues[subqueue]._replace(place=place))


def wake_some(q: Draft, place: str) -> bool:
    """Only the first few, as most would go back to sleep. True if more are left."""
    names = first_on(q, place, WOKEN_AT_ONCE + 1)
    for name in names[:WOKEN_AT_ONCE]:
        move(q, name, READY + parts_of(name)[0])
    return len(names) > WOKEN_AT_ONCE


def close(q: Draft, blocker: str, wait: int, stamp: int) -> None:
    if stamp < q.woken_at < stamp + SECOND:  # It may have been woken before this got here.
        wait = min(wait, WAKE_AGAIN)
    if shape_of(blocker) in q.shapes:
        q.timers = q.timers.put("l" + blocker, q.now + wait).drop("m" + blocker)
        q.open_shapes = q.open_shapes.drop(blocker)


def reopen(q: Draft, blocker: str) -> None:
    q.timers = q.timers.drop("l" + blocker)
    if blocker in q.shapes:
        _offer(q, blocker)
    elif wake_some(q, FOR_KEYS + blocker):
        q.timers = q.timers.put("m" + blocker, q.now + WAKE_AGAIN)


class Reopen(NamedTuple):
    """Limiters now have room for these blockers, as of the `stamp` of their store."""

    blockers: Sequence[str]
    stamp: int

    def apply(self, q: Draft) -> None:
        if self.blockers and not self.stamp < q.woken_at < self.stamp + SECOND:
            q.woken_at = self.stamp
        for blocker in self.blockers:
            reopen(q, blocker)
