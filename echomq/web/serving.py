"""Serving the dashboard by itself."""

from __future__ import annotations

import socket
import threading
from typing import Any, Self

import uvicorn

from echomq.backends.valkey.urls import is_loopback
from echomq.errors import EchoMQError, InvalidInput
from echomq.web import access
from echomq.web.dashboard import Dashboard
from echomq.web.target import Target


class Site:
    """A dashboard that listens at `url`. Call `run`, or use `with` to serve it from a thread.

    Only on loopback may it go without a password. The other options are `Dashboard`'s.
    """

    def __init__(
        self,
        target: Target,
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
