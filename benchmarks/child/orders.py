"""The argument of the ordinary job."""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID, uuid4

from benchmarks.child.settings import GROUPS


@dataclass
class Order:
    id: UUID
    tenant: str
    total: Decimal
    placed: datetime
    lines: list[dict[str, Any]]


def make_order(number: int, note: str) -> Order:
    lines = [{"sku": f"item-{number + line}", "quantity": line + 1} for line in range(3)]
    lines[0]["note"] = note
    total = Decimal(number) / 100
    return Order(uuid4(), f"tenant-{number % GROUPS}", total, datetime.now(UTC), lines)
