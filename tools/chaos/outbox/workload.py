"""The transactions that a producer makes, whatever it makes them with."""

import random
import re
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from echomq import Call
from tools.chaos.outbox.records import Committed, folder
from tools.chaos.outbox.tasks import Tasks

INSERT = "INSERT INTO calls VALUES (:producer, :row, :part, :name, :queue, :job_id)"
NEXT_ROW = "SELECT coalesce(max(row) + 1, 0) FROM calls WHERE producer = :producer"
PAUSE = 0.02  # Seconds, for a producer that has nothing to do or has lost its database.


def for_psycopg(statement: str) -> str:
    return re.sub(r":(\w+)", r"%(\1)s", statement)


class RollBack(Exception):
    """Raised to undo a transaction or a savepoint."""


class Step(NamedTuple):
    """The calls of one `enqueue_many`, and what to store about each once its id is known."""

    calls: list[Call[Any]]
    records: list[Committed]
    in_savepoint: bool
    is_undone: bool  # Its savepoint is rolled back.

    def stored(self, handles: Sequence[Any]) -> list[dict[str, Any]]:
        pairs = zip(self.records, handles, strict=True)
        return [record._replace(job_id=handle.id)._asdict() for record, handle in pairs]


class Transaction(NamedTuple):
    steps: list[Step]
    is_undone: bool


class Workload:
    """A producer commits its rows in order, as far as the runner allows."""

    def __init__(self, tasks: Tasks, producer: str, seed: str) -> None:
        self._tasks, self._producer, self._rng = tasks, producer, random.Random(seed)

    def transaction(self, row: int) -> Transaction | None:
        allowed = int((folder() / f"allowed-{self._producer}").read_text())
        rng, steps = self._rng, []
        end = min(row + rng.choice([1, 1, 3, 10, 30]), allowed)
        while row < end:
            is_undone = rng.random() < 0.05
            if rng.random() < 0.08:
                rows = [self._flow(self._name(row))]
            else:
                count = min(rng.choice([1, 1, 4, 20]), end - row)
                rows = [self._plain(self._name(row + place)) for place in range(count)]
            records = [
                Committed(self._producer, row + place, part, name, call.queue, "")
                for place, named in enumerate(rows)
                for part, (name, call) in enumerate(named.items())
            ]
            calls = [call for named in rows for call in named.values()]
            steps.append(Step(calls, records, is_undone or rng.random() < 0.05, is_undone))
            row += 0 if is_undone else len(rows)
        return Transaction(steps, rng.random() < 0.1) if steps else None

    def _name(self, row: int) -> str:
        return f"{self._producer}-{row}-{secrets.token_hex(4)}"

    def _flow(self, name: str) -> dict[str, Call[Any]]:
        confirm, mail, join = self._tasks
        parts = {f"{name}.1": confirm, f"{name}.2": mail}
        calls = {part: task.prepare(part) for part, task in parts.items()}
        return {**calls, name: join.prepare(name, [call.output for call in calls.values()])}

    def _plain(self, name: str) -> dict[str, Call[Any]]:
        confirm, mail, _ = self._tasks
        draw = self._rng.random()
        if draw < 0.02:  # Slow enough to be running when its worker is killed.
            return {name: confirm.prepare(name, 0.5)}
        if draw < 0.05:
            return {name: confirm.using(delay=0.2, group="late").prepare(name)}
        return {name: (mail if draw < 0.25 else confirm).prepare(name)}
