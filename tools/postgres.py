"""A throwaway PostgreSQL on loopback."""

import contextlib
import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import psutil

from tools import debian
from tools.binaries import NoServer
from tools.endpoint import HOST
from tools.process import Child
from tools.servers import ServerProcess, StartFailed
from tools.waiting import wait_until

_SETTINGS = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "fsync": "off",  # What it wrote outlasts a kill all the same.
    "jit": "off",  # An unpacked server has no compiler.
    "restart_after_crash": "off",
}


class Postgres(ServerProcess):
    """A context manager for a local PostgreSQL, with a port and a folder of its own.

    `settings` are those of postgresql.conf, such as ``fsync="on"``. The user ``postgres`` needs no
    password.
    """

    def __init__(self, **settings: str) -> None:
        self._programs = find_programs()
        self._settings = _SETTINGS | settings
        self._choose_ports()
        self.folder = Path(tempfile.mkdtemp(prefix="echomq-"))
        self._data = self.folder / "data"
        self._log = self.folder / "server.log"
        self._log.touch()
        self._as_owner: dict[str, Any] = {"cwd": self.folder}
        if os.geteuid() == 0:
            self._give_to_nobody()

    @property
    def url(self) -> str:
        return self._url_of("postgres")

    def create_database(self) -> str:
        """Create an empty database, and return its URL."""
        name = f"t{secrets.token_hex(6)}"
        self._run("createdb", f"--maintenance-db={self.url}", name)
        return self._url_of(name)

    def start(self) -> Self:
        """Start the server unless it runs, and wait until it is ready."""
        if not self._data.exists():
            options = "--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C"
            self._run("initdb", *options, "--no-sync", str(self._data))
        return super().start()

    def stop(self) -> None:
        """Shut the server down cleanly, closing its connections. Its folder stays, for `start`."""
        if self._child is not None:
            self._child.stop(signal.SIGINT)

    def kill(self) -> None:
        """Crash the server, so that `start` must recover from its write-ahead log.

        The processes that do the work get SIGKILL. Their parent is left to free the shared memory.
        """
        if self._child is not None and self._child.alive():
            for process in psutil.Process(self._child.pid).children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self._child.kill()

    def _url_of(self, database: str) -> str:
        return f"postgresql://postgres@{HOST}:{self.port}/{database}"

    def _give_to_nobody(self) -> None:
        """PostgreSQL refuses to run as root, and another user may not reach the checkout."""
        nobody = pwd.getpwnam("nobody")
        self._as_owner |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
        if self._programs.is_relative_to(debian.CACHE):
            copy = shutil.copytree(self._programs.parent, self.folder / "programs", symlinks=True)
            self._programs = copy / "bin"

    def _run(self, program: str, *args: str) -> None:
        command = [str(self._programs / program), *args]
        result = subprocess.run(command, capture_output=True, text=True, **self._as_owner)
        if result.returncode:
            raise RuntimeError(f"{command[0]} failed: {result.stderr.strip()}")

    def _launch(self) -> None:
        command = [str(self._programs / "postgres"), "-D", str(self._data), "-p", str(self.port)]
        command += [f"--{name}={value}" for name, value in self._settings.items()]
        seen = len(self.log())
        # SIGKILL would leave its shared memory behind.
        child = self._child = Child(command, self._log, signal.SIGQUIT, **self._as_owner)

        def ready() -> bool:
            if not child.alive():
                raise StartFailed(f"{command[0]} exited:\n{self.log()[seen:]}")
            return "ready to accept connections" in self.log()[seen:]

        wait_until(ready, f"PostgreSQL in {self.folder} to start")


def django_database(url: str) -> dict[str, Any]:
    """Give the entry of Django's `DATABASES` for a URL that `Postgres` gave."""
    parts = urlsplit(url)
    return {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": parts.hostname,
        "PORT": parts.port,
        "USER": parts.username,
        "NAME": parts.path[1:],
    }


def find_programs() -> Path:
    """Return the folder of an installed PostgreSQL's programs, or unpack the distribution's."""
    if found := _installed():
        return found
    try:
        debian.unpack("postgresql")
    except (debian.UnpackFailed, OSError) as error:
        raise NoServer(
            f"PostgreSQL is not on the PATH, and it could not be unpacked ({error}). Install it: "
            "`apt install postgresql`, `dnf install postgresql-server` "
            "or `brew install postgresql`."
        ) from None
    return debian.bin_folder("postgresql")


def _installed() -> Path | None:
    server = shutil.which("postgres") or max(
        Path("/usr/lib/postgresql").glob("*/bin/postgres"), default=None
    )
    return Path(server).resolve().parent if server else None
