"""What an outbox stores, and the ids of its jobs. docs/reference/storage.md has the format."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgpack
import msgspec

from echomq import ids
from echomq.errors import InvalidInput, TooLarge
from echomq.model import Options
from echomq.tasks.call import Call
from echomq.tasks.flows import check_flow, closure, inherit_tags, payload_of

__all__ = ["Batch", "Row", "StoredJob", "jobs_of"]

MAX_BODY = 256 << 20  # Of a flow. It is well within what PostgreSQL and SQLite take.
_JOB, _FLOW = b"\x01", b"\x02"  # A body's first byte.
_FLOW_KEY = "+"


class Row(NamedTuple):
    """One call, or one whole flow. `queue` and `task` are those of a flow's last call."""

    number: int  # The table's own key, which rises and is never used again.
    key: str
    created: int  # Unix microseconds, by the producer's clock.
    queue: str
    task: str
    body: bytes

    @property
    def is_flow(self) -> bool:
        return self.key.startswith(_FLOW_KEY)

    def id_at(self, from_last: int = 0) -> str:
        """Each job of a flow is a millisecond before the next, so that they sort in its order."""
        return ids.outbox_id(self.created // 1000 - from_last, self.number)


class StoredJob(NamedTuple):
    queue: str
    options: Options
    payload: bytes
    parents: tuple[int, ...] = ()  # Their places in the flow.
    tolerant: bool = False


_read_call = msgspec.msgpack.Decoder(tuple[msgspec.Raw, bytes]).decode
_read_flow = msgspec.msgpack.Decoder(
    list[tuple[str, msgspec.Raw, bytes, tuple[int, ...], bool]]
).decode


class Batch:
    """The rows for some calls, in order. Calls with links form one flow, where its first is."""

    def __init__(self, calls: Iterable[Call[Any]], headers: Mapping[str, str], now: int) -> None:
        given = self._given = [*calls]
        flow = self.flow = closure(call for call in given if call.parents)
        self.rows: list[Row] = []
        self._calls: list[Sequence[Call[Any]]] = []
        has_flow = False
        for call in given:
            if call not in flow:
                payload = payload_of(call.payload, call.wiring, headers)
                self._add([call], "-", _JOB + _pack([call.options.changed(), payload]), now)
            elif not has_flow:
                has_flow = True
                self._add([*flow], _FLOW_KEY, _flow_body(flow, headers), now)

    def _add(self, calls: Sequence[Call[Any]], mark: str, body: bytes, now: int) -> None:
        key = mark + secrets.token_urlsafe(16)[:21]
        self.rows.append(Row(0, key, now, calls[-1].queue, calls[-1].task.name, body))
        self._calls.append(calls)

    def numbered(self, numbers: Iterable[int]) -> tuple[list[Row], dict[Call[Any], str]]:
        """The rows, with the numbers that the table gave them, and the id of each call's job.

        A plain call that was given twice makes two jobs, which `ids_given` tells apart.
        """
        rows = [Row(n, *row[1:]) for n, row in zip(numbers, self.rows, strict=True)]
        found = {
            call: call.options.id or row.id_at(from_last)
            for row, calls in zip(rows, self._calls, strict=True)
            for from_last, call in enumerate(reversed(calls))
        }
        return rows, found

    def ids_given(self, rows: Sequence[Row], found: Mapping[Call[Any], str]) -> list[str]:
        """The id for each call that was given, from what `numbered` gave."""
        plain = (row.id_at() for row in rows if not row.is_flow)
        own = [None if call in self.flow else next(plain) for call in self._given]
        return [c.options.id or id or found[c] for c, id in zip(self._given, own, strict=True)]


def _pack(value: Any) -> bytes:
    return bytes(msgpack.packb(value))


def _flow_body(flow: dict[Call[Any], list[Call[Any]]], headers: Mapping[str, str]) -> bytes:
    check_flow(flow)
    places, heirs = {call: n for n, call in enumerate(flow)}, inherit_tags(flow, set(), ())
    body = _pack(
        [
            (
                call.queue,
                heirs.get(call, call.options).changed(),
                payload_of(call.payload, call.wiring, headers),
                [places[parent] for parent in call.parents],
                bool(call.wiring and call.wiring.tolerant),
            )
            for call in flow
        ]
    )
    if len(body) > MAX_BODY:
        raise TooLarge(f"a flow in an outbox may take {MAX_BODY:,} bytes, not {len(body):,}")
    return _FLOW + body


@functools.lru_cache(maxsize=256)
def _read_options(packed: bytes) -> Options:
    return msgspec.convert([*Options(**msgpack.unpackb(packed))], Options)


def jobs_of(row: Row) -> list[StoredJob]:
    """Parents come first. A body that cannot be read raises `InvalidInput`."""
    kind, rest = row.body[:1], row.body[1:]
    try:
        if kind != (_FLOW if row.is_flow else _JOB):
            raise ValueError("its format is not known")
        if kind == _JOB:
            options, payload = _read_call(rest)
            return [StoredJob(row.queue, _read_options(bytes(options)), payload)]
        jobs = [
            StoredJob(job[0], _read_options(bytes(job[1])), *job[2:]) for job in _read_flow(rest)
        ]
        if not jobs or any(not 0 <= p < n for n, job in enumerate(jobs) for p in job.parents):
            raise ValueError("its jobs are not in order")
    except (ValueError, TypeError, msgspec.DecodeError) as error:
        why = f"it is damaged, or from a later release ({error})"
        raise InvalidInput(f"row {row.number} of the outbox cannot be read: {why}") from None
    return jobs
