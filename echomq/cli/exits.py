"""Exit codes."""

from __future__ import annotations

from enum import IntEnum

import click

from echomq.wording import escaped


class Exit(IntEnum):
    NO = 1  # Not found, refused, failed or unhealthy.
    BAD_INPUT = 2
    NO_STORE = 3
    TIMED_OUT = 4


class Failure(click.ClickException):
    def __init__(self, message: str, code: Exit = Exit.NO) -> None:
        super().__init__(escaped(message))
        self.exit_code = int(code)  # type: ignore[misc]
