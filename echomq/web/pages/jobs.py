"""Lists of jobs, the search, and actions on many jobs."""

from __future__ import annotations

from starlette.responses import Response

from echomq import ids, inspection
from echomq.inspection.listing import SCAN_JOBS
from echomq.model import State
from echomq.queue import Queue, validation
from echomq.web.pages.common import ROWS, by_queue
from echomq.web.rendering import PageRequest
from echomq.wording import many


def jobs(request: PageRequest) -> Response:
    state, where = validation.state(request.query.get("state", "pending")), request.filter()

    def read(queue: Queue, cards: int) -> inspection.JobPage:
        cursor, limit, scan = request.number("cursor"), ROWS // cards, SCAN_JOBS // cards
        return inspection.jobs(queue, state, where, cursor=cursor, limit=limit, scan=scan)

    return by_queue(request, "jobs", lambda q: q.counts[state], read, state=state, where=where)


def dead(request: PageRequest) -> Response:
    def read(queue: Queue, cards: int) -> inspection.DeadJobs:
        cursor = request.number("cursor")
        return inspection.dead_by_error(queue, cursor=cursor, scan=SCAN_JOBS // cards)

    return by_queue(request, "dead", lambda queue: queue.counts[State.DEAD], read, rows=ROWS)


def search(request: PageRequest) -> Response:
    return request.redirect(f"/jobs/{ids.validate(request.query.get('id', '').strip())}")


def replay_many(request: PageRequest) -> Response:
    if count := inspection.replay(request.queue(), request.filter()):
        return request.done(f"Replayed {many(count, 'job')}.")
    return request.done(
        "Nothing was replayed. A job that died of a dependency comes back when that one is "
        "replayed, and one whose unique key is taken has to wait.",
        changed=False,
    )


PAGES = {"/jobs": jobs, "/dead": dead, "/search": search}
ACTIONS = {"/replay": replay_many}
