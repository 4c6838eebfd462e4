"""Lists of jobs, the search, dead jobs by error, and actions on many jobs."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from echomq import ids, inspection, model
from echomq.errors import InvalidInput
from echomq.inspection import Action, DeadCounter, Filter, Match, Report, Selection
from echomq.inspection.listing import SCAN_JOBS
from echomq.model import State
from echomq.model.job import moment
from echomq.queue import Bus, Queue, validation
from echomq.styles import BLOCKING, block
from echomq.tasks.bulk import REASONS
from echomq.tasks.flow_graph import parents_of
from echomq.web.pages.common import ROWS
from echomq.web.rendering import PageRequest
from echomq.wording import many

_FILTERS = ("queue", "q", "task", "group", "error", "kind", "since", "until")
_SCAN_MORE = 4 * SCAN_JOBS  # For each step that a page's script asks for.
_COUNTING = 0.03  # Seconds that one load of the Dead page spends on counting.
_counters: weakref.WeakKeyDictionary[Bus, DeadCounter] = weakref.WeakKeyDictionary()


def _queues(request: PageRequest) -> list[Queue]:
    if "queue" in request.query:
        return [request.queue()]
    return [*map(request.bus.queue, request.bus.queue_names())]


def _state(request: PageRequest) -> State | None:
    """None for all, which is where a search starts."""
    is_search = request.query.keys() & {"q", "task", "error", "kind"}
    state = request.query.get("state", "all" if is_search else "pending")
    return None if state == "all" else validation.state(state)


def _filter(request: PageRequest, queues: list[Queue]) -> Filter:
    get = request.query.get
    group, error = get("group"), get("error", "").strip() or None
    where = Filter(group=group, error=error, kind=get("kind"))
    if get("since") or get("until"):
        now = datetime.now(UTC)
        if queues:
            now = moment(request.bus.backend.run(queues[0].name, model.Stats()).now)
        since, until = (
            inspection.parse_bound(label, text, now, in_utc=True) if text.strip() else None
            for label, text in (("From", get("since", "")), ("To", get("until", "")))
        )
        where = replace(where, since=since, until=until)
    where = inspection.with_task(where, get("task"), queues)
    return inspection.with_search(where, get("q"), queues)


def _filters(request: PageRequest) -> dict[str, str]:
    return {name: request.query[name] for name in _FILTERS if name in request.query}


def jobs(request: PageRequest) -> Response:
    """A cursor ends with how many jobs came before it. `more` is one that a script goes on with."""
    more, queues, state = request.query.pop("more", None), _queues(request), _state(request)
    cursor, _, seen = (more or request.query.get("cursor", "")).partition(".")
    scan, problem = _SCAN_MORE if more else SCAN_JOBS, None
    try:
        where = _filter(request, queues)
    except InvalidInput as error:  # The form stays as it was typed, with no list under it.
        where, scan, problem = Filter(kind=request.query.get("kind")), 1, str(error)
    page = inspection.jobs(queues, state, where, cursor=cursor or None, limit=ROWS, scan=scan)
    if page.backwards and not (page.jobs or page.previous or more):  # All before it have gone.
        page = inspection.jobs(queues, state, where, limit=ROWS)
    seen_before = int(seen) if seen.isdecimal() and len(seen) < 13 else 0
    return request.render(
        "jobs",
        400 if problem else 200,
        problem=problem,
        page=page,
        state=state,
        where=where,
        filters=_filters(request),
        names=request.bus.queue_names(),
        seen=min(seen_before + page.scanned, page.total),
        rows=ROWS,
        actions=[action for action in Action if state is None or state in action.states],
    )


def dead(request: PageRequest) -> Response:
    counter = _counters.setdefault(request.bus, DeadCounter())
    seconds = _COUNTING * (2 if request.query.pop("more", None) else 1)
    found = counter.count(_queues(request), limit=ROWS, seconds=seconds)
    return request.render("dead", dead=found, names=request.bus.queue_names())


def search(request: PageRequest) -> Response:
    text = (request.query.get("q") or request.query.get("id", "")).strip()
    if ids.is_valid(id := text.strip("'\"`.,:;()[]<>")):
        holders = [name for name in request.bus.queue_names() if request.bus.queue(name).get(id)]
        if len(holders) == 1:
            return request.redirect(f"/jobs/{id}")
        text = id
    return request.redirect("/jobs", q=text or None, state="all")


def _action(request: PageRequest) -> Action:
    if (name := request.query.get("do")) not in [*Action]:
        raise InvalidInput(f"do must be one of {', '.join(Action)}, not {validation.shown(name)}")
    return Action(str(name))


def _read_matches(words: list[str]) -> list[Match]:
    """Each is ID:STATE:QUEUE."""
    matches = {}
    for word in words:
        id, _, rest = word.partition(":")
        state, _, queue = rest.partition(":")
        matches[id, queue] = Match(ids.validate(id), queue, validation.state(state))
    return [*matches.values()]


def plan(request: PageRequest) -> Response:
    """Finds the jobs that an action is about. The page holds their ids, and posts only those."""
    if request.read_only:
        raise HTTPException(403, "This dashboard is read-only.")
    action, queues, state = _action(request), _queues(request), _state(request)
    more, where = request.query.pop("more", None), _filter(request, queues)
    if is_ticked := "ticked" in request.query:
        ticked = _read_matches([name for name in request.query if name.count(":") >= 2])
        part = Selection([m for m in ticked if m.state in action.states], {}, 0, 0, None)
    else:
        states = [each for each in action.states if state in (None, each)]
        if not states:
            raise InvalidInput(f"{state} jobs cannot be {action.done}")
        cursor, scan = more or request.query.get("cursor"), _SCAN_MORE if more else SCAN_JOBS
        part = next(inspection.select(queues, states, where, cursor=cursor, scan=scan))
    words = " ".join(f"{id}:{state}:{queue}" for id, queue, state in part.matches)
    step = {"jobs": words, "tasks": part.tasks, "scanned": part.scanned, "cursor": part.cursor}
    if more:
        return JSONResponse(step)
    return request.render(
        "bulk",
        do=action,
        part=part,
        step=step,
        states=Counter(match.state for match in part.matches),
        state=state,
        where=where,
        is_ticked=is_ticked,
        filters=_filters(request),
    )


def change(request: PageRequest) -> Response:
    action, matches = _action(request), _read_matches(request.query.get("jobs", "").split())
    if unknown := {match.queue for match in matches} - {*request.bus.queue_names()}:
        raise HTTPException(404, f"There is no queue named {min(unknown)}.")
    if "parents" in request.query:  # So that a script can put its batches in order.
        found = block(parents_of(BLOCKING, request.bus, [(m.queue, m.id) for m in matches]))
        return JSONResponse(
            {f"{id}:{name}": [f"{i}:{q}" for q, i in keys] for (name, id), keys in found.items()}
        )
    report = Report()
    for step in inspection.change(request.bus, action, matches):
        report.add(step)
    if "step" in request.query:
        notes = {text: report.verdicts[verdict] for verdict, text in REASONS.items()}
        return JSONResponse({"changed": report.changed, "notes": notes})
    done = f"{action.done.capitalize()} {report.changed:,} of {many(len(matches), 'job')}."
    return request.done(" ".join([done, *report.notes()]), changed=report.changed > 0)


PAGES = {"/jobs": jobs, "/dead": dead, "/search": search, "/bulk": plan}
ACTIONS = {"/change": change}
