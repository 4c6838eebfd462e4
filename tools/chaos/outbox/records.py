"""What a run records. The database itself says which calls were committed."""

import functools
import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from echomq import current
from tools.chaos.history import FOLDER_VARIABLE

DATABASE_VARIABLE = "ECHOMQ_CHAOS_DATABASE"
QUEUES = ("orders", "mail", "sums")

# `row` counts a producer's committed rows from 0. A flow is one row, and has several calls.
CALLS_TABLE = """
CREATE TABLE calls (
    producer text, row int, part int, name text NOT NULL, queue text NOT NULL, job_id text NOT NULL,
    PRIMARY KEY (producer, row, part)
)"""


class Committed(NamedTuple):
    """No two calls have the same `name`, whether or not they were committed."""

    producer: str
    row: int
    part: int
    name: str
    queue: str
    job_id: str


class Started(NamedTuple):
    name: str
    job_id: str
    token: int


class Findings(NamedTuple):
    rows: int  # How many were to be committed.
    committed: list[Committed]
    started: list[Started]
    completed: dict[str, int]  # Each queue's lifetime total.
    leftovers: list[str]
    exits: list[str]  # Of processes that ended by themselves.


def folder() -> Path:
    return Path(os.environ[FOLDER_VARIABLE])


def note_start(name: str) -> None:
    """One write, made before the job can complete, so that no kill hides a job that did."""
    job = current().job
    os.write(_starts(), msgspec.json.encode(Started(name, job.id, job.attempts)) + b"\n")


def read_starts(folder: Path) -> list[Started]:
    """A kill can cut a file's last line short."""
    lines = (
        line for path in folder.glob("starts-*") for line in path.read_bytes().split(b"\n")[:-1]
    )
    return [*map(msgspec.json.Decoder(Started).decode, lines)]


@functools.cache
def _starts() -> int:
    return os.open(folder() / f"starts-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
