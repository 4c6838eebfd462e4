"""The dashboard's pages, and the actions that their forms post to.

A page reads a bounded amount, however many jobs there are. An action ends with `request.done`.
"""

from echomq.web.pages import job, jobs, limiters, overview, queues, schedules, tasks, workers

PAGES = {
    **overview.PAGES,
    **jobs.PAGES,
    **job.PAGES,
    **queues.PAGES,
    **limiters.PAGES,
    **schedules.PAGES,
    **tasks.PAGES,
    **workers.PAGES,
}
ACTIONS = {
    **jobs.ACTIONS,
    **job.ACTIONS,
    **queues.ACTIONS,
    **limiters.ACTIONS,
    **schedules.ACTIONS,
}
