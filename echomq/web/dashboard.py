"""The dashboard: as an ASGI app to mount, and as a server of its own."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import uvicorn
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route, Router
from starlette.types import Receive, Scope, Send

from echomq.backends.valkey.urls import is_loopback
from echomq.errors import EchoMQError, InvalidInput
from echomq.tasks.app import App
from echomq.web import access, pages
from echomq.web.access import SecuredApp
from echomq.web.api import AppSource, JobsAPI, app_of
from echomq.web.rendering import PageRequest, compile_templates, serve_asset

_LARGEST_FORM = 1 << 20


class Dashboard:
    """The dashboard as an ASGI app, to mount under any path of your own web app.

    Args:
        target: An `App`, a `Bus` or a server URL.
        password: The password that visitors must give. Pass either this or `authorize`.
        authorize: A function that takes each request. It returns True to admit it, False to refuse
            it, or a response to send instead.
        read_only: Hide the buttons and refuse every change.
        hosts: The only host names to answer under. By default, any.
        token: Also serve the `JobsAPI` under `/api`, with this token.

    Raises:
        InvalidInput: Neither or both of `password` and `authorize` were given.

    Example:
        >>> from starlette.applications import Starlette
        >>> from echomq.web import Dashboard
        >>> site = Starlette()
        >>> site.mount("/jobs", Dashboard(app, authorize=lambda request: request.user.is_staff))
    """

    def __init__(
        self,
        target: AppSource,
        *,
        password: str | None = None,
        authorize: access.Authorize | None = None,
        read_only: bool = False,
        hosts: Collection[str] = (),
        token: str | None = None,
    ) -> None:
        checks = [access.only_hosts(hosts)] if hosts else []
        if password is not None and authorize is None:
            checks.append(access.by_password(password))
        elif authorize is not None and password is None:
            checks.append(access.by_callback(authorize))
        else:
            raise InvalidInput(
                "the dashboard shows and changes every job, so it needs authentication: "
                "give it either password= or authorize="
            )
        checks.append(access.only_reading if read_only else access.only_own_forms)
        mounts = [Mount("", _Pages(app_of(target), read_only, checks))]
        if token is not None:
            mounts.insert(0, Mount("/api", JobsAPI(target, token=token, read_only=read_only)))
        self._router = Router(mounts)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)


class _Pages(SecuredApp):
    def __init__(self, source: App, read_only: bool, checks: Sequence[access.Check]) -> None:
        self._source, self._read_only = source, read_only
        compile_templates()
        routes = [
            *(self._route("GET", *entry) for entry in pages.PAGES.items()),
            *(self._route("POST", *entry) for entry in pages.ACTIONS.items()),
            Route("/static/{name}", serve_asset),
        ]
        super().__init__(routes, checks)

    def _page_request(self, request: Request, form: bytes = b"") -> PageRequest:
        return PageRequest(request, self._source.bus, self._read_only, form)

    def _route(self, method: str, path: str, handle: Callable[[PageRequest], Response]) -> Route:
        async def endpoint(request: Request) -> Response:
            form = await access.body_of(request, _LARGEST_FORM) if method == "POST" else b""
            # On a thread, so that the host's loop is never blocked.
            return await run_in_threadpool(lambda: handle(self._page_request(request, form)))

        return Route(path, endpoint, methods=[method])

    def problem(self, request: Request, status: int, message: str) -> Response:
        return self._page_request(request).render("problem", status, message=message)

    def refusal(self, request: Request, status: int, message: str) -> Response:
        return PlainTextResponse(message, status)  # A page would name the server.


class Site:
    """The dashboard with a web server of its own. Call `run`, or use `with` to serve on a thread.

    Args:
        target: An `App`, a `Bus` or a server URL.
        host: The address to listen on.
        port: The port to listen on. With 0, it takes a free one.
        root_path: The path that a proxy in front of it strips off.
        password: The password that visitors must give. Only on loopback may there be none.
        **options: The other arguments of `Dashboard`.

    Attributes:
        url: Where it listens.
    """

    def __init__(
        self,
        target: AppSource,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        root_path: str = "",
        password: str | None = None,
        **options: Any,
    ) -> None:
        if password is None:
            if not is_loopback(host):
                raise InvalidInput(
                    f"on {host!r} others could reach the dashboard, and read or remove any job: "
                    "set ECHOMQ_DASHBOARD_PASSWORD, or leave the host at 127.0.0.1"
                )
            options["authorize"] = access.is_local
        config = uvicorn.Config(
            Dashboard(target, password=password, **options),
            root_path=f"/{root_path.strip('/')}".rstrip("/"),
            log_config=None,
            access_log=False,
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=3,
        )
        self._server = uvicorn.Server(config)
        self._socket = _listen(host.strip("[]"), port)
        address, port, *_ = self._socket.getsockname()
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        self._thread = threading.Thread(target=self.run, name="echomq-dashboard", daemon=True)

    def run(self) -> None:
        """Serve until SIGINT or SIGTERM."""
        self._server.run([self._socket])

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = True
        self._thread.join()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise EchoMQError(f"cannot listen on {host!r}, port {port}: {error.strerror}") from None
    # asyncio sets this only on sockets of its own making. Without it, each response waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
