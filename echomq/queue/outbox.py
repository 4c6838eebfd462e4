"""Carrying a queue's news of ended jobs to their dependants, on whichever queue those are."""

from __future__ import annotations

import copy
from collections.abc import Callable

from echomq.backends.base import Backend
from echomq.errors import StoreError
from echomq.model import Deliver, Relay
from echomq.styles import Style


async def relay(
    style: Style, backend: Backend, queue: str, on_delivery: Callable[[], None] = lambda: None
) -> StoreError | None:
    """Deliver until nothing is left. What cannot be delivered stays, and the error is given."""
    # Errors are copied, since their tracebacks would refer to the list and keep it alive.
    sources, failures = {queue: None}, list[StoreError]()
    while sources:
        source = next(iter(sources))
        del sources[source]
        try:
            await _empty(style, backend, source, sources, failures, on_delivery)
        except StoreError as error:
            failures.append(copy.copy(error))
    return failures[0] if failures else None


async def _empty(
    style: Style,
    backend: Backend,
    source: str,
    next_up: dict[str, None],
    failures: list[StoreError],
    on_delivery: Callable[[], None],
) -> None:
    delivered: dict[str, int] = {}
    unreachable: list[str] = []
    while True:
        messages, more = await backend.send(style, source, Relay(delivered, unreachable), True)
        delivered = {}
        if not messages and not more:
            return
        if messages:
            queue = messages[0].queue
            try:
                if await backend.send(style, queue, Deliver(source, messages), True):
                    next_up[queue] = None
                delivered = {queue: messages[-1].number}
                on_delivery()
            except StoreError as error:
                failures.append(copy.copy(error))
                unreachable.append(queue)
