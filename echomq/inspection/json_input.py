"""Reading JSON that a person typed."""

from __future__ import annotations

import json
import math
from typing import Any

from echomq.errors import InvalidInput
from echomq.queue.validation import shown

__all__ = ["parse_json"]

_QUOTES = """ (text needs its quotes, as in '"text"')"""


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{shown(text)} is not a finite number")
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {shown(key)} is there twice")
        found[key] = value
    return found


_DECODER = json.JSONDecoder(
    parse_float=_finite, parse_constant=_finite, object_pairs_hook=_without_repeats
)


def parse_json(what: str, text: str, hint: str = _QUOTES) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.lower().removesuffix(' at')} at column {error.pos + 1}{hint}"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise InvalidInput(f"{what} is not JSON: {cause}: {shown(text.strip())}")
