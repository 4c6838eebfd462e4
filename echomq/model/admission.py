"""Minting ids and admitting jobs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from echomq import ids
from echomq.model.backpressure import Full, WhenFull, refusal_of_job
from echomq.model.job import Admission, Job, State, Tags
from echomq.model.lifecycle import delete, leave, ready, start_expiry
from echomq.model.state import Draft
from echomq.model.tags import set_tags

__all__ = ["Admitted", "Enqueue", "Mint", "Options"]


NO_ID = "-"


class Options(NamedTuple):
    keep: int = 0  # Seconds.
    priority: int = 0
    group: str | None = None
    cost: int = 1
    delay: int = 0
    at: int = 0
    expires_in: int = 0
    expires_at: int = 0
    unique: str | None = None
    throttle: int = 0  # Hold the key for this long, however the job ends.
    debounce: int = 0  # How long later arrivals may put the job off; each waits its `delay`.
    id: str | None = None
    depth: int = 0
    tags: Tags = ()
    needs: str = ""
    costs: str = ""

    @property
    def is_plain(self) -> bool:
        """Whether nothing but `keep` is set."""
        return self[1:] == _DEFAULTS_BUT_KEEP

    @property
    def is_light(self) -> bool:
        """Whether nothing but `keep`, `priority`, `group` and `cost` is set."""
        return self[4:] == _DEFAULTS[4:]

    def changed(self) -> dict[str, Any]:
        """Those that are not at their defaults."""
        values = zip(self._fields, self, _DEFAULTS, strict=True)
        return {name: value for name, value, default in values if value != default}


_DEFAULTS = Options()
_DEFAULTS_BUT_KEEP = _DEFAULTS[1:]


class Admitted(NamedTuple):
    ids: list[str]
    unusual: dict[int, Admission]  # By position; the others were enqueued.
    refused: Mapping[int, Full] = {}  # By position. Each has `NO_ID`, unless it stopped the rest.

    @property
    def admissions(self) -> list[Admission]:
        admissions = [Admission.ENQUEUED] * len(self.ids)
        for position, admission in self.unusual.items():
            admissions[position] = admission
        return admissions


class Enqueue(NamedTuple):
    """Admit payloads. Those that share their options come as one run."""

    runs: Sequence[tuple[Options, Sequence[bytes]]]
    when_full: WhenFull = WhenFull.SKIP

    def apply(self, q: Draft) -> Admitted:
        refused: dict[int, Full] = {}
        reply = Admitted([], {}, refused)
        for options, payloads in self.runs:
            for payload in payloads:
                if self.when_full is not WhenFull.ADMIT and (full := refusal(q, options)):
                    refused[len(reply.ids)] = full
                    if self.when_full is WhenFull.STOP:
                        return reply
                    reply.ids.append(NO_ID)
                    continue
                id, admission = admit(q, options, payload)
                if admission is not Admission.ENQUEUED:
                    reply.unusual[len(reply.ids)] = admission
                reply.ids.append(id)
        return reply


class Mint(NamedTuple):
    """Set ids aside, for jobs that must name each other before they exist."""

    amount: int

    def apply(self, q: Draft) -> list[str]:
        return [mint(q) for _ in range(self.amount)]


def mint(q: Draft) -> str:
    while True:
        last, sequence = q.minted
        ms = max(q.now // 1000 - ids.EPOCH_MS, 0)
        if ms > last:
            q.minted = (ms, 0)
        else:
            q.minted = (last, sequence + 1) if sequence < ids.MAX_SEQUENCE else (last + 1, 0)
        id = ids.encode(ids.compose(ids.EPOCH_MS + q.minted[0], q.number, q.minted[1]))
        if id not in q.rows:
            return id


def unused_id(q: Draft, wanted: str | None) -> str:
    return wanted if wanted and wanted not in q.rows else mint(q)


def due_of(q: Draft, options: Options) -> int:
    return max(q.now + options.delay, options.at)


def create(q: Draft, id: str, options: Options, payload: bytes) -> Job:
    """A job that is in no state's index yet."""
    expires = q.now + options.expires_in if options.expires_in else options.expires_at
    job = Job(
        id=id,
        state=State.PENDING,
        attempts=q.floor if options.id else 0,
        at=q.now,
        keep=options.keep,
        payload=payload,
        group=options.group,
        priority=options.priority,
        cost=options.cost,
        expires=expires,
        depth=options.depth,
        needs=options.needs,
        costs=options.costs,
    )
    return set_tags(q, job, options.tags)


def key_owner(q: Draft, key: str) -> str | None:
    owner, until = q.uniques.get(key, (None, 0))
    if owner and not until:
        until = q.rows[owner].expires
    return None if 0 < until <= q.now else owner


def take_key(q: Draft, key: str, id: str, until: int) -> None:
    q.uniques = q.uniques.set(key, (id, until))
    q.timers = q.timers.put("t" + key, until) if until else q.timers.drop("t" + key)


def retake_key(q: Draft, job: Job) -> bool:
    """For a dead job that is to live again. False if another job has its key."""
    if job.unique is not None:
        if key_owner(q, job.unique):
            return False
        take_key(q, job.unique, job.id, 0)
    return True


def refusal(q: Draft, options: Options) -> Full | None:
    """A duplicate or a debounce adds no job, so it needs no room."""
    old = q.rows.get(options.id) if options.id else None
    if (old and not old.has_lapsed(q.now)) or (options.unique and key_owner(q, options.unique)):
        return None
    return refusal_of_job(q, options.group)


def admit(
    q: Draft, options: Options, payload: bytes, wanted: str | None = None
) -> tuple[str, Admission]:
    """Unlike `options.id`, a `wanted` id that is taken is not the same job: it gets another."""
    if options.id and (old := q.rows.get(options.id)):
        if not old.has_lapsed(q.now):
            return options.id, Admission.DUPLICATE
        delete(q, leave(q, old))
    key, due = options.unique, due_of(q, options)
    if key is not None and (owner := key_owner(q, key)):
        job = q.rows.get(owner)
        if not (options.debounce and job and job.latest):
            return owner, Admission.DUPLICATE
        job = set_tags(q, leave(q, job), options.tags)
        job = job._replace(payload=payload, needs=options.needs, costs=options.costs)
        ready(q, job, min(due, job.latest))
        return owner, Admission.REPLACED
    job = create(q, options.id or unused_id(q, wanted), options, payload)
    if key is not None and options.throttle:
        take_key(q, key, job.id, q.now + options.throttle)
    elif key is not None:
        take_key(q, key, job.id, 0)
        job = job._replace(unique=key, latest=q.now + options.debounce if options.debounce else 0)
    start_expiry(q, job)
    ready(q, job, min(due, job.latest or due))
    return job.id, Admission.ENQUEUED
