"""Telling an exception that the host program raised into our code from a failure of our own."""

from __future__ import annotations

import inspect
import os
import signal
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep


def is_interrupt(error: BaseException) -> bool:
    """Whether a signal handler, or a timer such as `gevent.Timeout`, raised `error`.

    It may be of any class, so a clause that retries or swallows errors must ask first.
    """
    if not isinstance(error, Exception):
        return True
    entry = error.__traceback__
    while entry and (inner := entry.tb_next):
        is_ours = inner.tb_frame.f_code.co_filename.startswith(_PACKAGE)
        if not is_ours and _is_handler(inner.tb_frame, entry.tb_frame):
            return True
        entry = inner
    return False


def _is_handler(frame: FrameType, caller: FrameType) -> bool:
    """A handler is given the frame that it interrupts. One that drops it is known by its code."""
    code = frame.f_code
    if code.co_argcount < 2 and not code.co_flags & inspect.CO_VARARGS:
        return False
    for value in frame.f_locals.values():
        if value is caller or (type(value) is tuple and any(v is caller for v in value[-2:])):
            return True
    handlers = map(signal.getsignal, range(1, min(signal.NSIG, 32)))
    return any(getattr(handler, "__code__", None) is code for handler in handlers)
