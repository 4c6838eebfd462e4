"""A throwaway Valkey in a container. testcontainers removes it even if the run is killed."""

from contextlib import closing
from typing import Self

from tools.endpoint import HOST, Endpoint

IMAGE = "valkey/valkey:8"

_PORT = 6379


def engine_answers() -> bool:
    """Tell whether testcontainers is installed and can reach a Docker engine."""
    try:
        from testcontainers.core.docker_client import DockerClient

        with closing(DockerClient(timeout=5).client) as client:
            return bool(client.ping())
    except Exception:  # Each transport to the engine fails with errors of its own.
        return False


class ContainerServer(Endpoint):
    """A context manager for a server that is published on a free loopback port."""

    def __init__(self) -> None:
        from testcontainers.community.valkey import ValkeyContainer

        self._container = ValkeyContainer(IMAGE, _PORT)
        self._container.with_command(["valkey-server", "--save", ""])
        self._container.ports = {str(_PORT): (HOST, None)}  # type: ignore[dict-item]

    def __enter__(self) -> Self:
        self._container.start()
        self.port = self._container.get_exposed_port()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._container.stop()
