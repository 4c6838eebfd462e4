"""What a new worker or job process starts with, whatever earlier jobs have changed."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from echomq.errors import EchoMQError


def require_unix(what: str) -> None:
    """Refuse `what` on a system that lacks Unix's processes and signals."""
    if not (hasattr(os, "fork") and hasattr(signal, "SIGUSR1")):
        raise EchoMQError(f"{what} needs Linux or another Unix; on Windows, use WSL or a container")


@dataclass(frozen=True)
class Environment:
    """The folder, variables, arguments and `multiprocessing` start method, at one moment."""

    folder: str | None
    variables: dict[str, str] = field(repr=False)
    arguments: list[str]
    start_method: str | None

    @classmethod
    def capture(cls) -> Self:
        method = multiprocessing.get_start_method(allow_none=True)
        return cls(_folder(), dict(os.environ), sys.argv.copy(), method)

    def restore(self) -> None:
        self._enter_folder()
        for name in os.environ.keys() - self.variables.keys():
            del os.environ[name]
        os.environ.update(self.variables)
        sys.argv = self.arguments.copy()

    def _enter_folder(self) -> None:
        if self.folder:
            with contextlib.suppress(FileNotFoundError):  # A deploy has removed it.
                os.chdir(self.folder)

    @contextlib.contextmanager
    def starting_child(self) -> Iterator[None]:
        """Spawning needs a current folder, and would settle the app's start method for it."""
        if _folder() is None:
            self._enter_folder()
        method = multiprocessing.get_start_method(allow_none=True)
        try:
            yield
        finally:
            multiprocessing.set_start_method(method, force=True)

    @contextlib.contextmanager
    def loading_app(self) -> Iterator[None]:
        """In a child: how it was started must not decide how the app starts its own processes."""
        self.restore()
        multiprocessing.set_start_method(None, force=True)
        yield
        if not multiprocessing.get_start_method(allow_none=True):
            multiprocessing.set_start_method(self.start_method)


def _folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None
