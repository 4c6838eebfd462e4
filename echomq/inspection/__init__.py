"""What the CLI, the dashboard and the metrics read, given only a bus.

Every call blocks, reads in bounded pages, and gives frozen values that `to_json` converts. Times
are zoned datetimes by the store's clock, and durations are seconds. Text is as users wrote it:
escaping it is the job of whatever shows it.
"""

from echomq.inspection.detail import (
    Attempt,
    FlowGraph,
    FlowNode,
    JobDetail,
    Step,
    find_job,
    flow_graph,
    job_detail,
    result_of,
)
from echomq.inspection.enqueue import JobBuilder, NewJob, submit
from echomq.inspection.listing import (
    DeadJobs,
    ErrorGroup,
    Filter,
    JobPage,
    JobRow,
    dead_by_error,
    error_kind,
    jobs,
    replay,
)
from echomq.inspection.previews import Preview, to_json
from echomq.inspection.queues import (
    GroupSummary,
    Limits,
    QueueSummary,
    Rates,
    groups,
    history,
    schedules,
    summaries,
    summary,
)
from echomq.inspection.workers import WorkerInfo, workers
from echomq.tasks.schedules import ScheduleInfo

__all__ = [
    "Attempt",
    "DeadJobs",
    "ErrorGroup",
    "Filter",
    "FlowGraph",
    "FlowNode",
    "GroupSummary",
    "JobBuilder",
    "JobDetail",
    "JobPage",
    "JobRow",
    "Limits",
    "NewJob",
    "Preview",
    "QueueSummary",
    "Rates",
    "ScheduleInfo",
    "Step",
    "WorkerInfo",
    "dead_by_error",
    "error_kind",
    "find_job",
    "flow_graph",
    "groups",
    "history",
    "job_detail",
    "jobs",
    "replay",
    "result_of",
    "schedules",
    "submit",
    "summaries",
    "summary",
    "to_json",
    "workers",
]
