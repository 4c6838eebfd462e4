"""An error's summary and traceback, as they are stored.

The text is what `traceback` prints. Nearly all of its cost is in the frames, which are the same for
every job that fails in the same place, so those are formatted once.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Hashable
from types import CodeType, TracebackType
from typing import Any

from echomq.queue.validation import MAX_ERROR, MAX_TRACEBACK, clipped
from echomq.tasks.retries import leaves

MAX_CACHED_FRAMES = 5000
_LONGEST_PLAIN_CHAIN = 8  # Causes can form a cycle.
_CAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"
_CONTEXT = "\nDuring handling of the above exception, another exception occurred:\n\n"
# Python prints more than a name and a message for these.
_ELABORATED = BaseExceptionGroup, SyntaxError, ImportError, NameError, AttributeError


class _Stack(traceback.StackSummary):
    """Frames that have been formatted."""

    def __init__(self, frames: TracebackType | None, codes: list[CodeType]) -> None:
        stack = traceback.extract_tb(frames)
        super().__init__(stack)
        self.text = "".join(stack.format())
        self._codes = codes  # While they live, no other code has the ids in its key.

    def format(self, **_: Any) -> list[str]:
        return [self.text]


class _Stacks:
    """A cache for any thread. It takes no lock, which a fork could copy while it is held."""

    def __init__(self) -> None:
        self._stacks: dict[Hashable, _Stack] = {}
        self._frames = 0

    def get(self, first: TracebackType | None) -> _Stack:
        # Code compares equal to the same code in another file, so the key has its identity.
        places, codes, frames = [vars(sys).get("tracebacklimit")], [], first
        while frames:
            codes.append(code := frames.tb_frame.f_code)
            places += id(code), frames.tb_lasti, frames.tb_lineno
            frames = frames.tb_next
        if (stack := self._stacks.get(key := tuple(places))) is None:
            if self._frames > MAX_CACHED_FRAMES:
                self._stacks, self._frames = {}, 0
            stack = self._stacks[key] = _Stack(first, codes)
            self._frames += len(codes)
        return stack


_stack_of = _Stacks().get


def describe(error: BaseException) -> tuple[str, str]:
    """One line about it, and its traceback without the worker's own frames."""
    frames = error.__traceback__
    while frames and str(frames.tb_frame.f_globals.get("__name__")).startswith("echomq."):
        frames = frames.tb_next
    try:
        summary, text = _summary(error), format_error(error, frames)
    except BaseException:  # Formatting runs the exception's own code.
        summary = type(error).__name__
        text = "".join([*traceback.format_tb(frames), summary])
    return clipped(summary, MAX_ERROR), clipped(text, MAX_TRACEBACK)


def format_error(error: BaseException, frames: TracebackType | None) -> str:
    """What `traceback.format_exception` gives, joined."""
    return _format_plain(error, frames) or _format_any(error, frames)


def _summary(error: BaseException) -> str:
    """A group is described by what it holds: its own text only counts them."""
    is_group = isinstance(error, BaseExceptionGroup)
    text = "; ".join(dict.fromkeys(map(_summary, leaves(error)))) if is_group else str(error)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _format_plain(error: BaseException, frames: TracebackType | None) -> str | None:
    """For an error, or a short chain of them, with only frames, a name and a message."""
    text = ""
    for _ in range(_LONGEST_PLAIN_CHAIN):
        if isinstance(error, _ELABORATED):
            break
        try:
            if hasattr(error, "__notes__"):
                break
            name, module, message = type(error).__qualname__, type(error).__module__, str(error)
            name = name if module in ("builtins", "__main__") else module + "." + name
        except Exception:
            break
        text = f"{name}: {message}\n{text}" if message else f"{name}\n{text}"
        if stack := _stack_of(frames).text:
            text = f"Traceback (most recent call last):\n{stack}{text}"
        if error.__cause__ is not None:
            error, text = error.__cause__, _CAUSE + text
        elif error.__context__ is not None and not error.__suppress_context__:
            error, text = error.__context__, _CONTEXT + text
        else:
            return text
        frames = error.__traceback__
    return None


def _format_any(error: BaseException, frames: TracebackType | None) -> str:
    whole = traceback.TracebackException(type(error), error, frames, limit=0, compact=True)
    left: list[tuple[Any, Any]] = [(whole, error)]
    while left:
        report, error = left.pop()
        if report is not None:
            report.stack = _stack_of(frames if report is whole else error.__traceback__)
            left += (report.__cause__, error.__cause__), (report.__context__, error.__context__)
            if report.exceptions:
                left += zip(report.exceptions, getattr(error, "exceptions", ()), strict=True)
    return "".join(whole.format())
