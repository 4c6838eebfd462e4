"""Named limiters: the list, one limiter or key, and changing, pausing and holding one."""

from __future__ import annotations

from starlette.exceptions import HTTPException
from starlette.responses import Response

from echomq import inspection
from echomq.errors import InvalidInput
from echomq.inspection import LimiterSummary
from echomq.inspection.typed import parse_age
from echomq.queue import validation
from echomq.queue.limiters import Limiter
from echomq.web.pages.common import ROWS, edited
from echomq.web.rendering import PageRequest
from echomq.wording import stamp


def limiters(request: PageRequest) -> Response:
    part, offset = request.query.get("name", "").lower(), request.number("cursor") or 0
    found = [each for each in inspection.limiters(request.bus) if part in each.name.lower()]
    shown = found[offset : offset + ROWS]
    return request.render("limiters", limiters=shown, total=len(found), offset=offset, rows=ROWS)


def _whole(request: PageRequest) -> LimiterSummary:
    """The limiter that the address names. It must exist, or a change would create it."""
    found = inspection.limiter(request.bus, request.query.get("name", ""))
    if not found.exists:
        raise HTTPException(404, f"There is no limiter named {found.name}.")
    return found


def limiter(request: PageRequest) -> Response:
    bus, whole, key = request.bus, _whole(request), request.query.get("key")
    after = request.query.get("cursor")
    return request.render(
        "limiter",
        whole=whole,
        limiter=inspection.limiter(bus, whole.name, key) if key else whole,
        page=None if key else inspection.limiter_keys(bus, whole.name, after=after, limit=ROWS),
        settings=inspection.limiter_settings(bus, whole.name, key),
    )


def _target(request: PageRequest) -> tuple[Limiter, str]:
    """The limiter or key to change, and the words for it."""
    name, key = _whole(request).name, request.query.get("key")
    words = f"the key {key} of " * bool(key) + f"the limiter {name}"
    return request.bus.limiter(name).using(key=key), words


def pause(request: PageRequest) -> Response:
    target, words = _target(request)
    target.pause()
    return request.done(f"Paused {words}. Running jobs go on, and no more start.")


def resume(request: PageRequest) -> Response:
    target, words = _target(request)
    target.resume()
    return request.done(f"Resumed {words}.")


def hold(request: PageRequest) -> Response:
    (target, words), text = _target(request), request.query.get("for", "").strip()
    if not (seconds := parse_age(text)):
        raise InvalidInput(f"a hold takes a time such as 30s or 5min, not {validation.shown(text)}")
    target.hold(seconds)
    until = target.status().held_until
    return request.done(f"Held {words}" + (f" until {stamp(until)}." if until else "."))


def change(request: PageRequest) -> Response:
    (target, words), key = _target(request), request.query.get("key")
    if not (texts := edited(request, inspection.LIMITER_SETTINGS)):
        return request.done("No limit was changed.", changed=False)
    inspection.change_limiter(request.bus, target.name, texts, key)
    changes = ", ".join(
        f"{value.setting.name} is {value.text or value.default or 'lifted'}"
        for value in inspection.limiter_settings(request.bus, target.name, key)
        if value.setting.name in texts
    )
    return request.done(f"For {words}, {changes}.")


PAGES = {"/limiters": limiters, "/limiter": limiter}
ACTIONS = {
    "/limiter/pause": pause,
    "/limiter/resume": resume,
    "/limiter/hold": hold,
    "/limiter/change": change,
}
