"""Injects faults while producers commit their rows, and then reads what became of them."""

import contextlib
import random
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgpack
import psycopg

import echomq
from echomq.model.tuning import MAX_FORGOTTEN
from tools.chaos.history import FOLDER_VARIABLE
from tools.chaos.outbox import records
from tools.chaos.outbox.records import QUEUES, Committed, Findings
from tools.chaos.outbox.workload import NEXT_ROW, for_psycopg
from tools.chaos.rules import PATIENCE
from tools.chaos.runner import UnknownFault
from tools.postgres import Postgres
from tools.process import Child
from tools.servers import Server
from tools.topologies import SYNCED, frozen
from tools.waiting import wait_until

_ROOT = Path(__file__).parents[3]
_SQLALCHEMY = "tools.chaos.outbox.with_sqlalchemy"
_ASYNCIO = "ECHOMQ_CHAOS_ASYNCIO=1"
_DJANGO = "DJANGO_SETTINGS_MODULE=tools.chaos.outbox.django_settings"
_OPTIONS = "--lease=2", "--concurrency=32"
_WORKER = "-m", "echomq", "worker", *_OPTIONS
_TABLES = "echomq_outbox", "sqlalchemy_outbox"

# The variables and Python's arguments for each. A producer is also given its name and a seed.
_PRODUCERS = {
    "session": ([], ["-m", _SQLALCHEMY]),
    "connection": ([], ["-m", _SQLALCHEMY]),
    "asyncio": ([_ASYNCIO], ["-m", _SQLALCHEMY]),
    "django": ([_DJANGO], ["-m", "tools.chaos.outbox.with_django"]),
}
_WORKERS = {
    "worker": ([], [*_WORKER, f"{_SQLALCHEMY}:app"]),
    "asyncio-worker": ([_ASYNCIO], [*_WORKER, f"{_SQLALCHEMY}:app"]),
    "django-worker": ([_DJANGO], ["-m", "django", "echomq_worker", *_OPTIONS]),
}


class Processes:
    """Some named programs, each of which is started again when it is killed."""

    def __init__(self, commands: dict[str, Callable[[], list[str]]], folder: Path) -> None:
        self.exits: list[str] = []
        self._commands, self._folder = commands, folder
        self._thaws: dict[str, threading.Timer] = {}
        self._children = {name: self._start(name) for name in commands}

    def kill(self, rng: random.Random) -> None:
        self.replace(rng.choice([*self._children]))

    def replace(self, name: str) -> None:
        self._stop(name)
        self._children[name] = self._start(name)

    def freeze(self, longest: float, rng: random.Random) -> None:
        """It wakes on a timer, so the next faults overlap with this one."""
        name = rng.choice([*self._children])
        self._thaw(name)
        self._children[name].send_signal(signal.SIGSTOP)
        wake = partial(self._children[name].send_signal, signal.SIGCONT)
        self._thaws[name] = threading.Timer(rng.uniform(0.1, 1) * longest, wake)
        self._thaws[name].start()

    def close(self) -> None:
        while self._children:
            self._stop(next(iter(self._children)))

    def _start(self, name: str) -> Child:
        return Child(self._commands[name](), self._folder / f"{name}.log", cwd=_ROOT)

    def _stop(self, name: str) -> None:
        self._thaw(name)
        child = self._children.pop(name)
        if not child.alive():
            self.exits.append(f"{name} exited by itself: see {name}.log")
        child.kill()

    def _thaw(self, name: str) -> None:
        if timer := self._thaws.pop(name, None):
            timer.cancel()
            timer.join()
            self._children[name].send_signal(signal.SIGCONT)


class Run:
    def __init__(self, server: Server, postgres: Postgres, folder: Path, rows: int) -> None:
        self._server, self._postgres, self._folder, self._rows = server, postgres, folder, rows
        self._longest_freeze = min(max(rows / 5000, 1), 15)  # Past the 10 s that receipts stay.

    def go(
        self, seed: int, faults: int | None, only: Sequence[str], show: Callable[[str], None]
    ) -> tuple[Findings, Counter[str]]:
        rng, seeds = random.Random(seed), random.Random(seed)
        names = _schedule(rng, [*self._faults()], faults or self._rows // 1000, only)

        def producer(name: str) -> list[str]:
            return [*self._command(*_PRODUCERS[name]), name, str(seeds.random())]

        self._sql(records.CALLS_TABLE)
        self._allow(0)
        self._create_outboxes()
        with contextlib.ExitStack() as stack:
            self._producers = Processes({n: partial(producer, n) for n in _PRODUCERS}, self._folder)
            stack.callback(self._producers.close)
            workers = {name: partial(self._command, *how) for name, how in _WORKERS.items()}
            self._workers = Processes(workers, self._folder)
            stack.callback(self._workers.close)
            # What is not done in time is for the checker to report.
            with contextlib.suppress(TimeoutError):
                for number, name in enumerate(names, 1):
                    # Producers have more to do when the fault comes.
                    self._allow((number + 2) / (len(names) + 2))
                    self._wait_for_rows(number / (len(names) + 2), statistics.median)
                    time.sleep(rng.uniform(0, 0.05))
                    show(f"fault {number} of {len(names)}: {name}")
                    self._faults()[name](rng)
                self._wait_for_rows(1, min)
                wait_until(lambda: not any(self._unfinished()), "the jobs to end", PATIENCE)
        return self._findings(), Counter(names)

    def _faults(self) -> dict[str, Callable[[random.Random], None]]:
        return {
            "producer killed": lambda rng: self._producers.kill(rng),
            "producer frozen": lambda rng: self._producers.freeze(self._longest_freeze, rng),
            "producer killed after sending": self._kill_after_sending,
            "worker killed": lambda rng: self._workers.kill(rng),
            "worker frozen": lambda rng: self._workers.freeze(self._longest_freeze, rng),
            "server killed": partial(_restart, self._server.kill, self._server.start),
            "server frozen": self._freeze_server,
            "database killed": partial(_restart, self._postgres.kill, self._postgres.start),
            "database restarted": partial(_restart, self._postgres.stop, self._postgres.start),
        }

    def _kill_after_sending(self, rng: random.Random) -> None:
        """For a while no row can be marked as sent, so jobs run while their rows still wait."""
        self._sql("INSERT INTO refusing DEFAULT VALUES")
        time.sleep(rng.uniform(0.3, 1))
        self._producers.kill(rng)
        self._sql("DELETE FROM refusing")

    def _freeze_server(self, rng: random.Random) -> None:
        with frozen(self._server):
            time.sleep(rng.uniform(0.1, 1))

    def _create_outboxes(self) -> None:
        create = f"from {_SQLALCHEMY} import outbox; outbox.create_table()"
        for arguments in (["-c", create], ["-m", "django", "migrate", "-v0", "--skip-checks"]):
            subprocess.run(self._command([_DJANGO], arguments), cwd=_ROOT, check=True)
        self._sql("""
            CREATE TABLE refusing ();
            CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                IF EXISTS (SELECT FROM refusing) THEN RAISE 'refused by the chaos run'; END IF;
                RETURN NULL;
            END $$""")
        for table in _TABLES:
            self._sql(f"CREATE TRIGGER refuse BEFORE UPDATE ON {table} EXECUTE FUNCTION refuse()")

    def _command(self, variables: list[str], arguments: list[str]) -> list[str]:
        shared = {
            "ECHOMQ_URL": self._server.url,
            FOLDER_VARIABLE: self._folder,
            records.DATABASE_VARIABLE: self._postgres.url,
        }
        variables = [*variables, *(f"{name}={value}" for name, value in shared.items())]
        return ["env", *variables, sys.executable, *arguments]

    def _shares(self, fraction: float) -> dict[str, int]:
        rows, count = round(self._rows * fraction), len(_PRODUCERS)
        return {name: (rows + place) // count for place, name in enumerate(_PRODUCERS)}

    def _allow(self, fraction: float) -> None:
        for name, rows in self._shares(fraction).items():
            (draft := self._folder / "draft").write_text(str(rows))
            draft.replace(self._folder / f"allowed-{name}")

    def _wait_for_rows(self, fraction: float, among: Callable[[list[int]], float]) -> None:
        with psycopg.connect(self._postgres.url, autocommit=True) as database:

            def are_committed() -> bool:
                ahead = [
                    database.execute(for_psycopg(NEXT_ROW), {"producer": name}).fetchone()[0] - rows
                    for name, rows in self._shares(fraction).items()
                ]
                return among(ahead) >= 0

            wait_until(are_committed, "rows to be committed", PATIENCE)

    def _unfinished(self) -> Iterator[str]:
        """The tables come first, as a row leaves them only once its job is in a queue."""
        for table in _TABLES:
            if rows := self._sql(f"SELECT count(*) FROM {table}")[0][0]:
                yield f"{rows:,} rows in {table}"
        with echomq.connect(self._server.url) as bus:
            for queue in QUEUES:
                counts = bus.queue(queue).counts()
                for state in ("blocked", "scheduled", "pending", "active"):
                    if jobs := getattr(counts, state):
                        yield f"{jobs:,} {state} jobs in {queue}"

    def _findings(self) -> Findings:
        with echomq.connect(self._server.url) as bus:
            completed = {queue: bus.queue(queue).counts().completed for queue in QUEUES}
        return Findings(
            rows=self._rows,
            committed=[Committed(*row) for row in self._sql("SELECT * FROM calls")],
            started=records.read_starts(self._folder),
            completed=completed,
            leftovers=[*self._unfinished(), *_needless_receipts(self._server)],
            exits=self._producers.exits + self._workers.exits,
        )

    def _sql(self, statement: str) -> list[Any]:
        with psycopg.connect(self._postgres.url) as database:
            cursor = database.execute(statement)
            return cursor.fetchall() if cursor.description else []


def run(
    folder: Path,
    seed: int,
    rows: int,
    faults: int | None,
    only: Sequence[str],
    show: Callable[[str], None],
) -> tuple[Findings, Counter[str]]:
    """Return what was found, and the faults that were injected."""
    with Server(*SYNCED) as server, Postgres() as postgres:
        return Run(server, postgres, folder, rows).go(seed, faults, only, show)


def _schedule(rng: random.Random, kinds: list[str], count: int, only: Sequence[str]) -> list[str]:
    """Every kind comes once before any comes twice."""
    if unknown := {*only} - {*kinds}:
        raise UnknownFault(f"no fault {min(unknown)!r}, only: {', '.join(sorted(kinds))}")
    kinds = [kind for kind in kinds if kind in only or not only]
    count = max(count, len(kinds))
    return [name for _ in range(count) for name in rng.sample(kinds, len(kinds))][:count]


def _restart(stop: Callable[[], object], start: Callable[[], object], rng: random.Random) -> None:
    stop()
    time.sleep(rng.uniform(0, 1))
    start()


def _needless_receipts(server: Server) -> Iterator[str]:
    """With no row left, each receipt must be among the few that wait to be deleted."""
    with server.client() as client:
        for key in client.scan_iter("*:receipts"):
            waiting = msgpack.Unpacker(raw=True)
            waiting.feed(b"".join(client.lrange(key.replace(b":receipts", b":forgotten"), 0, -1)))
            receipts = {*client.hkeys(key)}
            if kept := receipts.difference(*[*waiting][1::2]):
                yield f"{len(kept):,} of {key.decode()} will never be deleted"
            if len(receipts) > MAX_FORGOTTEN:
                yield f"{key.decode()} holds {len(receipts):,}"
