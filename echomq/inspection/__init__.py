"""What the CLI, the dashboard and the metrics read, given only a bus.

Every call blocks, reads in bounded pages, and gives frozen values that `to_json` converts. Times
are zoned datetimes by the store's clock, and durations are seconds. Text is as users wrote it:
escaping it is the job of whatever shows it.
"""

# Each module's `__all__` says what it adds.
# ruff: noqa: F403
from echomq.inspection.actions import *
from echomq.inspection.dead import *
from echomq.inspection.demand import *
from echomq.inspection.detail import *
from echomq.inspection.enqueue import *
from echomq.inspection.flows import *
from echomq.inspection.groups import *
from echomq.inspection.json_input import *
from echomq.inspection.limited_jobs import *
from echomq.inspection.limiters import *
from echomq.inspection.limits import *
from echomq.inspection.listing import *
from echomq.inspection.memory import *
from echomq.inspection.names import *
from echomq.inspection.outboxes import *
from echomq.inspection.previews import *
from echomq.inspection.queues import *
from echomq.inspection.rates import *
from echomq.inspection.schedules import *
from echomq.inspection.settings import *
from echomq.inspection.tasks import *
from echomq.inspection.timeline import *
from echomq.inspection.typed import *
from echomq.inspection.workers import *
