"""Requests and replies of the commands on schedules' logs, lost workers and names."""

from __future__ import annotations

from typing import Any

import msgpack

from echomq import model
from echomq.backends.valkey.rows import STATES, read_limiter
from echomq.model.schedule_logs import MISSED, SKIPPED
from echomq.model.status import live_and_lost
from echomq.model.tuning import SAMPLED

_OUTCOMES = {b"": "", b"k": SKIPPED, b"m": MISSED} | {k: s.value for k, s in STATES.items()}


def find_names(command: model.FindNames, _: Any) -> Any:
    """The text becomes a pattern for SCAN, which has no option to ignore case."""
    parts = (
        c if not c.isascii() else f"[{c.lower()}{c.upper()}]" if c.isalpha() else f"\\{c}"
        for c in command.text
    )
    return command.kind, f"*{''.join(parts)}*" if command.text else "*", command.cursor


def found_names(value: Any, *_: Any) -> tuple[list[str], str, int]:
    return sorted(map(bytes.decode, value[0])), value[1].decode(), value[2]


def presences(value: Any, *_: Any) -> tuple[int, list[model.Presence]]:
    now, flat, found = value
    # A presence is three values in a row, which this byte makes an array of.
    listed = (msgpack.unpackb(b"\x93" + packed, raw=True) for packed in flat[1::2])
    found += ((id, *presence) for id, presence in zip(flat[::2], listed, strict=True))
    workers = (model.Presence(id.decode(), t, v.decode(), info) for id, t, v, info in found)
    return now, live_and_lost(workers, now)


def _error(cut: bytes) -> str:
    return cut.decode(errors="ignore")


def _run(at: int, outcome: bytes, id: bytes, ended: int, error: bytes, *rest: Any) -> Any:
    return model.ScheduleRun(at, _OUTCOMES[outcome], id.decode(), ended, _error(error), *rest)


def schedule_logs(value: Any, *_: Any) -> Any:
    logs = [model.ScheduleLog(tuple(_run(*run) for run in runs), *rest) for runs, *rest in value[0]]
    return logs, {id.decode(): (STATES[state], _error(error)) for id, state, error in value[1]}


def receipt(value: Any, *_: Any) -> model.Receipt | None:
    return model.Receipt(value[0].decode(), model.Admission(value[1].decode())) if value else None


def candidates(value: Any, *_: Any) -> model.CandidateJobs:
    def job(rank: int, id: bytes, cost: int, needs: bytes, costs: bytes) -> model.Candidate:
        return model.Candidate(rank, id.decode(), cost, needs.decode(), costs.decode())

    now, own, defaults, running, listed, ready, limited, *flags = value
    groups = [
        model.CandidateGroup(
            name.decode(),
            read_limiter(packed),
            pending,
            [job(*each) for each in first],
            max(population / SAMPLED, 1),
        )
        for name, packed, pending, first, population in listed
    ]
    due = [
        model.DueJob(job(*each), group.decode(), was_active, max(population / SAMPLED, 1))
        for each, group, was_active, population in ready
    ]
    subqueues = [
        model.CandidateSubqueue(
            needs.decode(),
            group.decode(),
            read_limiter(packed),
            size,
            [job(*each) for each in first],
            max(population / SAMPLED, 1),
        )
        for needs, group, packed, size, first, population in limited
    ]
    limiters = read_limiter(own), read_limiter(defaults)
    return model.CandidateJobs._make((now, *limiters, running, groups, due, subqueues, *flags))
