"""A request to the dashboard, the templates that answer it, and their static files."""

from __future__ import annotations

import re
import zlib
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

import jinja2
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from echomq.errors import InvalidInput
from echomq.model import State
from echomq.queue import Bus, Queue, validation
from echomq.web import formats

# A notice travels in a cookie and not in the address, so a link cannot put its own words on a page.
_NOTICE = "echomq_notice"
_LONGEST_NOTICE = 300
_OWN_PAGE = re.compile(r"/[a-z]+(/\w+)?", re.ASCII)

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("echomq.web"),
    autoescape=True,
    finalize=formats.visible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters.update({function.__name__: function for function in formats.FILTERS})
_templates.globals.update(State=State, HTTPStatus=HTTPStatus)
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {
    path.name: (path.read_bytes(), _TYPES[path.suffix])
    for path in Path(__file__).with_name("static").iterdir()
    if path.suffix in _TYPES
}


def compile_templates() -> None:
    """Ahead of the first request for each page, which would take 100 ms longer."""
    for name in _templates.list_templates():
        _templates.get_template(name)


class PageRequest:
    """`query` has the fields of the address and of a posted `form`, unless they are empty."""

    def __init__(self, request: Request, bus: Bus, read_only: bool, form: bytes = b"") -> None:
        self.bus, self.read_only = bus, read_only
        self.method, self.path_params = request.method, request.path_params
        fields = [*request.query_params.items(), *parse_qsl(form.decode(errors="replace"))]
        self.query = {name: value for name, value in fields if value}
        self._notice = unquote(request.cookies.get(_NOTICE, ""))
        root = request.scope.get("root_path", "")
        self.path = request.scope["path"].removeprefix(root)
        self._root = quote(root)

    def number(self, name: str) -> int | None:
        text = self.query.get(name)
        if text is not None and not (text.isdecimal() and len(text) <= 12):
            raise InvalidInput(f"{name} must be a whole number, not {validation.shown(text)}")
        return None if text is None else int(text)

    def queue(self) -> Queue:
        """The one that the address names. It must exist, or a change would create it."""
        queue = self.bus.queue(self.query.get("queue", ""))
        if queue.name not in self.bus.queue_names():
            raise HTTPException(404, f"There is no queue named {queue.name}.")
        return queue

    def url(self, path: str, /, **query: object) -> str:
        return self._root + _address(path, query)

    def again(self, /, **changes: object) -> str:
        """This page, from its start, with some of its query changed."""
        return self._root + self._here(**{"cursor": None, **changes})

    def action(self, path: str, /, **query: object) -> str:
        """Where a form posts to, so as to come back here."""
        return self.url(path, **{"back": self._here(), **query})

    def _here(self, /, **changes: object) -> str:
        return _address(self.path, {**self.query, **changes})

    def redirect(self, path: str, /, **query: object) -> Response:
        return RedirectResponse(self.url(path, **query), 303)

    def done(self, notice: str, *, changed: bool = True, to: str | None = None) -> Response:
        """End an action: go back to its page, or `to` another, and say there what happened."""
        path, _, query = (to or self.query.get("back", "")).partition("?")
        response = self.redirect(
            path if _OWN_PAGE.fullmatch(path) else "/", **dict(parse_qsl(query))
        )
        short = notice if len(notice) <= _LONGEST_NOTICE else notice[: _LONGEST_NOTICE - 1] + "…"
        text = quote(("+" if changed else "-") + short, safe="", errors="replace")
        response.set_cookie(
            _NOTICE, text, 30, path=f"{self._root}/", httponly=True, samesite="strict"
        )
        return response

    def render(self, template: str, status: int = 200, **values: Any) -> Response:
        page = _templates.get_template(f"{template}.html").render(
            values,
            status=status,
            query=self.query,
            url=self.url,
            again=self.again,
            action=self.action,
            asset=lambda name: self._root + _asset_path(name),
            read_only=self.read_only,
            live=self.method == "GET" and (status == 200 or status >= 500),
            notice=self._notice[1:],
            notice_tone="accent" if self._notice.startswith("+") else "warn",
            files=sorted(_FILES),
            store=str(getattr(self.bus.backend, "target", "In memory")),
        )
        response = HTMLResponse(page, status)
        if self._notice:
            response.delete_cookie(_NOTICE, f"{self._root}/")
        return response


def _address(path: str, query: dict[str, object]) -> str:
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path


def _asset_path(name: str) -> str:
    """It changes when the file does, so browsers may cache the file."""
    return f"/static/{name}?v={zlib.crc32(_FILES[name][0]):x}"


async def serve_asset(request: Request) -> Response:
    if request.path_params["name"] not in _FILES:
        raise HTTPException(404)
    content, kind = _FILES[request.path_params["name"]]
    return Response(content, 200, {"Cache-Control": "private, max-age=31536000, immutable"}, kind)
