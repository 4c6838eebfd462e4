"""A worker process's logs, as text or JSON beside the app's own set-up; and what its jobs print."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import os
import reprlib
import select
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from echomq.wording import escaped

logger = logging.getLogger("echomq.worker")


_STANDARD = {*vars(logging.LogRecord("", 0, "", 0, "", None, None)), "message", "asctime"}
# `json.dumps` would make one for each call.
_encode = json.JSONEncoder(default=str).encode
_encode_strictly = json.JSONEncoder(default=str, allow_nan=False).encode


class JobFields(dict[str, Any]):
    """The `job` of a record that was logged inside one: `id`, `task`, `queue` and `attempt`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # A `SocketHandler` sends it to a program with no EchoMQ.


def extra_fields(record: logging.LogRecord) -> dict[str, Any]:
    """What was given as `extra`, as values that JSON can hold."""
    return {
        str(name): _as_json(value)
        for name, value in vars(record).items()
        if name not in _STANDARD and not isinstance(value, JobFields)
    }


def _as_json(value: object) -> Any:
    try:
        return json.loads(_encode_strictly(value))
    except Exception:  # It holds itself, has keys that are not text, or its own code failed.
        return reprlib.repr(value)


def exception_text(record: logging.LogRecord) -> str | None:
    if record.exc_text or not record.exc_info:
        return record.exc_text
    return logging.Formatter().formatException(record.exc_info)


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        job = getattr(record, "job", None)
        label = "[{task} {id} attempt {attempt}] ".format(**job) if type(job) is JobFields else ""
        start = f"{self.formatTime(record)} {record.levelname:7} [{record.process}]"
        return f"{start} {label}{record.message}"

    def format(self, record: logging.LogRecord) -> str:
        """An error's text is a user's data: it may neither drive the terminal nor fake a record."""
        return escaped(super().format(record), but="\t\n").replace("\n", "\n    ")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if type(job := getattr(record, "job", None)) is JobFields:
            entry["job"] = job
        if exception := exception_text(record):
            entry["exception"] = exception
        for name, value in extra_fields(record).items():
            entry[f"extra_{name}" if name in entry else name] = value
        return _encode(entry)


configured: tuple[str | None, bool] | None = None  # For job processes to do the same.
_handler: logging.Handler | None = None


def configure(level: str | None, as_json: bool) -> None:
    """An app keeps its own handlers unless JSON is asked for, and its levels unless one is."""
    global configured, _handler
    configured = level, as_json
    root, ours = logging.getLogger(), logging.getLogger("echomq")
    if _handler:
        root.removeHandler(_handler)
    _handler = logging.lastResort = logging.StreamHandler()  # For when the app removes it.
    _handler.setFormatter(JsonFormatter() if as_json else TextFormatter())
    if not as_json:
        _handler.addFilter(_is_not_on_the_console)
    name = (level or "info").upper()
    root_level = name if level or root.level == logging.WARNING else None
    logging.basicConfig(level=root_level, handlers=[_handler], force=as_json)
    if level or not ours.level:
        ours.setLevel(name)


@contextlib.contextmanager
def left_to_the_app() -> Iterator[None]:
    """For start-up hooks, since `logging.basicConfig` does nothing if the root has a handler."""
    root, handler = logging.getLogger(), _handler
    if not (configured and handler and handler in root.handlers):
        yield
        return
    root.removeHandler(handler)
    try:
        yield
    finally:
        for other in root.handlers.copy():
            if configured[1] or _is_implicit(other):
                root.removeHandler(other)
        root.addHandler(handler)


def _is_implicit(handler: logging.Handler) -> bool:
    """Whether it is like the one that a call to `logging.info` makes when there is none."""
    is_basic = getattr(handler.formatter, "_fmt", None) == logging.BASIC_FORMAT
    return is_basic and getattr(handler, "stream", None) is sys.stderr


def _is_not_on_the_console(record: logging.LogRecord) -> bool:
    """False if one of the app's handlers shows it there, so that it does not appear twice."""
    console = sys.stdout, sys.stderr
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger:
        for handler in logger.handlers:
            shows = handler is not _handler and getattr(handler, "stream", None) in console
            if shows and record.levelno >= handler.level and handler.filter(record):
                return False
        logger = logger.parent if logger.propagate else None
    return True


class _Guard(logging.Logger):
    """Keeps EchoMQ's loggers on when a configuration disables all that it does not name.

    `dictConfig` and `fileConfig` do that by default, in order of name, so this one comes last.
    Nobody disables it on purpose, and it is spared if the configuration names `echomq`.
    """

    def __setattr__(self, name: str, value: object) -> None:
        if name != "disabled" or not value:
            return super().__setattr__(name, value)
        for key, logger in dict(self.manager.loggerDict).items():
            if key.partition(".")[0] == "echomq" and isinstance(logger, logging.Logger):
                logger.disabled = False


logging.getLogger("echomq.~guard").__class__ = _Guard
# `disabled` is not inherited, but an app that sets it on `echomq` means the worker too.
logger.addFilter(lambda _: not logging.getLogger("echomq").disabled)


def _use_recorded_traceback(record: logging.LogRecord) -> bool:
    """Formatters then print a failure as it is stored, also if another process raised it."""
    record.exc_text = vars(record).pop("recorded_traceback", None)
    return True


logger.addFilter(_use_recorded_traceback)


class _Descriptor(io.FileIO):
    """Output that no job can fail on, or close for the others.

    It has no buffer, and so no lock that a fork could copy while another thread holds it.
    """

    def write(self, data: Any) -> int:
        left = view = memoryview(data).cast("B")
        while left:
            try:
                left = left[os.write(self.fileno(), left) :]
            except BlockingIOError:  # Some other program has made the pipe non-blocking.
                select.select([], [self], [])
            except OSError as error:
                if error.errno is None:  # A signal's handler raised it.
                    raise
                break
        return len(view)

    def close(self) -> None:
        """It stays open."""


def unbuffer_output(*, whole_lines: bool) -> None:
    """Write each line as it ends or, in a process that may be killed, each piece at once."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None or stream is not getattr(sys, f"__{name}__") or stream.closed:
            continue
        flush_output()
        raw = _Descriptor(stream.fileno(), "w", closefd=False)
        raw.name = stream.name
        at_once = stream.write_through or not whole_lines
        text = io.TextIOWrapper(
            raw, stream.encoding, stream.errors, line_buffering=True, write_through=at_once
        )
        text.mode = "w"  # type: ignore[misc]
        setattr(sys, name, text)
        setattr(sys, f"__{name}__", text)


def flush_output() -> None:
    """Write what is pending, if the streams will take it."""
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 - it runs for each batch of outcomes.
            stream.flush()
        except Exception:
            pass
