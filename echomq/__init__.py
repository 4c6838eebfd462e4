"""EchoMQ: a fast job queue on Valkey and Redis."""

# ruff: noqa: F403, F405
from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from echomq import ids, model
from echomq.backends.memory import Broker
from echomq.errors import *
from echomq.model import Admission, Job, Receipt, State
from echomq.queue import Bus, Counts, Group, Queue, Reason, connect
from echomq.queue.limiters import Limiter, LimiterStatus, Permit
from echomq.tasks.app import App
from echomq.tasks.call import Call
from echomq.tasks.context import Context, Stop, current
from echomq.tasks.enqueue import Outgoing
from echomq.tasks.handle import Handle, Status, aas_completed, agather, as_completed, gather
from echomq.tasks.outcomes import Outcome
from echomq.tasks.remote import Remote, RemoteTask
from echomq.tasks.retries import Backoff, Fail, Retry, Snooze
from echomq.tasks.schedules import Recurring
from echomq.tasks.search import Search
from echomq.tasks.streams import Chunk, LogEntry
from echomq.tasks.task import Task

if TYPE_CHECKING:
    from echomq.backends.valkey.connector import Connector
    from echomq.worker import Worker, WornOut

__all__ = [
    "Admission",
    "App",
    "Backoff",
    "Broker",
    "Bus",
    "Call",
    "Chunk",
    "Connector",
    "Context",
    "Counts",
    "EchoMQError",
    "Fail",
    "Gone",
    "Group",
    "Handle",
    "InvalidArguments",
    "InvalidId",
    "InvalidInput",
    "Job",
    "JobCancelled",
    "JobFailed",
    "JobTimeout",
    "LeaseLost",
    "Limiter",
    "LimiterStatus",
    "LimiterTimeout",
    "LogEntry",
    "Misconfigured",
    "NotWritten",
    "Outcome",
    "OutcomeUnknown",
    "Outgoing",
    "PartialEnqueue",
    "Permit",
    "Queue",
    "QueueFull",
    "Reason",
    "Receipt",
    "Recurring",
    "Remote",
    "RemoteTask",
    "ReplayRefused",
    "ResultExpired",
    "ResultTimeout",
    "Retry",
    "Search",
    "SignalTimeout",
    "Snooze",
    "Stale",
    "State",
    "Status",
    "Stop",
    "StoreError",
    "StoreFull",
    "Task",
    "TooLarge",
    "Unavailable",
    "Worker",
    "WornOut",
    "aas_completed",
    "agather",
    "as_completed",
    "connect",
    "current",
    "gather",
    "ids",
    "model",
]

# These are slow to import, and many programs need neither.
_LAZY = {
    "Connector": "echomq.backends.valkey.connector",
    "Worker": "echomq.worker",
    "WornOut": "echomq.worker",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'echomq' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)
