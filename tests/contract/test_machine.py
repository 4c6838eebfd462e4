import random
import re
from collections import Counter
from itertools import product

import pytest

from echomq import model
from echomq.model import lifecycle
from echomq.model.job import SECOND
from echomq.model.tuning import BYTES, MAX_APPS, MAX_RECORDS, MAX_VERSIONS, SAMPLED_JOBS
from tests.contract import situations
from tests.contract.machine import ModelAgainstServer, compare
from tests.lua.planting import planted

BREAKAGES = {
    "fence": ("state == ACTIVE and attempts == token", "attempts == token"),
    "order": ("0 - (job.x.priority or 0)", "(job.x.priority or 0)"),
    "counter": ("or 'cancelled', 1)", "or 'cancelled', 2)"),
}


def specified_transitions():
    rows = re.findall(r"^ +([a-z, ]+) -> ([a-z, ]+?)  ", model.__doc__, re.MULTILINE)
    return {pair for old, new in rows for pair in product(old.split(", "), new.split(", "))}


@pytest.mark.timeout(300)
def test_the_server_agrees_with_the_model_on_every_reply_and_state(server, monkeypatch):
    transitions, save = set(), lifecycle.save

    def record_and_save(q, job):
        old = q.rows[job.id].state if job.id in q.rows else "new"
        if old != job.state:
            transitions.add((old, job.state))
        save(q, job)

    monkeypatch.setattr(lifecycle, "save", record_and_save)
    met = Counter()
    # What a seed draws changes with Hypothesis and with the source, so there are some to spare.
    for seed in range(8):
        met += compare(server, examples=25, seed=seed)
        missed = [name for name in situations.NAMES if not met[name]]
        if seed >= 2 and not missed and transitions >= specified_transitions():
            break
    assert missed == []
    assert transitions == specified_transitions()


@pytest.mark.parametrize(("right", "wrong"), BREAKAGES.values(), ids=BREAKAGES)
def test_the_comparison_notices_a_fault_planted_in_the_lua(server, tmp_path, right, wrong):
    with planted(tmp_path, right, wrong), pytest.raises(AssertionError):
        compare(server, examples=120, shrink=False)


@pytest.mark.parametrize("seed", range(4))
def test_the_server_agrees_with_the_model_on_many_groups(pair, seed):
    """The state machine's queues are small; these pass a batch, and make each turn a quantum."""
    draw = random.Random(seed)
    groups = [None] * 20 + [f"g{n}" for n in range(draw.choice([90, 400]))]
    for _ in range(8):
        options = [
            model.Options(
                group=draw.choice(groups),
                priority=draw.choice([0] * 9 + [1]),
                delay=draw.choice([0] * 9 + [SECOND]),
                expires_in=draw.choice([0] * 30 + [5 * SECOND]),
            )
            for _ in range(100)
        ]
        sizes = [1] * 100 + [100_000]
        runs = [(each, [b"x" * draw.choice(sizes)] * draw.choice([1, 2, 9])) for each in options]
        pair.both("a", model.Enqueue(runs))
    pair.both("a", model.Limit(model.Scope.GROUP, {"concurrency": 1}, "g1"))
    for n in range(1, 9):
        pair.both("a", model.Limit(model.Scope.GROUP, {"weight": n * n}, f"g{n}"))
    assert len(pair.both("a", model.Sizes())["pending"][1]) == SAMPLED_JOBS
    jobs = []
    for turn in range(25):
        pair.pass_time(SECOND // 4)
        if turn in (0, 3, 8, 12):
            pair.both("a", model.Limit(model.Scope.GROUPS, {"ordered": turn in (0, 8)}))
        if turn % 4 == 0:
            pair.both("a", model.Candidates())
        done = [(job.id, job.attempts, b"") for job in jobs]
        want, prefetch = draw.choice([1, 100, 256]), draw.choice([0, 60, 200])
        jobs = pair.both("a", model.Exchange(done, (), True, 0, want, prefetch, 99 * SECOND)).jobs
    pair.states_agree()
    pair.both("a", model.Sizes())
    assert pair.both("a", model.Stats()).totals.completed > 500


@pytest.fixture
def pair(server):
    pair = ModelAgainstServer(server)
    yield pair
    pair.close()


def test_the_server_agrees_with_the_model_past_the_bounds_on_apps_and_versions(pair):
    for n in range(MAX_APPS + 3):
        limits = (model.LimiterState(concurrency=n % 3 or None), model.LimiterState())
        pair.both("a", model.Heartbeat(f"w{n}", SECOND, b"", "1", (), limits, f"app{n}"))
        pair.pass_time(SECOND // 2)
    for n in [*range(MAX_VERSIONS + 2), 0]:
        pair.both("a", model.Heartbeat("w", SECOND, version=f"v{n}", app="app9"))
    assert len(pair.both("a", model.Apps()).apps) == MAX_APPS


def test_the_server_agrees_with_the_model_past_the_bounds_on_records_and_bytes(pair):
    large = b"x" * (BYTES // 2)
    ids = pair.both("a", model.Enqueue([(model.Options(keep=1), [large] * 3)])).ids
    assert len(pair.both("a", model.Get(ids))) == 2
    jobs = pair.both("a", model.Exchange(want=3, lease=SECOND)).jobs
    for n in range(MAX_RECORDS + 1):
        verdict = pair.both("a", model.Signal(ids[0], f"s{n}", large if n < 3 else b""))
    assert verdict is model.Verdict.FULL
    assert len(pair.both("a", model.Records(ids[0]))) == 2
    pair.both("a", model.Exchange([(job.id, job.attempts, b"") for job in jobs]))
    pair.pass_time(SECOND)
    assert pair.both("a", model.Exchange()).trim_due


@pytest.mark.parametrize("seed", range(3))
def test_the_server_agrees_with_the_model_on_long_and_short_groups_in_one_list(pair, seed):
    """Options that repeat are sent once, and a claim reads more groups as the first run out."""
    draw = random.Random(seed)
    kinds = [model.Options(draw.choice([0, 9]), group=f"g{n}") for n in range(150)]
    kinds += [model.Options(), model.Options(group="g0", priority=1, cost=2)]
    weights = [draw.choice([1, 1, 1, 40]) for _ in kinds]
    runs = [
        (kind, [b"x" * draw.choice([1] * 30 + [600])])
        for kind in draw.choices(kinds, weights, k=900)
    ]
    pair.both("a", model.Enqueue(runs))
    pair.both("a", model.Limit(model.Scope.GROUP, {"ordered": True}, "g2"))
    jobs, claimed = [], 0
    while jobs or not claimed:
        done = [(job.id, job.attempts, b"r" * draw.choice([0, 1, 1, 600])) for job in jobs]
        exchange = model.Exchange(done, (), True, 0, 20, draw.choice([9, 60, 236]), 99 * SECOND)
        jobs = pair.both("a", exchange).jobs
        claimed += len(jobs)
    pair.states_agree()
    assert claimed == 900
