"""Checking what callers pass, enqueue options among it, and turning it into the store's units."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from enum import Enum
from functools import partial
from numbers import Integral
from typing import Any, TypedDict
from uuid import UUID

from echomq import ids
from echomq.errors import InvalidInput, TooLarge
from echomq.model import Options, State
from echomq.model.job import SECOND, Tags

Duration = float | timedelta
"""A length of time: a number of seconds, or a `timedelta`."""
Rates = str | Sequence[str]

MAX_BODY = 16 << 20
MAX_WEIGHT = 1000
MAX_NAME = 256
MAX_WINDOWS = 5
MAX_TAGS = 10
MAX_TAG_NAME = 64
MAX_PROGRESS = 1024
MAX_ERROR = 512
MAX_TRACEBACK = 8192
MAX_PRIORITY = 10**9
MAX_COUNT = 10**12
_MAX_SECONDS = 100 * 365 * 86_400
_LONGEST_DEBOUNCE = 10  # Times the wait, unless the caller says.

# Spaces and commas separate names, braces choose a cluster slot, and `#` is the registry's.
# A name also goes unquoted into the commands that are suggested.
_NAME_PUNCTUATION = "._:-/@+="
_RATE = re.compile(r"\s*([\d_]+)\s*/\s*(\d+(?:\.\d+)?)?\s*([a-z]+)\s*")
_UNITS = {
    "ms": 0.001,
    **dict.fromkeys(["s", "sec", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86_400),
}


class SharedOptions(TypedDict, total=False):
    """The options that a task takes in the same form as a queue does."""

    keep: Duration | None
    """How long a completed or cancelled job, with its result, stays readable.

    The default is a day for a task and 0 for a raw queue. With 0 or None, no result is stored.
    """
    priority: int | None
    """Jobs with a higher priority start first. The default is 0, and it may be negative."""
    expires: Duration | datetime | None
    """Cancel the job if it has not started by this time, or this long after the enqueue."""
    throttle: Duration | None
    """Treat enqueues with the same `unique` key as duplicates for this long after the first."""
    debounce: Duration | None
    """Wait this long before starting, and start the wait again at each duplicate enqueue.

    A duplicate is one with the same `unique` key. Its arguments replace those of the waiting job.
    """
    max_wait: Duration | None
    """The longest that `debounce` can delay a job. The default is ten times `debounce`."""


class JobOptions(SharedOptions, total=False):
    """The options of `Queue.enqueue`. None is the same as leaving an option out."""

    id: str | None
    """Your own id for the job, from `ids.mint`. Enqueuing a stored id again adds no job."""
    delay: Duration | None
    """For how long the job is scheduled before it becomes pending."""
    at: datetime | None
    """When the job becomes pending, as a datetime with a time zone."""
    group: str | None
    """The group that the job takes turns and shares limits with."""
    cost: int | None
    """How much of a `rate` each claim of the job uses. The default is 1."""
    unique: str | None
    """A key. While a job with this key is unfinished, another enqueue is a duplicate."""
    tags: Mapping[str, object] | None
    """Up to ten names and values to find the job by."""


def shown(value: object) -> str:
    text = repr(value[:60] if isinstance(value, str | bytes) else value)
    return text if len(text) <= 60 else text[:57] + "..."


def seconds(name: str, value: object, *, positive: bool = False) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, (int, float)):
        raise InvalidInput(f"{name} must be seconds or a timedelta, not {shown(value)}")
    if not 0 <= number <= _MAX_SECONDS or (positive and not number):
        least = "more than 0" if positive else "0 or more"
        raise InvalidInput(f"{name} must be {least} seconds, up to 100 years, not {shown(value)}")
    return number


def micros(name: str, value: object, *, positive: bool = False) -> int:
    return math.ceil(round(seconds(name, value, positive=positive) * SECOND, 3)) or int(positive)


def instant(name: str, value: object) -> int:
    if not isinstance(value, datetime):
        raise InvalidInput(f"{name} must be a datetime, not {shown(value)}")
    if value.utcoffset() is None:
        raise InvalidInput(f"{name} is a naive datetime: give it a zone, such as tzinfo=UTC")
    if value.year > 2200:
        raise InvalidInput(f"{name} must be before the year 2200, not {value.year}")
    return max(round(value.timestamp() * SECOND), 1)


def whole(name: str, value: object, least: int, most: int = MAX_COUNT) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise InvalidInput(
            f"{name} must be a whole number from {least:,} to {most:,}, not {shown(value)}"
        )
    return int(value)


def text(name: str, value: object, limit: int = MAX_NAME) -> str:
    if not isinstance(value, str) or not value:
        raise InvalidInput(f"{name} must be a string that is not empty, not {shown(value)}")
    try:
        encoded = value[: limit + 1].encode()
    except UnicodeEncodeError:
        raise InvalidInput(f"{name} is not valid Unicode: {shown(value)}") from None
    if len(encoded) > limit:
        raise TooLarge(f"{name} is longer than the limit of {limit} bytes: {shown(value)}")
    return value if type(value) is str else encoded.decode()


def queue_name(value: object) -> str:
    return plain_name("a queue's name", value)


def plain_name(what: str, value: object) -> str:
    name = text(what, value)
    if not all(map(_may_be_in_name, name)):
        allowed = f"letters, digits and {' '.join(_NAME_PUNCTUATION)}"
        raise InvalidInput(f"{what} may use only {allowed}, not {shown(name)}")
    return name


def _may_be_in_name(character: str) -> bool:
    """Some scripts write their vowels as marks, which are not letters."""
    return character in _NAME_PUNCTUATION or unicodedata.category(character)[0] in "LMN"


def tags(value: object) -> Tags:
    """As they are stored. One whose value is None is left out."""
    if not isinstance(value, (dict, Mapping)):
        raise InvalidInput(f"tags must be a mapping of names to values, not {shown(value)}")
    checked = sorted([_tag(name, each) for name, each in value.items() if each is not None])
    if len(checked) > MAX_TAGS:
        raise TooLarge(f"{len(checked):,} tags are over the limit of {MAX_TAGS} for a job")
    return tuple(checked)


def _tag(name: object, value: object) -> tuple[str, str]:
    name = text("a tag's name", name, MAX_TAG_NAME)
    if "=" in name or "\0" in name:
        raise InvalidInput(f"a tag's name may not hold = or NUL: {shown(name)}")
    value = value.value if isinstance(value, Enum) else value
    if isinstance(value, bool):
        value = str(value).lower()
    elif type(value) is not str and isinstance(value, (int, UUID, Integral)):
        value = str(value)
    elif not isinstance(value, str):
        kinds = "a string, a whole number, a bool, a UUID or an enum of those"
        raise InvalidInput(f"the tag {name!r} must be {kinds}, not {type(value).__name__}")
    if "\0" in value:
        raise InvalidInput(f"the tag {name!r} may not hold NUL")
    return name, value and text(f"the tag {name!r}", value)


def body(name: str, value: object, limit: int = MAX_BODY) -> bytes:
    if type(value) is bytes and len(value) <= limit:
        return value
    if not isinstance(value, bytes | bytearray | memoryview):
        raise InvalidInput(f"{name} must be bytes, not {type(value).__name__}")
    size = value.nbytes if isinstance(value, memoryview) else len(value)
    if size > limit:
        most = f"{limit >> 20} MiB" if limit >= 1 << 20 else f"{limit:,} bytes"
        raise TooLarge(f"{name} is {size:,} bytes, over the limit of {most}")
    return bytes(value)


def clipped(value: str, limit: int) -> str:
    """Valid text of at most `limit` bytes, cut in the middle, where a traceback says least."""
    if len(value) <= limit and value.isascii():
        return value
    if len(value) > 2 * limit:
        value = value[:limit] + value[-limit:]
    encoded = value.encode(errors="backslashreplace")
    if len(encoded) > limit:
        encoded = encoded[: limit // 2] + b" [...] " + encoded[7 - limit // 2 :]
    return encoded.decode(errors="ignore")


def state(value: object) -> State:
    if value not in list(State):
        raise InvalidInput(f"state must be one of {', '.join(State)}, not {shown(value)}")
    return State(str(value))


def lease_of(id: object, token: object) -> tuple[str, int]:
    return ids.validate(id), whole("the token", token, 0, 2**32 - 1)


def rate(value: object) -> tuple[int, int]:
    match = _RATE.fullmatch(value.lower()) if isinstance(value, str) else None
    if not match or match[3] not in _UNITS or not match[1].strip("_"):
        raise InvalidInput(f"a rate looks like '100/s', '600/min' or '5/10s', not {shown(value)}")
    window = micros("a rate's window", float(match[2] or 1) * _UNITS[match[3]], positive=True)
    return whole("a rate's amount", int(match[1].replace("_", "")[:20]), 1), window


def limits(**given: Any) -> dict[str, Any]:
    """The `LimiterState` fields for the limits that are not `...`."""
    changes = {name: value for name, value in given.items() if value is not ...}
    if changes.get("concurrency") is not None:
        changes["concurrency"] = whole("concurrency", changes["concurrency"], 1)
    if changes.get("max_pending") is not None:
        changes["max_pending"] = whole("max_pending", changes["max_pending"], 1)
    if changes.get("rate") is not None:
        changes["rate"] = rate(changes["rate"])
    if changes.get("weight") is not None:
        changes["weight"] = whole("weight", changes["weight"], 1, MAX_WEIGHT)
    if not isinstance(changes.get("ordered"), bool | None):
        raise InvalidInput(f"ordered must be True, False or None, not {shown(changes['ordered'])}")
    return changes


def shared_limits(concurrency: Any, rate: Any) -> dict[str, Any]:
    """The `SharedLimiter` fields for the limits that are not `...`."""
    changes = limits(concurrency=concurrency)
    if rate is not ...:
        changes["rates"] = None if rate is None else _rates(rate)
    return changes


def _rates(value: object) -> tuple[tuple[int, int], ...]:
    """The shortest window first."""
    rates = [*map(rate, value if isinstance(value, list | tuple) and value else [value])]
    if len(rates) > MAX_WINDOWS:
        raise TooLarge(f"{len(rates)} rates are over the limit of {MAX_WINDOWS} for a limiter")
    if len({window for _, window in rates}) < len(rates):
        raise InvalidInput(f"two of the rates {shown(value)} have the same window")
    return tuple(sorted(rates, key=lambda each: each[1]))


def dead_limit(**given: Any) -> dict[str, Any]:
    """The `DeadLimit` fields for the limits that are not `...`."""
    changes = {name: value for name, value in given.items() if value is not ...}
    if changes.get("count") is not None:
        changes["count"] = whole("count", changes["count"], 0)
    if changes.get("age") is not None:
        changes["age"] = micros("age", changes["age"], positive=True)
    return changes


_positive_micros = partial(micros, positive=True)
# For each option, the check that gives the value of its field in `model.Options`.
_OPTION_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "id": lambda _, value: ids.validate(value),
    "tags": lambda _, value: tags(value),
    "delay": micros,
    "at": instant,
    "priority": lambda name, value: whole(name, value, -MAX_PRIORITY, MAX_PRIORITY),
    "cost": lambda name, value: whole(name, value, 1),
    "keep": lambda name, value: math.ceil(seconds(name, value)),
    **dict.fromkeys(["group", "unique"], text),
    **dict.fromkeys(["expires", "throttle", "debounce", "max_wait"], _positive_micros),
}


def job_options(given: JobOptions) -> Options:
    fields: dict[str, Any] = {}
    for name, value in given.items():
        if name not in _OPTION_CHECKS:
            known = ", ".join(JobOptions.__annotations__)
            raise InvalidInput(f"{name!r} is not an option of a job; those are {known}")
        if name == "expires" and isinstance(value, datetime):
            fields["expires_at"] = instant(name, value)
        elif value is not None:
            fields["expires_in" if name == "expires" else name] = _OPTION_CHECKS[name](name, value)
    _check_combination(fields)
    if "debounce" in fields:
        fields["delay"] = fields["debounce"]
        fields["debounce"] = fields.pop("max_wait", fields["delay"] * _LONGEST_DEBOUNCE)
        fields["debounce"] = min(fields["debounce"], _MAX_SECONDS * SECOND)
    return Options(**fields)


def _check_combination(fields: dict[str, Any]) -> None:
    if "throttle" in fields or "debounce" in fields or "at" in fields:
        for pair in ("delay at", "throttle debounce", "debounce delay", "debounce at"):
            first, second = pair.split()
            if first in fields and second in fields:
                raise InvalidInput(f"give {first} or {second}, not both")
        if "unique" not in fields and ("throttle" in fields or "debounce" in fields):
            raise InvalidInput("throttle and debounce need a key: give unique= too")
    if "max_wait" in fields and "debounce" not in fields:
        raise InvalidInput("max_wait is the longest wait of a debounce: give debounce= too")
