"""Throwaway servers on loopback."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Self

from tools import binaries, container
from tools.clock import ShiftedClock
from tools.endpoint import HOST, Endpoint, free_port
from tools.process import Child
from tools.waiting import wait_until


class StartFailed(RuntimeError):
    """A server exited before it was ready. The message holds its log."""


class ServerProcess:
    """Starting and ending a server that has a port, a folder and a log."""

    port: int
    folder: Path
    _log: Path
    _child: Child | None = None

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.alive()

    @property
    def pid(self) -> int:
        if self._child is None or not self._child.alive():
            raise RuntimeError("the server is not running")
        return self._child.pid

    def log(self) -> str:
        """Read what the server has logged, over all its runs."""
        return self._log.read_text(errors="replace")

    def start(self) -> Self:
        """Start the server unless it runs, and wait until it is ready."""
        first_run = self._child is None
        while not self.running:
            try:
                self._launch()
            except StartFailed as error:
                # Until its first run, nobody depends on the port that another process just took.
                if not (first_run and "Address already in use" in str(error)):
                    raise
                first_run = False
                self._choose_ports()
        return self

    def stop(self) -> None:
        """Shut the server down cleanly. Its folder stays, for `start`."""
        if self._child is not None:
            self._child.stop()

    def kill(self) -> None:
        """End the server with SIGKILL. Its folder stays, for `start`."""
        if self._child is not None:
            self._child.kill()

    def restart(self) -> None:
        """Stop the server if it runs, then start it on the same port and folder."""
        self.stop()
        self.start()

    def close(self) -> None:
        """End the server and delete its folder."""
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _choose_ports(self) -> None:
        self.port = free_port()

    def _launch(self) -> None:
        """Set `_child` and wait until it is ready, or raise `StartFailed`."""
        raise NotImplementedError


class Server(ServerProcess, Endpoint):
    """A context manager for a local server process, with a port and a folder of its own.

    `args` are options as on the command line, such as ``"--maxmemory", "4mb"``. `config` is the
    first text of its configuration file, which the server may rewrite. Nothing is saved to disk
    unless an option asks for it.

    With a `clock_offset`, which may be 0, its real-time clock is that many seconds ahead of the
    machine's, and `step_clock` can move it.
    """

    _READY = re.compile("ready to accept connections", re.IGNORECASE)

    def __init__(
        self,
        *args: str,
        password: str | None = None,
        config: str = "",
        clock_offset: float | None = None,
    ) -> None:
        self.binaries = binaries.find()
        self.password = password
        self.folder = Path(tempfile.mkdtemp(prefix="echomq-"))
        self._args = args
        self._config = self.folder / "server.conf"
        self._config.write_text(config)
        self._log = self.folder / "server.log"
        self._log.touch()
        self._clock = (
            None if clock_offset is None else ShiftedClock(self.folder / "clock", clock_offset)
        )
        self._choose_ports()

    @property
    def cli(self) -> Path:
        """The command-line client that matches this server."""
        return self.binaries.cli

    @property
    def clock_offset(self) -> float:
        """How many seconds its real-time clock is ahead of the machine's."""
        return self._clock.offset if self._clock else 0

    def step_clock(self, seconds: float) -> None:
        """Move its real-time clock forward, or back if negative. The step outlasts a restart."""
        if self._clock is None:
            raise RuntimeError("only a server that was given a clock_offset can step its clock")
        self._clock.step(seconds)

    def _listen_args(self) -> list[str]:
        return ["--port", str(self.port)]

    def _launch(self) -> None:
        command = [str(self.binaries.server), str(self._config), "--dir", str(self.folder)]
        command += ["--bind", HOST, "--save", "", *self._listen_args()]
        if self.password:
            command += ["--requirepass", self.password]
        if self._clock:
            command = self._clock.wrap(command)
        seen = len(self.log())
        child = self._child = Child([*command, *self._args], self._log)

        # Its log, and not a PING: whatever answers on the port might be someone else's server.
        def ready() -> bool:
            if not child.alive():
                raise StartFailed(f"{self.binaries.server} exited:\n{self.log()[seen:]}")
            return bool(self._READY.search(self.log(), seen))

        wait_until(ready, f"the server in {self.folder} to start")


def any_server() -> Server | container.ContainerServer:
    """Choose a server for a caller that needs no control of its process. Enter the result.

    An installed program comes first, then a container, then the distribution's package.
    """
    choice = binaries.choice()
    wants_container = choice == "container" or (
        choice == "valkey" and not binaries.installed("valkey")
    )
    if wants_container and container.engine_answers():
        return container.ContainerServer()
    if choice == "container":
        raise binaries.NoServer(
            "ECHOMQ_TEST_SERVER=container needs testcontainers and a running Docker engine, "
            "and none answered. Start Docker, or unset the variable to use a local server."
        )
    return Server()
