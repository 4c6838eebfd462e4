"""A child process that cannot outlive the process that started it."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_running: set["Child"] = set()


class Child:
    """Runs a command beside a guard, which kills it when this process ends in any way.

    The guard waits for the end of a pipe that only this process holds. Linux's parent-death signal
    would not do: it fires when the starting *thread* ends, and other systems lack it.

    `kill_with` is the signal that ends the command at once. `options` are for `subprocess.Popen`.
    """

    def __init__(
        self,
        command: Sequence[str],
        log: Path,
        kill_with: signal.Signals = signal.SIGKILL,
        **options: Any,
    ) -> None:
        self._kill_with = kill_with
        # Groups of their own keep Ctrl-C from ending them before the fixtures that use them.
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
                **options,
            )
        self.pid = self._process.pid
        self._guard = subprocess.Popen(
            ["sh", "-c", f"read _; kill -{kill_with.name[3:]} {self.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        _running.add(self)

    def alive(self) -> bool:
        if self._process.poll() is None:
            return True
        self._stop_guard()
        return False

    def send_signal(self, number: int) -> None:
        """Do nothing if it has ended."""
        self._process.send_signal(number)

    def kill(self) -> None:
        """Send `kill_with` and wait for the end."""
        self._process.send_signal(self._kill_with)
        self._process.wait()
        self._stop_guard()

    def stop(self, stop_with: signal.Signals = signal.SIGTERM) -> None:
        """Send the signal and wait for the end, with `kill` if it is slow to come."""
        self._process.send_signal(stop_with)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(15)
        self.kill()

    def _stop_guard(self) -> None:
        """Once the child is reaped its pid may be reused, so the guard must never fire."""
        self._guard.kill()
        self._guard.wait()
        self._close_pipe()
        _running.discard(self)

    def _close_pipe(self) -> None:
        assert self._guard.stdin is not None
        self._guard.stdin.close()


def _disown_children() -> None:
    """A fork that kept the pipes open would keep the children alive."""
    while _running:
        _running.pop()._close_pipe()


os.register_at_fork(after_in_child=_disown_children)
