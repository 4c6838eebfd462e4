"""The jobs in a request's body: checking them all, and writing them with an answer for each."""

from __future__ import annotations

from typing import Any

from echomq import inspection
from echomq.errors import InvalidInput, PartialEnqueue, QueueFull, TooLarge
from echomq.inspection import JobBuilder, NewJob
from echomq.queue import Bus
from echomq.tasks.app import App

MAX_JOBS = 10_000
_MOST_FULL = 100  # Each full group costs a round trip. After so many, the rest are not written.


class JobReader:
    """For one request. Jobs with the same task and options share the checking of those."""

    def __init__(self, app: App | None) -> None:
        self._app = app
        self._builders: dict[str, JobBuilder] = {}

    def read(self, given: Any, what: str) -> NewJob:
        """It takes `given` apart."""
        if not isinstance(given, dict) or "task" not in given:
            example = '{"task": "add", "args": [1, 2]}'
            raise InvalidInput(f"{what} must be a JSON object, as in {example}")
        args, kwargs = given.pop("args", None), given.pop("kwargs", None)
        key = repr(given)  # Unlike equality, it tells 1 from true.
        if not (builder := self._builders.get(key)):
            builder = self._builders[key] = JobBuilder(given.pop("task"), given, self._app)
        return builder.make(args, kwargs)

    def read_batch(self, body: Any) -> list[NewJob]:
        if not isinstance(body, dict) or [*body] != ["jobs"] or not isinstance(body["jobs"], list):
            raise InvalidInput('the body must be as in {"jobs": [{"task": "add", "args": [1, 2]}]}')
        if (count := len(body["jobs"])) > MAX_JOBS:
            raise TooLarge(f"{count:,} jobs are over the limit of {MAX_JOBS:,} for one request")
        jobs: list[NewJob] = []
        try:
            for given in body["jobs"]:
                jobs.append(self.read(given, "a job"))
        except InvalidInput as error:
            kind = TooLarge if isinstance(error, TooLarge) else InvalidInput
            raise kind(f"jobs[{len(jobs)}]: {error}") from None
        return jobs


def submit(bus: Bus, jobs: list[NewJob]) -> tuple[list[Any], PartialEnqueue | QueueFull | None]:
    """Gives an answer for each job, in order, and why some were not written, if any was not.

    A full queue or group holds back its own later jobs, and no others.
    """
    # A queue at a time, or jobs that keep changing queue would each take a round trip.
    left = sorted(range(len(jobs)), key=lambda position: jobs[position].queue)
    fates: dict[int, Any] = dict.fromkeys(left, (None, "not_written"))
    failure: PartialEnqueue | QueueFull | None = None
    for _ in range(_MOST_FULL):
        try:
            fates.update(zip(left, inspection.submit(bus, [jobs[n] for n in left]), strict=True))
            break
        except PartialEnqueue as error:
            doubts = [(None, "unknown")] * len(error.unknown)
            fates.update(zip(left, [*error.receipts, *doubts], strict=False))
            if not isinstance(full := error.__cause__, QueueFull):
                failure = error
                break
            failure = failure or full
            left = [n for n in left[len(error.receipts) :] if not _is_under(jobs[n], full)]
    answers = [
        {"id": fates[n][0], "queue": job.queue, "admission": fates[n][1]}
        for n, job in enumerate(jobs)
    ]
    return answers, failure


def _is_under(job: NewJob, full: QueueFull) -> bool:
    return job.queue == full.queue and full.group in (None, job.options.group)
