"""The jobs in a request's body: checking them all, and writing them with an answer for each."""

from __future__ import annotations

from typing import Any

from echomq import inspection
from echomq.errors import InvalidInput, PartialEnqueue, TooLarge
from echomq.inspection import JobBuilder, NewJob
from echomq.queue import Bus
from echomq.tasks.app import App

MAX_JOBS = 10_000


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


def submit(bus: Bus, jobs: list[NewJob]) -> tuple[list[Any], PartialEnqueue | None]:
    """Gives an answer for each job, in order, and what stopped the writing, if anything did."""
    # A queue at a time, or jobs that keep changing queue would each take a round trip.
    order = sorted(range(len(jobs)), key=lambda position: jobs[position].queue)
    failure = None
    try:
        fates: list[Any] = inspection.submit(bus, [jobs[position] for position in order])
    except PartialEnqueue as error:
        failure, fates = error, [*error.receipts, *[(None, "unknown")] * len(error.unknown)]
        fates += [(None, "not_written")] * (len(jobs) - len(fates))
    answers: list[Any] = [None] * len(jobs)
    for position, (id, admission) in zip(order, fates, strict=True):
        answers[position] = {"id": id, "queue": jobs[position].queue, "admission": admission}
    return answers, failure
