"""One Sentry event for each job that dies.

An outcome handler sends it, so it also covers deaths that no process lived to report. The exception
and its frames are read back from the traceback that the job stored.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import re
import threading
import weakref
from typing import TYPE_CHECKING, Any, Unpack

import sentry_sdk

from echomq.forks import ProcessLocal
from echomq.tasks.app import App
from echomq.tasks.context import current
from echomq.tasks.options import TaskOptions
from echomq.tasks.outcomes import Outcome
from echomq.worker.logs import logger

if TYPE_CHECKING:
    from sentry_sdk.types import Event, Hint

_LINK = re.compile(
    r"\n\n(?:The above exception was the direct cause of the following exception"
    r"|During handling of the above exception, another exception occurred):\n\n"
)
_MEMBER = re.compile(r"(?m)^ *(?:\+-)?\+-+(?: \S+ -+)?\n?")  # The rules around a group's members.
_MARGIN = re.compile(r"(?m)^ +[|+](?: |$)")
_FRAME = re.compile(r'(?m)^  File "(.*)", line (\d+), in (.*)\n(?:    (.*)\n)?(?:    .*\n)*')
_EXCEPTION = re.compile(r"(?ms)^(?:([\w.<>]+)\.)?(\w+)(?:: (.*)|$)")
_JOB_ID = re.compile(r"\bJOB\w{11}\b")
_first_event = ProcessLocal(lambda: threading.Lock())
_used_clients: weakref.WeakSet[object] = weakref.WeakSet()


def instrument(app: App, **options: Unpack[TaskOptions]) -> None:
    """Report the app's dead jobs to Sentry. A second call changes nothing.

    It uses the client that `sentry_sdk.init` set up.

    Args:
        app: The app.
        **options: `TaskOptions` for the outcome handler that sends the reports, such as its
            `queue`.
    """
    # Apps that share a queue may report to different projects.
    defaults: TaskOptions = {"name": f"echomq.sentry.{app.name or app.module}", "keep": 0}
    if not any(handler.function is _report for handler in app.outcome_handlers):
        app.on_outcome("dead", **(defaults | options))(_report)
    _filter_logs()


@functools.cache
def _filter_logs() -> None:
    sentry_sdk.get_global_scope().add_event_processor(_unless_a_failed_attempt)


def _unless_a_failed_attempt(event: Event, hint: Hint) -> Event | None:
    """The logging integration would make a second event of the worker's line about the death."""
    record = hint.get("log_record")
    is_ours = record and record.name == logger.name and " failed on attempt " in str(record.msg)
    return None if is_ours else event


def _report(outcome: Outcome) -> None:
    job, error = current(), outcome.error or ""
    tags = {"job": outcome.id, "task": outcome.task, "queue": outcome.queue, "group": outcome.group}
    exceptions = _exceptions(outcome.traceback) or [{"type": "JobFailed", "value": error}]
    exceptions[-1]["mechanism"] = {"type": "echomq", "handled": False}
    event: Event = {
        # Sentry drops a repeat, should this job run twice.
        "event_id": hashlib.blake2b(f"{job.id} {outcome.id}".encode(), digest_size=16).hexdigest(),
        "level": "error",
        "transaction": outcome.task,
        "exception": {"values": exceptions},
        "tags": {**outcome.tags, **{f"echomq.{k}": v for k, v in tags.items() if v}},
    }
    if not any("stacktrace" in each for each in exceptions):  # With no frames, group by task.
        event["fingerprint"] = [outcome.task, re.sub(r"\d+", "", _JOB_ID.sub("", error))]
    if sentry_sdk.get_client().options.get("send_default_pii"):
        event["extra"] = {"args": outcome.args, "kwargs": outcome.kwargs}
    _capture(event)
    sentry_sdk.flush()  # The job must not complete while its event is only in memory.


def _capture(event: Event) -> None:
    """For its first event the SDK lists every installed package, and so would each thread."""
    client = sentry_sdk.get_client()
    with contextlib.nullcontext() if client in _used_clients else _first_event.get():
        sentry_sdk.capture_event(event)
        _used_clients.add(client)


def _exceptions(traceback: str) -> list[dict[str, Any]]:
    """In Sentry's order: causes and a group's members first, and last the one that was raised."""
    found: list[dict[str, Any]] = []
    group, *members = _MEMBER.split(traceback)
    for text in (*members, group):
        plain = _MARGIN.sub("", text) if members else text
        found += filter(None, map(_exception, _LINK.split(plain)))
    return found


def _exception(text: str) -> dict[str, Any] | None:
    if not (match := _EXCEPTION.search(text)):
        return None
    exception = {"module": match[1], "type": match[2], "value": (match[3] or "").rstrip("\n")}
    frames = [
        {
            "abs_path": path,
            "filename": path,
            "lineno": int(line),
            "function": function,
            "context_line": code,
            "in_app": not re.search(r"[/\\](site|dist)-packages[/\\]|[/\\]lib[/\\]python", path),
        }
        for path, line, function, code in _FRAME.findall(text[: match.start()])
    ]
    return {**exception, "stacktrace": {"frames": frames}} if frames else exception
