"""What the harness tells the producer and the worker of one run."""

import json
import os
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Literal, Self

Handler = Literal[
    "async", "def", "sleep", "ordinary", "steps", "progress", "fail-once", "process", "django"
]
Caller = Literal["asyncio", "blocking"]

PAYLOAD = "0123456789" * 10
SLEEP = 0.010
SLEEP_CONCURRENCY = 500
RESULT_TIMEOUT = 60
GROUPS = 200
STEPS = 10
PROCESSES = 2

_VARIABLE = "BENCHMARK_SETTINGS"


@dataclass(frozen=True)
class Settings:
    url: str
    handler: Handler
    caller: Caller
    results: bool
    tuned: bool
    """False asks for every default."""
    latency: bool
    """Whether the run times single jobs, for a system that must choose that or throughput."""
    queues: int
    """How many the worker serves. Single jobs go to each in turn."""
    acknowledge: bool
    report_path: str
    report_from: int
    payload_size: int
    database_url: str
    """Of an empty PostgreSQL database, for the systems and workloads that need one."""
    ports: dict[str, int]
    """Those of a Restate server, on loopback."""

    @cached_property
    def payload(self) -> str:
        return (PAYLOAD * (self.payload_size // len(PAYLOAD) + 1))[: self.payload_size]

    def to_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ[_VARIABLE]))
