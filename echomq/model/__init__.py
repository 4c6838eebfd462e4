"""The reference queue: immutable states and pure transitions, with no I/O and no clock."""

# Each module's `__all__` says what it adds.
# ruff: noqa: F403
from echomq.model.admission import *
from echomq.model.exchange import *
from echomq.model.flows import *
from echomq.model.job import *
from echomq.model.job_commands import *
from echomq.model.leases import *
from echomq.model.limits import *
from echomq.model.queries import *
from echomq.model.schedules import *
from echomq.model.state import *
from echomq.model.verbs import *
from echomq.model.workers import *
