"""A loopback address that speaks the server's protocol."""

import errno
import random
import socket
from typing import Any
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

HOST = "127.0.0.1"

# Below the ports that the kernel gives to outgoing connections. Otherwise a client could take a
# killed server's port before it restarts.
_PORTS = range(10_000, 32_768)


def free_port() -> int:
    """Choose a port that nothing holds at this moment."""
    while True:
        port = random.SystemRandom().choice(_PORTS)  # Tests seed the shared generator alike.
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    continue
                raise
        return port


def credentials(password: str | None) -> str:
    """Write the part of a URL that comes before the host."""
    return f":{quote(password, safe='')}@" if password else ""


class Endpoint:
    """What a local server, a container and a proxy have in common."""

    port: int
    password: str | None = None

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    @property
    def url(self) -> str:
        return f"valkey://{credentials(self.password)}{self.address}"

    def client(self, **options: Any) -> redis.Redis:
        """Make a plain redis-py client. It never resends, so a test sees each fault."""
        defaults: dict[str, Any] = {"password": self.password, "retry": Retry(NoBackoff(), 0)}
        return redis.Redis(**defaults | self._client_options() | options)

    def call(self, *command: str | bytes | int) -> Any:
        """Run one command on a new connection, and return its RESP2 reply as it came."""
        with self.client(protocol=2) as client:
            client.response_callbacks.clear()
            return client.execute_command(*command)

    def info(self, section: str) -> dict[str, Any]:
        with self.client() as client:
            return dict(client.info(section))

    def _client_options(self) -> dict[str, Any]:
        return {"host": HOST, "port": self.port}
