"""Reading rows, limiter states, pages and `INFO`. `lua/lib/rows.lua` has the stored format."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgpack

from echomq.model import Channel, Ending, Extent, Job, LimiterState, Page, RunEnd, RunStart, State
from echomq.model.job import SECOND
from echomq.model.search import Brief

FORMAT = 2  # The newest. A queue is in format 1 until a job of it needs a named limiter.
INLINE = 512  # A longer body is kept beside its row.
LONG = 16384  # A longer one does not pass through Lua.
STATES = {
    b"s": State.SCHEDULED,
    b"b": State.BLOCKED,
    b"p": State.PENDING,
    b"a": State.ACTIVE,
    b"c": State.COMPLETED,
    b"d": State.DEAD,
    b"x": State.CANCELLED,
}
LETTERS = {state: letter for letter, state in STATES.items()}

_CHANNELS = {channel.value for channel in Channel}
_LISTS = {"signalled", "also_awaiting", "start_by"}
_LOSSLESS = "surrogateescape"
_find_brief_extra = re.compile(b"group|last_error|tags|payload_size").search
_HEAD = struct.Struct(">cIQIHH")
_DEFAULTS = Job.__struct_defaults__[1:]  # Of the fields after the result, which are the extras.
_EXTRAS = Job.__struct_fields__[-len(_DEFAULTS) :]


def read_jobs(
    ids: Sequence[str], rows: Sequence[bytes], bodies: Mapping[bytes, bytes]
) -> list[Job]:
    """Large bodies come from `bodies`, and are empty if they are not there."""
    jobs, unpack, size = [], _HEAD.unpack_from, _HEAD.size
    for id, row in zip(ids, rows, strict=True):
        letter, attempts, at, keep, extras_size, result_size = unpack(row)
        start = size + extras_size
        end = start + result_size
        state, payload, result = STATES[letter], row[end:], row[start:end]
        if not extras_size:
            jobs.append(Job(id, state, attempts, at, keep, payload, result))
            continue
        rest, is_split, upload = _read_extras(row[size:start])
        if is_split:
            payload = bodies.get((upload or f"{id}p").encode(), payload)
            result = bodies.get(f"{id}r".encode(), result)
        jobs.append(Job(id, state, attempts, at, keep, payload, result, *rest))
    return jobs


def read_briefs(
    ids: Sequence[str], rows: Sequence[bytes], now: int, extras: bool
) -> list[Brief | None]:
    """None for a job that is not stored. Extras are slow to read, so few jobs' are."""
    briefs: list[Brief | None] = []
    unpack, size = _HEAD.unpack_from, _HEAD.size
    for id, row in zip(ids, rows, strict=True):
        if not row:
            briefs.append(None)
            continue
        letter, _, at, keep, extras_size, result_size = unpack(row)
        may_have_lapsed = letter in b"cx" and at + keep * SECOND <= now
        payload = row[size + extras_size + result_size :]
        if may_have_lapsed and read_jobs([id], [row], {})[0].has_lapsed(now):
            briefs.append(None)
        elif extras and extras_size and _find_brief_extra(row, size, size + extras_size):
            get = msgpack.unpackb(row[size : size + extras_size], unicode_errors=_LOSSLESS).get
            tags = tuple(sorted(get("tags").items())) if get("tags") else ()
            rest = get("group"), get("last_error"), tags, get("payload_size", 0)
            briefs.append(Brief(id, STATES[letter], at, payload, *rest))
        else:
            briefs.append(Brief(id, STATES[letter], at, payload))
    return briefs


@functools.lru_cache(maxsize=2048)
def _read_extras(packed: bytes) -> tuple[tuple[Any, ...], bool, str | None]:
    """A job's later fields, whether a body is outside the row, and an uploaded payload's field."""
    # Lua has one kind of string, and progress is the only extra that may not be text.
    extras = msgpack.unpackb(packed, unicode_errors="surrogateescape")
    if "progress" in extras:
        extras["progress"] = extras["progress"].encode(errors="surrogateescape")
    for name in extras.keys() & _LISTS:
        extras[name] = tuple(extras[name])
    if "gathers" in extras:
        extras["gathers"] = tuple(sorted(extras["gathers"].items()))
    for channel in extras.keys() & _CHANNELS:
        extras[channel] = Extent(*extras[channel])
    if "tags" in extras:
        extras["tags"] = tuple(sorted(extras["tags"].items()))
    if runs := extras.get("runs"):
        extras["runs"] = _read_runs(runs)
    if ends := extras.get("ends"):
        extras["ends"] = tuple(
            RunEnd(token, Ending(how or "failed"), *rest) for token, how, *rest in ends
        )
    rest = tuple(map(extras.get, _EXTRAS, _DEFAULTS))
    return rest, "payload_size" in extras or "result_size" in extras, extras.get("stowed")


def _read_runs(flat: list[Any]) -> tuple[RunStart, ...]:
    """Each but the last is stored as its difference from the next."""
    runs = [RunStart(*flat[-3:])]
    for n in range(len(flat) - 6, -1, -3):
        (token, gap, worker), later = flat[n : n + 3], runs[-1]
        runs.append(
            RunStart(token, later.started - gap, later.worker if worker is True else worker)
        )
    return tuple(runs[::-1])


def read_limiter(packed: bytes | None) -> LimiterState:
    record = dict(msgpack.unpackb(packed)) if packed else {}
    for internal in ("top", "timer", "turn", "rank", "place"):
        record.pop(internal, None)
    log, rate = record.pop("spent", ()), record.pop("rate", None)
    spent = tuple(zip(log[::2], log[1::2], strict=True))
    return LimiterState(rate=rate and tuple(rate), spent=spent, **record)


def read_page(page: bytes) -> Page:
    queue, gate, *ids = page.decode().split()
    return Page(queue, tuple(ids), gate)


def write_pages(pages: Sequence[Page]) -> list[str]:
    return [f"{page.queue} {page.gate} {' '.join(page.ids)}" for page in pages]


def without_payload(row: bytes) -> bytes:
    *_, extras_size, result_size = _HEAD.unpack_from(row)
    return row[: _HEAD.size + extras_size + result_size]


def _holds_result(row: bytes) -> bool:
    return b"result_size" not in row[_HEAD.size : _HEAD.size + _HEAD.unpack_from(row)[4]]


def read_changes(message: bytes) -> Iterator[tuple[str, str, Job | None]]:
    """The queue, id and job of each change in a published message."""
    queue, ids, rows = msgpack.unpackb(message, raw=True)
    for id, row in zip(ids.decode().split(), rows, strict=True):
        job = read_jobs([id], [row], {})[0] if row and _holds_result(row) else None
        yield queue.decode(), id, job


def read_info(reply: bytes) -> dict[str, str]:
    lines = reply.decode(errors="replace").splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


def info_number(info: Mapping[str, str], name: str) -> int:
    """0 for a field that a hosted server leaves out or blanks."""
    text = info.get(name, "")
    return int(text) if text.isdecimal() else 0


class Replicas(NamedTuple):
    """How many of a primary's replicas are at each stage."""

    ready: int  # They have acknowledged writes.
    silent: int  # "Online", with nothing acknowledged: loading their first copy, or only just done.
    syncing: int  # Their first copy is still being made or sent.


def count_replicas(info: Mapping[str, str]) -> Replicas:
    links = [text.split(",") for name, text in info.items() if re.fullmatch(r"slave\d+", name)]
    if not links:
        return Replicas(info_number(info, "connected_slaves"), 0, 0)
    online = [link for link in links if "state=online" in link]
    silent = sum("offset=0" in link for link in online)
    return Replicas(len(online) - silent, silent, len(links) - len(online))
