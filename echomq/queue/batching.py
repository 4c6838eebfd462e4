"""Cutting work into commands that keep the server for a few milliseconds at most."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, groupby
from operator import itemgetter
from typing import TypeVar

from echomq.model import Enqueue, Options
from echomq.model.tuning import BATCH, BYTES

T = TypeVar("T")

PLAIN_BATCH = 1000


def chunks(items: Iterable[T], size_of: Callable[[T], int] | None = None) -> Iterator[list[T]]:
    chunk: list[T] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += size_of(item) if size_of else 0
        if len(chunk) == BATCH or size >= BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def next_enqueue(
    options: Sequence[Options], payloads: Sequence[bytes], start: int = 0
) -> tuple[Enqueue, int]:
    """The command for the jobs from `start` on, and how many of them it carries."""
    kinds = options[start : start + PLAIN_BATCH]
    is_uniform = kinds.count(kinds[0]) == len(kinds)
    most = PLAIN_BATCH if is_uniform and kinds[0].is_plain else BATCH
    window = payloads[start : start + most]
    if sum(map(len, window)) > BYTES:
        window = window[: bisect_left([*accumulate(map(len, window))], BYTES) + 1]
    if is_uniform:
        return Enqueue([(kinds[0], window)]), len(window)
    runs = groupby(zip(kinds, window, strict=False), itemgetter(0))
    return Enqueue([(kind, [payload for _, payload in run]) for kind, run in runs]), len(window)
