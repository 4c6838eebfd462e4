"""Who may use the dashboard and the HTTP API. A check raises, or gives a response, to refuse."""

from __future__ import annotations

import base64
import hashlib
import hmac
import inspect
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from echomq import errors
from echomq.backends.valkey.urls import is_loopback
from echomq.errors import InvalidInput
from echomq.web.guesses import Guesses

Check = Callable[[Request], Awaitable[Response | None]]
Authorize = Callable[[Request], bool | Response | Awaitable[bool | Response]]

MIN_SECRET = 8
LONG_TOKEN = 20
_KNOWN = "echomq_known"
READING = ("GET", "HEAD")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

# The first that fits.
_STATUSES = (
    (errors.TooLarge, 413),
    (errors.InvalidInput, 400),
    (errors.ReplayRefused, 409),
    (errors.OutcomeUnknown, 504),
    (errors.StoreError, 503),
    (errors.EchoMQError, 500),
)


def _secret(name: str, value: object) -> bytes:
    if not isinstance(value, str) or len(value) < MIN_SECRET:
        raise InvalidInput(f"the {name} must be text of at least {MIN_SECRET} characters")
    return value.encode(errors="surrogateescape")


def _credentials(request: Request, scheme: str) -> bytes:
    given, _, value = request.headers.get("authorization", "").partition(" ")
    return value.strip().encode("latin-1") if given.lower() == scheme else b""


def _host_name(request: Request) -> str:
    host = request.headers.get("host", "").lower()
    name, colon, port = host.rpartition(":")
    return name if colon and port.isdigit() else host


def by_password(password: str, clock: Callable[[], float] = time.monotonic) -> Check:
    """HTTP Basic, with any user name.

    A browser that has signed in gets a cookie, so that others' guesses do not lock it out.
    """
    wanted = _secret("password", password)
    guesses = Guesses(wanted, clock)
    challenge = {"WWW-Authenticate": 'Basic realm="EchoMQ", charset="UTF-8"'}
    # The same in every process, and slow to work back from.
    known = hashlib.pbkdf2_hmac("sha256", wanted, _KNOWN.encode(), 100_000).hex()

    async def check(request: Request) -> None:
        try:
            given = base64.b64decode(_credentials(request, "basic")).partition(b":")[2]
        except ValueError:
            given = b""
        is_known = hmac.compare_digest(request.cookies.get(_KNOWN, "").encode(), known.encode())
        if not (
            hmac.compare_digest(given, wanted) if is_known else guesses.is_right(request, given)
        ):
            raise HTTPException(401, "Sign in with the password and any user name.", challenge)
        if not is_known:
            path = quote(request.scope.get("root_path", ""))
            cookie = f"{_KNOWN}={known}; Max-Age=31536000; Path={path}/; HttpOnly; SameSite=Lax"
            request.state.echomq_cookie = cookie + "; Secure" * (request.scope["scheme"] == "https")

    return check


def by_token(token: str) -> Check:
    """Guesses at a long token are not limited, or a guesser could stop producers at its address."""
    wanted = _secret("token", token)
    if not (token.isascii() and token.isprintable()) or " " in token:
        raise InvalidInput("the token goes in a header, so it must be ASCII with no spaces")
    guesses, is_long = Guesses(wanted), len(token) >= LONG_TOKEN
    challenge = {"WWW-Authenticate": 'Bearer realm="EchoMQ"'}

    async def check(request: Request) -> None:
        given = _credentials(request, "bearer")
        if not (
            hmac.compare_digest(given, wanted) if is_long else guesses.is_right(request, given)
        ):
            raise HTTPException(401, "send the token as `Authorization: Bearer TOKEN`", challenge)

    return check


def by_callback(authorize: Authorize) -> Check:
    if not callable(authorize):
        raise InvalidInput("authorize must be a function that takes the request")

    async def check(request: Request) -> Response | None:
        verdict: object = await run_in_threadpool(authorize, request)
        if inspect.isawaitable(verdict):
            verdict = await verdict
        if isinstance(verdict, Response):
            return verdict
        # Not merely truthy: a method that was never called is, and so is an anonymous user.
        if verdict is not True:
            raise HTTPException(403, "You may not use this dashboard.")
        return None

    return check


def is_local(request: Request) -> bool:
    """An `Authorize`: a client on this machine, under a name that no DNS record can claim."""
    proxied = any(header in request.headers for header in _PROXY_HEADERS)
    is_near = request.client and is_loopback(request.client.host)
    if proxied or not is_near or not is_loopback(_host_name(request)):
        raise HTTPException(
            403,
            "With no password, this dashboard answers only as localhost, and not through a proxy. "
            "Set ECHOMQ_DASHBOARD_PASSWORD to reach it from elsewhere.",
        )
    return True


def only_hosts(hosts: Collection[str]) -> Check:
    if isinstance(hosts, str):
        raise InvalidInput(f"hosts is a list of names, as in [{hosts!r}]")
    names = {host.lower() for host in hosts}

    async def check(request: Request) -> None:
        if _host_name(request) not in names:
            raise HTTPException(403, "This dashboard does not answer under that host name.")

    return check


async def only_own_forms(request: Request) -> None:
    """A browser adds credentials to any site's requests, but no page can forge these headers."""
    if request.method in READING:
        return
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin", "")
    # Browsers leave out the first over plain HTTP. Only the second needs a proxy to pass on Host.
    host = request.headers.get("host")
    is_own = site == "same-origin" if site else origin in (f"http://{host}", f"https://{host}")
    if not is_own:
        raise HTTPException(403, "Changes are taken only from the dashboard's own pages.")


async def only_reading(request: Request) -> None:
    if request.method not in READING:
        raise HTTPException(403, "This is read-only: nothing can be changed here.")


async def body_of(request: Request, most: int) -> bytes:
    """Refused as soon as it passes `most` bytes."""
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > most:
                raise errors.TooLarge(f"the body is over the limit of {most:,} bytes")
    except ClientDisconnect:
        raise InvalidInput("the body was cut short") from None
    return bytes(body)


class SecuredApp:
    """An ASGI app in which each request passes the checks, and each response has `HEADERS`."""

    def __init__(self, routes: Sequence[BaseRoute], checks: Sequence[Check]) -> None:
        self._checks = checks
        self._app = Starlette(
            routes=routes,
            exception_handlers=dict.fromkeys((HTTPException, errors.EchoMQError), self.failed),
        )

    def problem(self, request: Request, status: int, message: str) -> Response:
        """How an error is shown."""
        raise NotImplementedError

    def refusal(self, request: Request, status: int, message: str) -> Response:
        """The same, for someone who did not pass the checks."""
        return self.problem(request, status, message)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in HEADERS.items():
                    headers.setdefault(name, value)
                if cookie := scope.get("state", {}).get("echomq_cookie"):
                    headers.append("Set-Cookie", cookie)
            await send(message)

        if scope["type"] == "websocket":
            return await WebSocketClose()(scope, receive, send)
        refusal = await self._refuse(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send_with_headers)

    async def _refuse(self, request: Request) -> Response | None:
        try:
            for check in self._checks:
                if response := await check(request):
                    return response
        except HTTPException as error:
            response = self.refusal(request, error.status_code, str(error.detail))
            response.headers.update(error.headers or {})
            return response
        return None

    async def failed(self, request: Request, error: Exception) -> Response:
        """The answer to a request that raised."""
        if not isinstance(error, HTTPException):
            status = next(status for kind, status in _STATUSES if isinstance(error, kind))
            return self.problem(request, status, str(error))
        response = self.problem(request, error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
