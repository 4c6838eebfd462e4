"""For a peer that carries only JSON's types: msgspec converts an order both ways."""

from collections.abc import Sequence
from typing import Any

import msgspec

from benchmarks.child import handlers
from benchmarks.child.orders import Order

ORDINARY = handlers.settings.handler == "ordinary"


def blocking_order(fields: dict[str, Any]) -> dict[str, Any]:
    return handlers.check_order(msgspec.convert(fields, Order))


async def async_order(fields: dict[str, Any]) -> dict[str, Any]:
    return blocking_order(fields)


def encode(payload: Any) -> Any:
    return msgspec.to_builtins(payload) if ORDINARY else payload


def encode_many(payloads: Sequence[Any]) -> Sequence[Any]:
    return msgspec.to_builtins(payloads) if ORDINARY else payloads
