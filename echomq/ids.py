"""Branded ids: three capitals, then a 63-bit Snowflake as eleven Base62 digits.

The Snowflake is ``milliseconds(41) << 22 | node(10) << 12 | sequence(12)``, counted from
2024-01-01T00:00:00Z. The digits are zero-padded and in ASCII order, so ids of one namespace sort
as text in the order of their Snowflakes.
"""

import os
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from echomq.errors import InvalidId
from echomq.forks import ProcessLocal

_NODE_BITS = 10
_SEQUENCE_BITS = 12
_TIME_SHIFT = _NODE_BITS + _SEQUENCE_BITS

EPOCH_MS = 1_704_067_200_000
MAX_NODE = (1 << _NODE_BITS) - 1
MAX_SEQUENCE = (1 << _SEQUENCE_BITS) - 1
MAX_SNOWFLAKE = (1 << 63) - 1
LENGTH = 14
_OUTBOX_SEQUENCE = 1 << (_SEQUENCE_BITS - 1)
OUTBOX_NUMBERS = _OUTBOX_SEQUENCE << _NODE_BITS

_MILLISECOND = timedelta(milliseconds=1)
_EPOCH = datetime.fromtimestamp(EPOCH_MS // 1000, UTC)
_LAST_MS = EPOCH_MS + (MAX_SNOWFLAKE >> _TIME_SHIFT)

_DIGITS = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_VALUES = {digit: value for value, digit in enumerate(_DIGITS)}
_PAIRS = [high + low for high in _DIGITS for low in _DIGITS]  # Halves the divisions in `_digits`.

_match_namespace = re.compile(r"[A-Z]{3}").fullmatch
_match_id = re.compile(r"[A-Z]{3}[0-9A-Za-z]{11}").fullmatch


def _digits(snowflake: int) -> str:
    digits = ""
    for _ in range(5):
        snowflake, pair = divmod(snowflake, 62 * 62)
        digits = _PAIRS[pair] + digits
    return _DIGITS[snowflake] + digits


_LARGEST_DIGITS = _digits(MAX_SNOWFLAKE)


@dataclass(frozen=True, slots=True)
class ParsedId:
    """The parts of an id."""

    namespace: str
    """The three letters that start the id."""
    snowflake: int
    """The 63-bit number that the rest of the id spells."""
    time: datetime
    """When the id was minted, in UTC."""
    node: int
    """Who minted it. For an id from the server, this is the queue's number."""
    sequence: int
    """Tells apart the ids that one node minted in one millisecond."""


def compose(unix_ms: int, node: int, sequence: int) -> int:
    """Pack a Unix time in milliseconds, a node and a sequence number into a Snowflake."""
    _check_range("time in Unix milliseconds", unix_ms, EPOCH_MS, _LAST_MS)
    _check_range("node", node, 0, MAX_NODE)
    _check_range("sequence", sequence, 0, MAX_SEQUENCE)
    return (unix_ms - EPOCH_MS) << _TIME_SHIFT | node << _SEQUENCE_BITS | sequence


def encode(snowflake: int, namespace: str = "JOB") -> str:
    """Write a Snowflake as an id."""
    _check_namespace(namespace)
    _check_range("Snowflake", snowflake, 0, MAX_SNOWFLAKE)
    return namespace + _digits(snowflake)


def validate(id: object, namespace: str | None = "JOB") -> str:
    """Return `id`, or raise `InvalidId` with the cause. A `namespace` of None admits any."""
    if (
        isinstance(id, str)
        and _match_id(id)
        and id[3:] <= _LARGEST_DIGITS
        and (namespace is None or id[:3] == namespace)
    ):
        return id
    raise InvalidId(_explain(id, namespace))


def is_valid(id: object, namespace: str | None = "JOB") -> bool:
    """Tell whether `validate` would accept `id` in `namespace`."""
    try:
        validate(id, namespace)
    except InvalidId:
        return False
    return True


def snowflake_of(id: str) -> int:
    """Read the Snowflake of an id in any namespace."""
    snowflake = 0
    for digit in validate(id, None)[3:]:
        snowflake = snowflake * 62 + _VALUES[digit]
    return snowflake


def parse(id: str, namespace: str | None = None) -> ParsedId:
    """Split `id` into its parts.

    Raises:
        InvalidId: The id is not well formed, or `namespace` is given and the id has another.
    """
    snowflake = snowflake_of(validate(id, namespace))
    return ParsedId(
        namespace=id[:3],
        snowflake=snowflake,
        time=_time(snowflake),
        node=_node(snowflake),
        sequence=snowflake & MAX_SEQUENCE,
    )


def time_of(id: str) -> datetime:
    """Return when `id` was minted, in UTC."""
    return _time(snowflake_of(id))


def node_of(id: str) -> int:
    """Tell which node minted an id. For a job that the bus minted, it is the queue's number."""
    return _node(snowflake_of(id))


def outbox_id(unix_ms: int, number: int) -> str:
    """An id for a row of an outbox, which cannot ask the store for one.

    The row's number fills the node and the upper half of the sequences, which a queue all but never
    reaches. So the node says nothing of the job's queue.
    """
    node, rest = divmod(number % OUTBOX_NUMBERS, _OUTBOX_SEQUENCE)
    elapsed = min(max(unix_ms, EPOCH_MS), _LAST_MS) - EPOCH_MS
    return "JOB" + _digits(
        elapsed << _TIME_SHIFT | node << _SEQUENCE_BITS | _OUTBOX_SEQUENCE + rest
    )


def is_from_outbox(id: str) -> bool:
    """Tell whether `outbox_id` could have made an id."""
    return bool(snowflake_of(id) & _OUTBOX_SEQUENCE)


def number_bits(id: str) -> int:
    """The number of the row that an outbox's id was made for, modulo `OUTBOX_NUMBERS`."""
    snowflake = snowflake_of(id)
    return _node(snowflake) * _OUTBOX_SEQUENCE + snowflake % _OUTBOX_SEQUENCE


class Minter:
    """Mints strictly rising ids from any number of threads.

    When the clock steps back, or a millisecond's 4,096 ids are spent, the ids run ahead of the
    clock rather than wait for it. Two minters with the same namespace and node can collide.

    Args:
        namespace: The three letters that start each id.
        node: This minter's number, from 0 to 1,023.
        clock: A function that returns Unix seconds.
    """

    def __init__(
        self, namespace: str = "JOB", node: int = 0, clock: Callable[[], float] = time.time
    ) -> None:
        _check_namespace(namespace)
        _check_range("node", node, 0, MAX_NODE)
        self.namespace = namespace
        self.node = node
        self._clock = clock
        self._lock = threading.Lock()
        self._last_tick = -1  # Time and sequence as one number, so a full sequence carries over.

    def mint(self) -> str:
        """Return an id above every earlier one of this minter."""
        now = max(int(self._clock() * 1000), EPOCH_MS)
        with self._lock:
            tick = self._last_tick = max(now << _SEQUENCE_BITS, self._last_tick + 1)
        snowflake = compose(tick >> _SEQUENCE_BITS, self.node, tick & MAX_SEQUENCE)
        return self.namespace + _digits(snowflake)


# A child that kept its parent's minters would repeat their ids, or inherit a held lock.
_minters = ProcessLocal[dict[str, Minter]](dict)


def mint(namespace: str = "JOB") -> str:
    """Return a new id that starts with `namespace`, and is unique and rising in this process.

    The node is the low ten bits of the process id, so two processes can share one. Where that
    matters, give each a `Minter` with its own node, or let the queue mint.
    """
    _check_namespace(namespace)
    minters = _minters.get()
    minter = minters.get(namespace)
    if minter is None:
        minter = minters.setdefault(namespace, Minter(namespace, os.getpid() & MAX_NODE))
    return minter.mint()


def _time(snowflake: int) -> datetime:
    return _EPOCH + _MILLISECOND * (snowflake >> _TIME_SHIFT)


def _node(snowflake: int) -> int:
    return snowflake >> _SEQUENCE_BITS & MAX_NODE


def _check_namespace(namespace: object) -> None:
    if not (isinstance(namespace, str) and _match_namespace(namespace)):
        raise InvalidId(f"an id's namespace must be three capitals A-Z, not {namespace!r:.40}")


def _check_range(part: str, value: object, low: int, high: int) -> None:
    if not isinstance(value, int):
        raise InvalidId(f"an id's {part} must be of type int, not {type(value).__name__}")
    if not low <= value <= high:
        raise InvalidId(f"an id's {part} must be in the range {low} to {high}, not {value}")


def _explain(id: object, namespace: str | None) -> str:
    """Say why `validate` refused an id."""
    if not isinstance(id, str):
        return f"an id must be of type str, not {type(id).__name__}"
    if len(id) != LENGTH:
        shown = id if len(id) <= 40 else id[:40] + "..."
        return f"id {shown!r} has length {len(id)}; an id has {LENGTH} characters"
    if namespace is not None and id[:3] != namespace:
        return f"id {id!r} has namespace {id[:3]!r}, not {namespace!r}"
    if not _match_namespace(id[:3]):
        return f"id {id!r} has namespace {id[:3]!r}, which is not three capitals A-Z"
    for digit in id[3:]:
        if digit not in _VALUES:
            return f"id {id!r} holds {digit!r}, which is not a Base62 digit (0-9, A-Z, a-z)"
    return f"id {id!r} is out of range: the largest is {id[:3] + _LARGEST_DIGITS!r}"
