"""The systems under test: what to install, and what each can do."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Literal

from benchmarks.child.settings import Caller, Handler

Kind = Literal["plain", "transactional"]

_REDIS = ("redis==8.2.1", "hiredis==3.5.0")
_UVLOOP = "uvloop==0.24.0"
_MSGSPEC = "msgspec==0.23.0"


@dataclass(frozen=True)
class System:
    name: str
    title: str
    adapter: str
    packages: tuple[str, ...]
    """Pinned, its own first. EchoMQ has none: it runs in the harness's environment."""
    handlers: tuple[Handler, ...]
    """The first is used wherever a workload does not say."""
    callers: tuple[Caller, ...]
    """Likewise."""
    pace: int
    """Roughly the jobs that it drains in a second. This only sizes its backlog."""
    features: Mapping[Handler, int] = field(default_factory=dict, compare=False)
    """The jobs that it runs besides those that do nothing, and its pace with each."""
    acknowledges: bool = True
    """Whether the server holds on to a job until the worker says that it has finished."""
    jit_jobs: int = 0
    """The jobs to put through a process, untimed, before its JIT compiler has it up to speed."""
    fans_in: bool = False
    kinds: tuple[Kind, ...] = ("plain",)
    """The workloads that it takes part in: on its store alone, or in a PostgreSQL transaction."""
    store: Literal["valkey", "postgres", "restate"] = "valkey"
    durability: str = "Valkey with no persistence"
    python: tuple[int, int] = (3, 11)
    """The oldest that it runs on."""
    runtime: Literal["python", "node"] = "python"
    commit: str = ""
    """The full hash, if this is EchoMQ as installed from git."""

    @property
    def is_peer(self) -> bool:
        return self.adapter != "echomq"

    @property
    def version(self) -> str:
        if self.commit:
            return self.commit[:12]
        if not self.packages:
            return version(self.name)
        return self.packages[0].rpartition("@" if self.runtime == "node" else "==")[2]


ECHOMQ = System(
    name="echomq",
    title="EchoMQ",
    adapter="echomq",
    packages=(),
    handlers=("async", "def", "sleep"),
    callers=("blocking", "asyncio"),
    pace=100_000,
    features={
        "ordinary": 50_000,
        "steps": 3_000,
        "progress": 30_000,
        "fail-once": 15_000,
        "process": 20_000,
        "django": 10_000,
    },
    fans_in=True,
    kinds=("plain", "transactional"),
    durability="Valkey with no persistence; both servers fsync in the transaction workloads",
)

_HUEY = System(
    name="huey",
    title="Huey",
    adapter="huey",
    packages=("huey==3.6.1", *_REDIS),
    handlers=("def",),
    callers=("blocking",),
    pace=7_000,
    acknowledges=False,
)

_PEERS = (
    System(
        name="cauli",
        title="cauli",
        adapter="cauli",
        packages=("cauli==0.1.0", _MSGSPEC, *_REDIS, _UVLOOP),
        handlers=("async", "def"),
        callers=("blocking", "asyncio"),
        pace=100_000,
        features={"ordinary": 40_000, "process": 80_000},
    ),
    System(
        name="ardiq",
        title="ArdiQ",
        adapter="ardiq",
        packages=("ardiq==1.2.0", _MSGSPEC, _UVLOOP),
        handlers=("async", "def"),
        callers=("asyncio",),
        pace=13_000,
        features={"ordinary": 10_000},
        python=(3, 12),
    ),
    System(
        name="mayu",
        title="mayu",
        adapter="mayu",
        packages=("mayu==0.2.5", _MSGSPEC),
        handlers=("def", "async"),
        callers=("blocking",),
        pace=45_000,
        features={"ordinary": 35_000},
        python=(3, 13),
    ),
    System(
        name="threadmill",
        title="Threadmill",
        adapter="threadmill",
        packages=("threadmill==0.8.4", "django==6.1.4", *_REDIS),
        handlers=("def",),
        callers=("blocking",),
        pace=5_000,
        features={"django": 5_000},
        python=(3, 14),
    ),
    System(
        name="dbos",
        title="DBOS",
        adapter="dbos",
        packages=("dbos==3.9.0", "psycopg[binary]==3.3.11"),
        handlers=("def",),
        callers=("blocking",),
        pace=1_000,
        features={"steps": 100},
        store="postgres",
        durability="PostgreSQL with fsync and synchronous_commit off",
    ),
    System(
        name="restate",
        title="Restate",
        adapter="restate",
        packages=("restate-sdk==1.5.5", "granian==3.0.0", "aiohttp==3.14.5", _UVLOOP),
        handlers=("async",),
        callers=("asyncio",),
        pace=2_000,
        features={"steps": 700},
        store="restate",
        durability="Its own log on disk, with fsync off",
    ),
    System(
        name="taskiq",
        title="Taskiq Stream",
        adapter="taskiq",
        packages=("taskiq==0.13.0", "taskiq-redis==1.2.4", "orjson==3.13.0", *_REDIS, _UVLOOP),
        handlers=("async", "def"),
        callers=("asyncio",),
        pace=5_500,
    ),
    System(
        name="bullmq",
        title="BullMQ (Python)",
        adapter="bullmq",
        packages=("bullmq==3.4.4", *_REDIS, _UVLOOP),
        handlers=("async",),
        callers=("asyncio",),
        pace=4_000,
    ),
    System(
        name="bullmq-node",
        title="BullMQ (Node)",
        adapter="bullmq",
        packages=("bullmq@6.9.0", "ioredis@6.1.1"),
        handlers=("async",),
        callers=("asyncio",),
        pace=40_000,  # twice its speed, since a drain cannot warm the JIT beforehand
        jit_jobs=10_000,
        runtime="node",
    ),
    _HUEY,
    replace(_HUEY, name="huey-acks", title="Huey with acks", pace=3_500, acknowledges=True),
    System(
        name="dramatiq",
        title="Dramatiq",
        adapter="dramatiq",
        packages=("dramatiq==2.2.1", *_REDIS),
        handlers=("def", "async"),
        callers=("blocking",),
        pace=7_000,
    ),
    System(
        name="celery",
        title="Celery",
        adapter="celery",
        packages=("celery==5.7.0", "kombu[redis]==5.7.0", *_REDIS),
        handlers=("def",),
        callers=("blocking",),
        pace=2_000,
        features={"process": 1_000},
        fans_in=True,
    ),
    System(
        name="saq",
        title="SAQ",
        adapter="saq",
        # SAQ imports typing_extensions without declaring it.
        packages=("saq==0.26.4", "typing_extensions==4.16.0", *_REDIS, _UVLOOP),
        handlers=("async", "def"),
        callers=("asyncio",),
        pace=2_000,
    ),
    System(
        name="arq",
        title="arq",
        adapter="arq",
        packages=("arq==0.28.0", "redis==5.3.1", "hiredis==3.5.0", _UVLOOP),  # it needs redis<6
        handlers=("async",),
        callers=("asyncio",),
        pace=2_000,
    ),
    System(
        name="streaq",
        title="streaq",
        adapter="streaq",
        packages=("streaq==7.2.0", "coredis==6.9.0", _UVLOOP),
        handlers=("async", "def"),
        callers=("asyncio",),
        pace=1_000,
    ),
    System(
        name="pydocket",
        title="pydocket",
        adapter="pydocket",
        packages=("pydocket==0.36.4", *_REDIS, _UVLOOP),
        handlers=("async",),
        callers=("asyncio",),
        pace=1_500,
    ),
    System(
        name="rq",
        title="RQ",
        adapter="rq",
        packages=("rq==3.1.0", *_REDIS),
        handlers=("def",),
        callers=("blocking",),
        pace=500,
    ),
    System(
        name="procrastinate",
        title="Procrastinate",
        adapter="procrastinate",
        packages=("procrastinate==3.10.0", "psycopg[binary,pool]==3.3.11", _UVLOOP),
        handlers=("async",),
        callers=("blocking", "asyncio"),
        pace=1_500,
        kinds=("transactional",),
        store="postgres",
        durability="PostgreSQL with fsync, for which its worker does not wait",
    ),
)

SYSTEMS = {system.name: system for system in (ECHOMQ, *_PEERS)}
QUICK = ("echomq", "cauli", "taskiq", "bullmq", "bullmq-node", "huey", "dramatiq", "procrastinate")
