import subprocess
import sys

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import echomq
from echomq import Worker, connect
from echomq.prometheus import QueueCollector, instrument
from tests.inspection.support import beat, complete_next, kill_next, limited
from tools.servers import Server


def scrape(registry):
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def registry_of(bus):
    registry = CollectorRegistry()
    registry.register(QueueCollector(bus))
    return registry


def test_a_scrape_gives_depth_age_outcomes_and_workers(app, queue, clock):
    registry = registry_of(app.bus)
    queue.enqueue_many([b"x"] * 6)
    clock.advance(5)
    complete_next(queue, 2)
    kill_next(queue, "boom")
    beat(queue)
    expected = {
        ("echomq_up",): 1,
        ("echomq_jobs", "default", "pending"): 3,
        ("echomq_jobs", "default", "dead"): 1,
        ("echomq_oldest_pending_seconds", "default"): 5,
        ("echomq_outcomes_total", "completed", "default"): 2,
        ("echomq_outcomes_total", "failed", "default"): 1,
        ("echomq_claimed_total", "default"): 3,
        ("echomq_waited_seconds_total", "default"): 15,
        ("echomq_workers", "default"): 1,
        ("echomq_memory_bytes", "steps", "default"): 0,
    }
    assert scrape(registry).items() >= expected.items()
    assert scrape(registry)["echomq_memory_bytes", "dead", "default"] > 200


def test_an_outage_is_a_metric_and_not_an_error():
    with Server() as server, connect(server.url, timeout=0.1) as bus:
        bus.queue().enqueue(b"x")
        server.kill()
        assert scrape(registry_of(bus)) == {("echomq_up",): 0}


def test_histograms_time_each_task_waiting_and_running(app, echo, clock):
    registry = CollectorRegistry()
    instrument(app, registry)
    failing = app.task(lambda: 1 / 0, name="failing", retries=0)
    together = app.batch(size=3, name="together")(lambda items: None)
    echo.using(delay=100).enqueue()
    app.enqueue_many([failing.prepare(), *(together.prepare(n) for n in range(3))])
    clock.advance(107)
    Worker(app).run(burst=True)
    expected = {
        ("echomq_task_waiting_seconds_sum", "default", "shop.echo"): 7,
        ("echomq_task_waiting_seconds_sum", "default", "failing"): 107,
        ("echomq_task_waiting_seconds_count", "default", "together"): 3,
        ("echomq_task_running_seconds_count", "default", "shop.echo"): 1,
        ("echomq_task_running_seconds_count", "default", "failing"): 1,
    }
    assert scrape(registry).items() >= expected.items()


def test_unused_it_is_not_even_imported():
    code = "import sys, echomq.cli, echomq.worker; sys.exit('prometheus_client' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_each_task_is_counted_though_no_handler_saw_it_end(app, echo):
    app.queue().limit(rate="5/s")
    echo.enqueue()
    echo.enqueue().cancel()
    echo.using(cost=6).enqueue()
    echomq.Worker(app).run(burst=True)
    registry = CollectorRegistry()
    registry.register(QueueCollector(app.bus))
    for outcome in ("completed", "cancelled", "dead", "failed"):
        labels = {"queue": "default", "task": "shop.echo", "outcome": outcome}
        assert registry.get_sample_value("echomq_task_outcomes_total", labels) == 1


def test_limiters_have_series_and_their_keys_have_none(app, queue):
    registry, limiter = registry_of(app.bus), app.bus.limiter("api")
    limiter.limit(concurrency=2, rate=["9/min", "500/7d"])
    limited(queue, "api", count=5)
    limited(queue, "typo")
    series = scrape(registry).keys()
    for n in range(20):
        limiter.using(key=n).pause()
        limited(queue, "api", str(n))
    with limiter.using(cost=3).acquire():
        found = scrape(registry)
    expected = {
        ("echomq_limiter_concurrency", "api"): 2,
        ("echomq_limiter_active", "api"): 1,
        ("echomq_limiter_rate_limit", "api", "604800"): 500,
        ("echomq_limiter_rate_used", "api", "60"): 3,
        ("echomq_limiter_keys", "api"): 20,
        ("echomq_limiter_paused", "api"): 0,
        ("echomq_limiter_pending_jobs", "api", "default"): 25,
        ("echomq_limiter_waiting_jobs", "api", "default"): 24,
        ("echomq_limiter_defined", "api"): 1,
        ("echomq_limiter_defined", "typo"): 0,
        ("echomq_startable_jobs", "default"): 1,
    }
    assert found.items() >= expected.items()
    assert found.keys() == series
