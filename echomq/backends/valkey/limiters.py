"""Requests and replies of the commands for named limiters."""

from __future__ import annotations

from typing import Any

from echomq import model


def change(command: model.ChangeLimiter, _: Any) -> Any:
    """A limiter stores nothing for a field at its default."""
    changes = [(field, value or None) for field, value in command.changes.items()]
    return command.id, changes, command.hold


def permits(value: Any) -> tuple[model.Permit, ...]:
    return tuple(
        model.Permit(subqueue.decode(), jobs, tuple(map(bytes.decode, costs)), rank)
        for subqueue, jobs, costs, rank in value
    )


def wakes(value: Any, *_: Any) -> model.Wakes:
    names = [name.decode() for name in value[1]]
    return model.Wakes(value[0], [*zip(names[::2], names[1::2], strict=True)])


def taken(value: Any, *_: Any) -> model.Taken:
    granted, refused, too_costly, unknown, changed, has_places, window, woken, now = value
    return model.Taken(
        granted,
        [*zip(map(bytes.decode, refused[::2]), refused[1::2], strict=True)],
        [(position, id.decode(), most) for position, id, most in too_costly],
        [name.decode() for name in unknown],
        [name.decode() for name in changed],
        has_places,
        window,
        wakes(woken),
        now,
    )


def uses(value: Any, *_: Any) -> list[model.LimiterUse]:
    return [_use(*each) for each in value]


def _rules(concurrency: int, rates: Any) -> model.Rules:
    return model.Rules(concurrency or None, tuple(map(tuple, rates)) or None)


def _use(id: bytes, is_defined: bool, concurrency: int, rates: Any, *rest: Any) -> model.LimiterUse:
    *middle, used, opens_in, waiting, own, declared, keys = rest
    limits = concurrency or None, tuple(map(tuple, rates))
    last = (
        tuple(used),
        opens_in,
        tuple(map(bytes.decode, waiting)),
        _rules(*own),
        _rules(*declared),
        keys,
    )
    return model.LimiterUse._make((id.decode(), is_defined, *limits, *middle, *last))
