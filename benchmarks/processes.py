"""The processes of one run: a producer that takes requests, and a worker that reports its jobs."""

import json
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from benchmarks import environments
from benchmarks.child.settings import Caller, Handler, Settings
from benchmarks.errors import BenchmarkError
from benchmarks.restate import Restate
from benchmarks.systems import System
from tools.postgres import Postgres
from tools.servers import Server

Verb = Literal[
    "enqueue",
    "enqueue_many",
    "call",
    "call_many",
    "fan_in",
    "unfinished",
    "kept",
    "commit",
    "commit_without_job",
]

_NEVER = 2**53 - 1


class Reply(NamedTuple):
    began: float
    ended: float
    value: float | None

    @property
    def seconds(self) -> float:
        return self.ended - self.began


class Report(NamedTuple):
    """The worker began its `number`th job at this time, on the same clock as a `Reply`."""

    number: int
    time: float


@dataclass
class _Child:
    role: str
    process: subprocess.Popen[bytes]
    log: Path

    def log_tail(self) -> str:
        text = self.log.read_text(errors="replace")[-1500:].strip()
        return f"\nThe {self.role} said:\n{text}" if text else ""

    def family(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.process.pid)
            return [parent, *parent.children(recursive=True)]
        return []

    def kill(self) -> None:
        # The server is flushed next, so nothing is gained by waiting for a graceful stop.
        family = self.family()  # Some have process groups of their own.
        with self.process, suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()


class Processes:
    def __init__(
        self,
        system: System,
        settings: Settings,
        timeout: float,
        stack: ExitStack,
        prefix: list[str],
    ) -> None:
        self._system = system
        self._prefix = prefix
        self._settings = settings
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._stack = stack
        self._children: list[_Child] = []
        os.mkfifo(settings.report_path)
        # Opened for writing too, so that it never reads as ended between two writers.
        self._reports = os.open(settings.report_path, os.O_RDWR)
        stack.callback(os.close, self._reports)
        self._unread: dict[int, bytes] = {}
        producer = self._start("producer")
        assert producer.stdin
        assert producer.stdout
        self._requests, self._replies = producer.stdin.fileno(), producer.stdout.fileno()

    def start_worker(self) -> None:
        self._start("worker")

    def worker_cpu(self) -> float:
        """The seconds that the worker and every process under it have used."""
        seconds = 0.0
        for process in self._children[-1].family():
            with suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:4])  # With the children that have ended.
        return seconds

    def ask(self, verb: Verb, jobs: int = 1, *, callers: int = 1, linger: float = 0) -> Reply:
        """Have the producer do something. It answers `linger` seconds after it is done."""
        request = {"verb": verb, "jobs": jobs, "callers": callers, "linger": linger}
        with suppress(BrokenPipeError):  # reading says why it died
            os.write(self._requests, json.dumps(request).encode() + b"\n")
        return Reply(**json.loads(self._read_line(self._replies, f"a reply to {verb}")))

    def next_report(self, number: int) -> Report:
        seen, moment, size = self._read_line(self._reports, f"job {number} to run").split()
        self.expect("the number of the job that ran", int(seen), number)
        self.expect("the size of its argument", int(size), self._settings.payload_size)
        return Report(number, float(moment))

    def wait_until_settled(self) -> float:
        """Give the time by which the server held every outcome."""
        while (reply := self.ask("unfinished")).value:
            if time.monotonic() > self._deadline:
                raise self._failure(f"{reply.value} jobs never finished")
            time.sleep(0.001)
        return reply.ended

    def expect(self, what: str, found: float | None, wanted: int) -> None:
        if found != wanted:
            raise self._failure(f"{what} is {found}, not {wanted}")

    def expect_no_more_reports(self) -> None:
        if self._unread.get(self._reports) or select.select([self._reports], [], [], 0)[0]:
            raise self._failure("more jobs ran than were enqueued")

    def _start(self, role: str) -> subprocess.Popen[bytes]:
        log = Path(self._settings.report_path).with_name(f"{role}.log")
        talks = role == "producer"
        with log.open("wb") as output:
            process = subprocess.Popen(
                self._prefix + environments.command(self._system, role),
                env=environments.variables(self._system) | self._settings.to_environment(),
                cwd=environments.folder(self._system),
                stdin=subprocess.PIPE if talks else subprocess.DEVNULL,
                stdout=subprocess.PIPE if talks else output,
                stderr=output,
                start_new_session=True,
            )
        child = _Child(role, process, log)
        self._children.append(child)
        self._stack.callback(child.kill)
        return process

    def _read_line(self, pipe: int, awaited: str) -> bytes:
        data = self._unread.get(pipe, b"")
        while b"\n" not in data:
            if time.monotonic() > self._deadline:
                raise self._failure(f"still waiting for {awaited} after {self._timeout:.0f} s")
            if select.select([pipe], [], [], 0.25)[0] and (more := os.read(pipe, 65536)):
                data += more
                continue
            for child in self._children:
                if child.process.poll() is not None:
                    raise self._failure(f"the {child.role} exited ({child.process.returncode})")
        line, _, self._unread[pipe] = data.partition(b"\n")
        return line

    def _failure(self, reason: str) -> BenchmarkError:
        return BenchmarkError(reason + "".join(child.log_tail() for child in self._children))


@dataclass(frozen=True)
class Run:
    """One system's turn at one workload, meant to last about `seconds`."""

    system: System
    server: Server
    seconds: float
    payload_size: int
    database_url: str = ""

    @contextmanager
    def processes(
        self,
        *,
        handler: Handler | None = None,
        caller: Caller | None = None,
        results: bool = False,
        tuned: bool = True,
        latency: bool = False,
        queues: int = 1,
        report_from: int = _NEVER,
    ) -> Iterator[Processes]:
        system = self.system
        if handler == "django" and not system.is_peer:
            system = replace(system, adapter="echomq_django_tasks")
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            database_url, ports, prefix = self.database_url, {}, []
            if system.store == "postgres" and not database_url:
                database_url = stack.enter_context(Postgres(synchronous_commit="off")).url
            if system.store == "restate":
                restate = stack.enter_context(Restate(environments.node_modules(system)))
                ports, prefix = restate.ports, restate.command_prefix
            settings = Settings(
                url=f"redis://{self.server.address}",
                handler=handler or self.system.handlers[0],
                caller=caller or self.system.callers[0],
                results=results,
                tuned=tuned,
                latency=latency,
                queues=queues,
                acknowledge=self.system.acknowledges,
                report_path=str(Path(folder, "reports")),
                report_from=report_from,
                payload_size=self.payload_size,
                database_url=database_url,
                ports=ports,
            )
            yield Processes(system, settings, 30 + 30 * self.seconds, stack, prefix)
