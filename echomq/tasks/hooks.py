"""Start-up and shutdown hooks, and which workers run them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from echomq.errors import InvalidInput
from echomq.queue import validation
from echomq.wording import suggest


class Hook(NamedTuple):
    function: Callable[[], Any]
    queues: frozenset[str]  # With none, it is for every worker.


def add(hooks: list[Hook], function: Any, queues: Iterable[str] | None) -> Any:
    """What `on_startup` and `on_shutdown` do, whether they are used bare or with queues."""
    is_list = isinstance(queues, Iterable) and not isinstance(queues, str)
    names = frozenset(map(validation.queue_name, queues or ()) if is_list else ())
    if queues is not None and not names:
        raise InvalidInput("queues is a list of one or more names, as in queues=['gpu']")

    def declare(function: Any) -> Any:
        if not callable(function):
            raise InvalidInput("a hook is a function; name its queues as in queues=['gpu']")
        hooks.append(Hook(function, names))
        return function

    return declare if function is None else declare(function)


def for_queues(hooks: Iterable[Hook], served: Collection[str]) -> Iterator[Callable[[], Any]]:
    """The functions to run in a worker that serves these queues."""
    return (each.function for each in hooks if not each.queues or each.queues & {*served})


def unknown_queues(hooks: Iterable[Hook], known: Collection[str]) -> Iterator[str]:
    """A warning for each queue that a hook may have misspelt."""
    for function, queues in hooks:
        for queue in sorted(queues.difference(known)):
            import difflib  # Slow to import, and seldom needed.

            name = getattr(function, "__qualname__", function)
            yield (
                f"the hook {name} is for the queue {queue!r}, which no task declares and this "
                f"worker does not serve{suggest(difflib.get_close_matches(queue, known))}"
            )
