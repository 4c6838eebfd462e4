"""Queues of bytes, over either backend."""

from echomq.queue.bus import Bus, connect
from echomq.queue.groups import Group
from echomq.queue.queue import Counts, Queue
from echomq.queue.reasons import Reason

__all__ = ["Bus", "Counts", "Group", "Queue", "Reason", "connect"]
