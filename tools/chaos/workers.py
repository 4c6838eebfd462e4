"""The worker processes, and the faults that are injected into them."""

import random
import signal
import threading
from pathlib import Path
from typing import Self

from echomq.model.job import SECOND
from tools.chaos import history
from tools.chaos.rules import LEASE, RULES
from tools.workers import WorkerProcess

# Each worker's queues. The last is often idle, and then waits in a blocking fetch.
_WORKER_QUEUES = [[*RULES]] * 3 + [["ordered"]]
_ROOT = Path(__file__).parents[2]


class Workers:
    def __init__(self, url: str, folder: Path) -> None:
        self._url, self._folder = url, folder
        self._workers: dict[WorkerProcess, list[str]] = {}
        self._thaws: dict[WorkerProcess, threading.Timer] = {}
        self._frozen_at: dict[WorkerProcess, int] = {}

    def kill(self, rng: random.Random) -> None:
        self._replace(self._choose(rng))

    def freeze(self, rng: random.Random) -> None:
        """It wakes on a timer, so the next faults overlap with this one."""
        worker, seconds = self._choose(rng), rng.uniform(0.5, 2.5) * LEASE / SECOND
        self._frozen_at[worker] = history.now()
        worker.signal(signal.SIGSTOP)
        self._thaws[worker] = threading.Timer(seconds, self._resume, [worker])
        self._thaws[worker].start()

    def _resume(self, worker: WorkerProcess) -> None:
        if began := self._frozen_at.pop(worker, None):
            worker.signal(signal.SIGCONT)
            history.write(self._folder, [history.Halted(worker.pid, began, history.now())])

    def thaw_all(self) -> None:
        for worker in self._workers:
            self._thaw(worker)

    def _choose(self, rng: random.Random) -> WorkerProcess:
        """One that is at work, as a fault would be wasted on one that is still starting."""
        for worker in [worker for worker in self._workers if not worker.alive()]:
            self._replace(worker)
        worker = rng.choice([*self._workers])
        self._thaw(worker)
        return worker.ready()

    def _replace(self, worker: WorkerProcess) -> None:
        queues = self._workers.pop(worker)
        self._stop(worker)
        self._start(queues)

    def _thaw(self, worker: WorkerProcess) -> None:
        if timer := self._thaws.pop(worker, None):
            timer.cancel()
            timer.join()
            if worker.alive():
                self._resume(worker)

    def _start(self, queues: list[str]) -> None:
        options = ["--lease", LEASE / SECOND, "--concurrency", 64]
        options += [f"--queue={queue}" for queue in queues]
        env = {history.FOLDER_VARIABLE: str(self._folder)}
        worker = WorkerProcess("tools.chaos.app:app", *options, url=self._url, cwd=_ROOT, env=env)
        self._workers[worker] = queues

    def _stop(self, worker: WorkerProcess) -> None:
        self._thaw(worker)
        if not worker.alive():
            history.write(self._folder, [history.Exited(worker.wait())])
        history.write(self._folder, [history.Halted(worker.pid, history.now())])
        worker.kill_all()
        (self._folder / f"worker-{worker.pid}.log").write_text(worker.log())

    def __enter__(self) -> Self:
        for queues in _WORKER_QUEUES:
            self._start(queues)
        for worker in self._workers:
            worker.ready()
        return self

    def __exit__(self, *exc_info: object) -> None:
        while self._workers:
            self._stop(self._workers.popitem()[0])
