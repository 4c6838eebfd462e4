"""A throwaway Restate server, in a network namespace that has only loopback.

Restate asks GitHub for its latest release as it starts, and no setting turns that off.
"""

import os
import sys
import tempfile
from pathlib import Path

from tools.endpoint import HOST, free_port
from tools.process import Child
from tools.servers import ServerProcess, StartFailed
from tools.waiting import wait_until

PACKAGE = "@restatedev/restate-server@1.8.1"

_ISOLATED = ["unshare", "--user", "--map-root-user", "--net"]
_RAISE_LOOPBACK_AND_RUN = """
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execv(sys.argv[1], sys.argv[1:])
"""

# It does not wait for the disk, as the Valkey beside it does not.
_CONFIG = """
disable-telemetry = true
disable-prometheus = true
listen-mode = "tcp"
bind-ip = "{host}"
advertised-host = "{host}"
bind-address = "{host}:{node}"
default-num-partitions = 1
default-journal-retention = "0s"
rocksdb-perf-level = "disable"
log-disable-ansi-codes = true

[admin]
bind-address = "{host}:{admin}"
advertised-host = "{host}"
disable-web-ui = true

[ingress]
bind-address = "{host}:{ingress}"
advertised-host = "{host}"

[log-server]
rocksdb-disable-wal-fsync = true
rocksdb-disable-statistics = true

[worker.storage]
rocksdb-disable-statistics = true
"""


class Restate(ServerProcess):
    """`ports` also has a free one, "service", for the worker that the server will call."""

    def __init__(self, node_modules: Path) -> None:
        [self._program] = node_modules.glob("@restatedev/restate-server-*/bin/restate-server")
        self.folder = Path(tempfile.mkdtemp(prefix="echomq-"))
        self._log = self.folder / "server.log"
        self._log.touch()
        self._choose_ports()

    @property
    def command_prefix(self) -> list[str]:
        """Runs a command where it can reach this server."""
        return ["nsenter", f"--target={self.pid}", "--user", "--net", "--preserve-credentials"]

    def _choose_ports(self) -> None:
        self.ports = {name: free_port() for name in ("node", "admin", "ingress", "service")}

    def _launch(self) -> None:
        config = self.folder / "restate.toml"
        config.write_text(_CONFIG.format(host=HOST, **self.ports))
        command = [*_ISOLATED, sys.executable, "-c", _RAISE_LOOPBACK_AND_RUN]
        command += [str(self._program), "--no-logo", f"--config-file={config}"]
        # Its variables would override the file.
        variables = {k: v for k, v in os.environ.items() if not k.startswith("RESTATE_")}
        seen = len(self.log())
        child = self._child = Child(command, self._log, cwd=self.folder, env=variables)

        def ready() -> bool:
            if not child.alive():
                raise StartFailed(f"{self._program} exited:\n{self.log()[seen:]}")
            return "Ingress HTTP listening" in self.log()[seen:]

        wait_until(ready, f"Restate in {self.folder} to start")
