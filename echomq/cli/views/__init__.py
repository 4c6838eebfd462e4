"""How each command's answer looks. Only these modules import Rich."""

from echomq.cli.views.formats import show
from echomq.cli.views.jobs import dead_jobs, job, jobs
from echomq.cli.views.queues import findings, groups, schedules, stats, workers
from echomq.cli.views.screens import live, progress, top

__all__ = [
    "dead_jobs",
    "findings",
    "groups",
    "job",
    "jobs",
    "live",
    "progress",
    "schedules",
    "show",
    "stats",
    "top",
    "workers",
]
