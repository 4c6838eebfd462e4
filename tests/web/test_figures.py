"""The overview and the Tasks page, with the CLI and the metrics, against what really ran."""

import asyncio
import json
import time

import msgpack
import pytest
from click.testing import CliRunner
from prometheus_client import CollectorRegistry

import echomq
from echomq import inspection, model
from echomq.cli import main
from echomq.cli.session import Session
from echomq.inspection.overview import Overviews
from echomq.model.job import SECOND
from echomq.model.task_counts import bin_of
from echomq.prometheus import QueueCollector
from echomq.styles import BLOCKING, block
from echomq.web import formats
from echomq.worker.timings import EXACT
from tests.inspection.support import bury, complete_next

NOTHING = "\N{EN DASH}"


@pytest.fixture(autouse=True)
def on_the_hour(clock):
    clock.advance(-clock() % 3600)


@pytest.fixture
def cli(app, monkeypatch):
    """It shares the app's clock."""
    monkeypatch.setattr(Session, "bus", app.bus)

    def cli(*words, code=0):
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in words else result.output

    return cli


@pytest.fixture
def metric(app):
    registry = CollectorRegistry()
    registry.register(QueueCollector(app.bus))
    return lambda name, **labels: registry.get_sample_value(f"echomq_{name}", labels)


def work(app, *queues, **options):
    echomq.Worker(app, queues, **options).run(burst=True)


def drawn(page):
    return [[point[1:] for point in json.loads(text)] for text in page.values("data-points")]


def test_every_figure_is_what_ran_through_an_outage(app, browser, cli, metric, clock):
    ran = []  # The queue, when, for how long the job had been pending, and whether it failed.

    def handle(queue, since, fails):
        ran.append((queue, clock(), clock() - since, fails))
        if fails:
            raise echomq.Fail("no")

    def during(start, end, queues="ab"):
        runs = [run for run in ran if start <= run[1] < end and run[0] in queues]
        failed = sum(run[3] for run in runs)
        wait = sum(run[2] for run in runs) / len(runs) if runs else None
        return (len(runs) - failed) / (end - start), failed / (end - start), wait

    def shown(completed, failed, wait):
        waiting = NOTHING if wait is None else formats.duration(wait)
        return [formats.rate(completed), formats.rate(failed), waiting]

    def check_charts():
        for span, step, count in (("5m", 10, 30), ("1h", 60, 60), ("6h", 300, 72)):
            page, end = browser.open("/", span=span), clock() // step * step
            starts = [end - n * step for n in range(count, 0, -1)]
            expected = zip(*(shown(*during(start, start + step)) for start in starts), strict=True)
            assert [tuple(value for value, _ in chart) for chart in drawn(page)] == [*expected]
            assert page.values("data-value") == shown(*during(clock() // 10 * 10 - 50, clock()))

    task = app.task(name="handle")(handle)
    for tick in range(11):  # The workers are away for two minutes, and again at the end.
        for queue, count in (("a", 40), ("b", 3)):
            calls = [(queue, clock(), n % 10 == 2) for n in range(count)]
            app.enqueue_many([task.using(queue=queue).prepare(*call) for call in calls])
        clock.advance(2 + tick % 3)
        if tick in (0, 1, 2, 7, 8, 9):
            work(app, "a", "b")
        elif tick == 6:  # One queue's worker is back first.
            work(app, "b")
        clock.advance(28 - tick % 3)
        check_charts()
    clock.advance(3)

    page, start = browser.open("/"), clock() // 10 * 10 - 50
    assert "Pending 43 Active 0 Scheduled 0 Blocked 0 Completed 380 Dead 50" in page.text
    assert drawn(page)[0][-1][1] == f"{clock.now:%H}:05:20 to {clock.now:%H}:05:30 UTC"
    top = Overviews(app.bus).take()
    for stats, (name, count, dead) in zip(
        cli("stats", "--json"), (("a", 40, 40), ("b", 3, 10)), strict=True
    ):
        completed, failed, wait = during(start, clock(), name)
        runs = [run for run in ran if run[0] == name]
        assert (
            f"{name} No worker {count} 0 0 0 {dead} {formats.rate(completed)} 33 s 0" in page.text
        )
        assert f"Runs started {len(runs)} " in browser.open("/", queue=name).text
        recent = [stats["recent"][field] for field in ("completed", "failed", "wait")]
        assert recent == pytest.approx([completed, failed, wait])
        assert stats["oldest_age"] == metric("oldest_pending_seconds", queue=name) == 33
        assert stats["counts"]["pending"] == metric("jobs", queue=name, state="pending") == count
        for outcome, total in (("completed", len(runs) - dead), ("failed", dead)):
            counted = metric("outcomes_total", queue=name, outcome=outcome)
            assert stats[f"{outcome}_total"] == counted == total
        for counter, total in (("", len(runs)), ("waited_seconds_", sum(run[2] for run in runs))):
            gross = metric(f"{counter or 'claimed_'}total", queue=name)
            assert gross - metric(f"given_back_{counter}total", queue=name) == pytest.approx(total)
        ends = [clock() // 10 * 10 - n * 10 for n in range(15, -1, -1)]
        assert top.trends[name] == [during(end - 10, end, name)[0] for end in ends]

    [found] = cli("tasks", "--span", "1h", "--json")
    waits = sorted(run[2] for run in ran)
    assert (found["recent"]["completed"], found["recent"]["failed"]) == (380, 50)
    assert found["recent"]["wait_p50"] == pytest.approx(waits[214], rel=0.091)
    assert found["recent"]["wait_p95"] == pytest.approx(waits[408], rel=0.091)


def test_prefetched_jobs_and_snoozes_do_not_distort_starts_or_waits(app, clock):
    @app.task(name="nap")
    def nap(seconds):
        time.sleep(seconds)

    @app.task(name="snooze")
    def snooze(until):
        if clock() < until:
            raise echomq.Snooze(100)

    app.enqueue_many([nap.prepare(seconds) for seconds in [0] * 300 + [0.2] + [0] * 300])
    snooze.enqueue(clock() + 100)
    clock.advance(20)
    work(app, concurrency=1)
    clock.advance(120)
    work(app)
    found = inspection.summary(app.queue("default"))
    assert found.claimed_total > found.started_total == 603
    assert (found.suspended_total, found.started_waited_total) == (1, 603 * 20)
    [task] = inspection.tasks([app.queue("default")], name="nap")
    assert task.recent.wait_p50 == task.recent.wait_p95 == pytest.approx(20, rel=0.091)


def test_samples_of_release_0_1_0_show_a_steady_rate_and_no_work_in_an_outage(app, clock):
    queue = app.queue("default")
    queue.enqueue_many([b"x"] * 60)
    complete_next(queue, 60)
    key, connector = app.bus.backend.target.key("default", "history"), app.bus.backend
    times = [1, 13, 25, 37, 49, 61, 181]
    samples = [[int(clock() + t) * SECOND, 0, [min(t - 1, 60), 0, 0, 0, 0]] for t in times]
    for command in (("DEL", key), ("RPUSH", key, *map(msgpack.packb, samples))):
        block(connector.call(BLOCKING, "default", *command))
    clock.advance(190)
    rates = [each.completed for each in inspection.history(queue, 180)]
    assert rates[:5] == pytest.approx([1] * 5, abs=0.11)
    assert not any(rates[6:])


def test_each_kind_of_task_is_timed_however_it_ends(app):
    @app.task(name="thread")
    def thread():
        time.sleep(0.05)

    @app.task(name="async", timeout=0.05, retries=0)
    async def timed_out():
        await asyncio.Event().wait()

    @app.batch(name="batch", size=3)
    def batch(items):
        time.sleep(0.05)

    app.enqueue_many([thread.prepare(), timed_out.prepare(), *map(batch.prepare, range(3))])
    work(app)
    found = {task.name: task.recent for task in inspection.tasks([app.queue("default")])}
    counts = {name: (rates.completed, rates.failure_rate) for name, rates in found.items()}
    assert counts == {"thread": (1, 0), "async": (0, 1), "batch": (3, 0)}
    assert all(rates.run_p50 > 0.045 for rates in found.values())


def test_under_load_timings_are_a_weighted_sample_that_keeps_a_rare_task(app):
    common, rare = (app.task(name=name)(lambda: None) for name in ("common", "rare"))
    app.enqueue_many([*[common.prepare()] * 5 * EXACT, rare.prepare(), *[common.prepare()] * 99])
    work(app)
    _, found = app.bus.backend.run("default", model.TaskHistory(["common", "rare"], 20 * SECOND))
    counts = [sum(sum(period.runs.values()) for period in periods) for periods in found]
    assert counts == [pytest.approx(5 * EXACT, rel=0.2), 1]


@pytest.fixture
def deploy(app, clock):
    """Five minutes of three tasks. In the last one, one of them fails and another slows down."""
    queue = app.queue("default")
    for period in range(15):
        is_bad = period >= 12
        for name, count, failures, took in (
            ("steady", 40, 2, 0.2),
            ("broken", 10, 5 * is_bad, 0.05),
            ("slowed", 20, 0, 2 if is_bad else 0.1),
        ):
            queue.enqueue_many([b"x"] * count)
            jobs = queue.claim_many(count)
            nacks = [model.Nack(job.id, 1, model.NackKind.DIE) for job in jobs[:failures]]
            done = [(job.id, 1, b"") for job in jobs[failures:]]
            queue.backend.run("default", model.Exchange(done, nacks, tasks=[name] * count))
            timing = model.Timing(name, {bin_of(took * SECOND): count}, {bin_of(SECOND): count})
            queue.backend.run("default", model.Heartbeat("w", 0, timings=[timing]))
        clock.advance(20)


def test_a_bad_deploy_is_traced_to_its_tasks(deploy, browser, cli, metric):
    def order(**query):
        text = browser.open("/tasks", **query).text
        return sorted(("steady", "broken", "slowed"), key=text.index)

    page = browser.open("/tasks")
    assert "broken Failing more default 0.45/s 10% 15 51 ms 51 ms 962 ms 962 ms" in page.text
    assert "slowed Slower default 1/s 0% 0 101 ms 1.9 s" in page.text
    assert "steady default 1.9/s 5% 30" in page.text
    assert "/jobs?task=broken&state=dead" in page.values("href")
    assert order() == ["broken", "slowed", "steady"]
    assert order(sort="throughput") == ["steady", "slowed", "broken"]
    assert order(sort="run-p95") == ["slowed", "steady", "broken"]
    failures = drawn(browser.open("/tasks", task="broken"))[1]
    assert [value for value, _ in failures] == ["0%"] * 12 + ["50%"] * 3

    rows = [line.split() for line in cli("tasks").splitlines()]
    assert rows[1][:9] == ["broken", "135", "0.45", "10%", "15", "51ms", "51ms", "962ms", "962ms"]
    assert cli("tasks", "broken").count("50%") == 3
    assert [task["is_slower"] for task in cli("tasks", "--json")] == [False, True, False]
    p95 = metric("task_recent_run_seconds", queue="default", task="slowed", quantile="0.95")
    assert p95 == pytest.approx(2, rel=0.091)


def test_a_task_with_no_past_has_not_changed(app):
    bury(app.queue("default"), "boom", 9, payload=msgpack.packb(["new", [], {}]))
    [task] = inspection.tasks([app.queue("default")])
    assert (task.recent.failure_rate, task.is_failing_more) == (1, False)


def test_bad_input_is_refused_and_names_are_shown_as_text(app, browser, cli):
    assert "No task has run yet" in browser.open("/tasks").text
    bury(app.queue("default"), "boom", payload=msgpack.packb(["<i>\x1b/?", [], {}]))
    for query in ({}, {"task": "<i>\x1b/?"}):
        assert "<i>\\x1b/?" in browser.open("/tasks", **query).text
    for query, status in (("span", 400), ("sort", 400), ("task", 404), ("queue", 404)):
        assert browser.open("/tasks", **{query: "nope"}).status == status
    assert "no task named nope" in cli("tasks", "nope", code=1)


def test_a_scrape_estimates_memory_again_only_when_it_may_have_changed(app, metric, clock):
    def waiting():
        return metric("memory_bytes", queue="default", part="waiting")

    queue = app.queue("default")
    queue.enqueue_many([b"x"] * 100)
    first = waiting()
    queue.enqueue(b"x")
    assert waiting() == first
    clock.advance(60)
    assert first < waiting() < 1.1 * first
    queue.enqueue_many([b"x"] * 100)
    assert waiting() > 2 * first
