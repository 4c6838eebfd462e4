"""Reading JSON arguments from the command line and from JSON Lines."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from echomq.errors import InvalidInput
from echomq.queue.validation import shown

Arguments = tuple[list[Any], dict[str, Any]]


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


def _parse(what: str, text: str, hint: str = "") -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.lower().removesuffix(' at')} at column {error.pos + 1}{hint}"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise InvalidInput(f"{what} is not JSON: {cause}: {shown(text.strip())}")


def json_value(what: str, text: str) -> Any:
    if text.startswith("-") and not text[1:2].isdigit():
        raise InvalidInput(f"there is no option {shown(text)}")
    return _parse(what, text, """ (text needs its quotes, as in '"text"')""")


def from_argv(argv: Sequence[str]) -> Arguments:
    """Each item is one argument: JSON, or NAME=JSON."""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for position, text in enumerate(argv, 1):
        name, equals, value = text.partition("=")
        if not (equals and name.isidentifier()):
            args.append(json_value(f"argument {position}", text))
        elif name in kwargs:
            raise InvalidInput(f"the argument {name!r} is given twice")
        else:
            kwargs[name] = json_value(f"the argument {name!r}", value)
    return args, kwargs


def from_lines(lines: Iterable[bytes]) -> Iterator[tuple[int, Arguments]]:
    """Each after its number. An array is positional arguments, and an object keywords."""
    for number, line in enumerate(lines, 1):
        try:
            text = line.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InvalidInput(f"line {number} is not UTF-8: save the file as UTF-8") from None
        if not text.strip():
            continue
        value = _parse(f"line {number}", text.rstrip())
        if not isinstance(value, list | dict):
            raise InvalidInput(
                f"line {number} must be an array of arguments or an object of keywords, "
                f"not {shown(text.strip())}"
            )
        yield number, (value, {}) if isinstance(value, list) else ([], value)
