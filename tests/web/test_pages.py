import json
import re
from decimal import Decimal

import pytest

import echomq
from echomq import model
from echomq.web import Dashboard
from tests.inspection.support import beat, bury
from tests.web.client import OWN, SECTIONS, Browser, Page
from tools.servers import Server


def listed(page):
    return re.findall(r"JOB\w{11}", page.text)


def test_a_queues_page_says_how_many_jobs_could_start(browser, queue):
    queue.limit(concurrency=3)
    queue.enqueue_many([b""] * 50)
    queue.claim()
    text = browser.open("/?queue=default").text
    assert re.search(r"Could start now\s*2 jobs\s*Could use\s*3 worker slots", text)


def test_an_empty_server_says_what_would_be_there_and_stays_empty(browser, app):
    titles = [
        "queues yet",
        "pending jobs",
        "dead jobs",
        "group has",
        "limiters",
        "schedules",
        "workers",
    ]
    for path, title in zip(SECTIONS, titles, strict=True):
        assert f"No {title}" in browser.open(path).text
    assert browser.post("/pause?queue=typo", headers=OWN).status_code == 404
    assert app.bus.queue_names() == []


def test_the_overview_shows_counts_limits_and_a_missing_worker(browser, queue, clock):
    bury(queue, "boom", 2)
    queue.enqueue_many([b""] * 1200)
    queue.limit(concurrency=8, rate="100/s")
    queue.limit_groups(ordered=True)
    clock.advance(90)
    row = "default No worker 1,200 0 0 0 2 0/s 1.5 min 0 8 at once, 100/s; in order per group"
    assert row in browser.open("/").text
    assert "Whole queue 8 at once, 100/s" in browser.open("/", queue="default").text


@pytest.mark.parametrize("name", ["default", "..", "a:b"])
def test_a_queue_is_paused_and_resumed(browser, app, name):
    queue = app.queue(name)
    queue.enqueue(b"")
    paused = browser.press(browser.open("/", queue=name), f"Pause {name}")
    assert queue.claim() is None
    browser.press(paused, f"Resume {name}")
    assert queue.claim()


def test_groups_come_by_backlog_and_one_can_be_paused(browser, queue):
    for group, count in {"small": 1, "a&b=c/d": 3, "middle": 2}.items():
        queue.enqueue_many([b""] * count, group=group)
    page = browser.open("/groups")
    assert [*page.buttons] == ["Pause a&b=c/d", "Pause middle", "Pause small"]
    browser.press(page, "Pause a&b=c/d")
    assert {job.group for job in queue.claim_many(6)} == {"small", "middle"}
    queue.purge()
    assert "Resume a&b=c/d" in browser.open("/groups", group="a&b=c/d").buttons


def test_pages_of_jobs_hold_each_job_once(browser, queue):
    ids = [receipt.id for receipt in queue.enqueue_many([b""] * 120)]
    seen, address = [], "/jobs"
    while address:
        page = browser.open(address)
        seen, address = seen + listed(page), page.next
    assert seen == ids


def test_jobs_are_chosen_by_state_task_and_queue(browser, app, queue):
    add = queue.enqueue(b'["maths.add",[1,2],{}]').id
    later = queue.enqueue(b'["maths.add",[3,4],{}]', delay=60).id
    mail = app.queue("mail").enqueue(b'["send",[],{}]').id
    assert listed(browser.open("/jobs")) == [add, mail]
    assert listed(browser.open("/jobs", task="add")) == [later, add]
    assert listed(browser.open("/jobs", task="add", state="pending")) == [add]
    assert listed(browser.open("/jobs", queue="mail")) == [mail]
    assert listed(browser.open("/jobs", state="scheduled", task="")) == [later]


def test_a_job_is_found_by_its_id_alone(browser, app):
    id = app.queue("far").enqueue(b"the payload", id="JOB0NbAb1xcFCy").id
    assert "the payload" in browser.open("/search", id=f" {id} ").text


@pytest.mark.parametrize(
    ("address", "status", "message"),
    [
        ("/jobs?state=asleep", 400, "must be one of"),
        ("/jobs?cursor=-1", 400, "is not a cursor"),
        ("/?span=1y", 400, "must be one of 5m"),
        ("/dead?queue=typo", 404, "no queue named typo"),
        ("/static/absent.js", 404, "no such page"),
    ],
)
def test_a_bad_address_is_explained(browser, queue, address, status, message):
    queue.enqueue(b"")
    page = browser.open(address)
    assert page.status == status
    assert message in page.text


def test_a_jobs_page_tells_its_story(browser, app):
    @app.task(name="charge", retries=1, backoff=0)
    def charge(amount: Decimal, currency: str):
        job = echomq.current()
        job.step("reserve", lambda: "3 items")
        if job.attempt == 1:
            raise LookupError("no rate")
        return amount * 2

    id = charge.enqueue(Decimal("1.50"), currency="ISK").id
    assert "No worker is serving its queue" in browser.open(f"/jobs/{id}").text
    echomq.Worker(app).run(burst=True)
    text = browser.open(f"/jobs/{id}").text
    assert "Decimal('1.50'), currency='ISK'" in text
    assert 'raise LookupError("no rate")' in text
    assert "reserve step Done '3 items'" in text
    assert "Decimal('3.00')" in text


def test_progress_with_a_total_is_a_bar(browser, app, queue):
    queue.enqueue(b"")
    job = queue.claim()
    queue.progress(job.id, job.attempts, app.codec.encode({"done": 3, "total": 12}))
    assert "25.0%" in browser.open(f"/jobs/{job.id}").values("width")


def test_a_flow_is_drawn_with_each_job_right_of_its_inputs(browser, app):
    add = app.task(name="add")(lambda *numbers: sum(numbers))
    first, second = add.prepare(1), add.using(queue="other").prepare(2)
    middle = add.prepare(first.output)
    handles = app.enqueue_many([first, second, middle, add.prepare(middle.output, second.output)])
    page = browser.open(f"/jobs/{handles[2].id}")
    links = [a["href"][6:20] for _, a in page.elements if a.get("class", "").startswith("node")]
    places = [tuple(map(float, re.findall(r"[\d.]+", at))) for at in page.values("transform")]
    xs = [dict(zip(links, places, strict=True))[handle.id][0] for handle in handles]
    assert xs[0] < xs[2] < xs[3]
    assert xs[1] < xs[3]
    assert (len({*places}), page.values("class").count("edge")) == (4, 3)


def test_a_job_is_replayed_cancelled_and_removed(browser, queue):
    [id] = bury(queue, "boom", keep=60)
    dead = browser.open(f"/jobs/{id}")
    pending = browser.press(dead, f"Replay {id}")
    assert f"{id} is pending again." in pending.text
    again = browser.press(dead, f"Replay {id}")
    assert "was already replayed, and is now pending" in again.text
    cancelled = browser.press(pending, f"Cancel job {id}")
    assert queue.get(id).state == "cancelled"
    assert "Nothing changed" in browser.press(pending, f"Cancel job {id}").text
    assert f"{id} is removed." in browser.press(cancelled, f"Remove {id}").text
    assert queue.get(id) is None


def test_cancelling_a_job_that_is_not_kept_does_not_end_on_an_error(browser, queue):
    id = queue.enqueue(b"").id
    page = browser.press(browser.open(f"/jobs/{id}"), f"Cancel job {id}")
    assert (page.status, queue.counts().cancelled) == (200, 1)


def test_a_stalled_worker_is_marked(browser, queue):
    for host, silent_for in {"well": 1, "ill": 95}.items():
        beat(queue, host, host=host, pid=7, running=3, concurrency=16, silent_for=silent_for)
    text = browser.open("/workers").text
    assert "well pid 7 Healthy default 3 of 16" in text
    assert "ill pid 7 Stalled No claim has got through for 95 s" in text


MARKUP = "</pre>\"'><marquee id=x>\x1b[31m\u202e"


def test_markup_and_escapes_are_shown_as_text(browser, app, queue):
    payload = json.dumps([MARKUP + "\ud800", [MARKUP], {}, {MARKUP: MARKUP}]).encode()
    options = {"payload": payload, "group": MARKUP, "traceback": MARKUP}
    [dead] = bury(queue, MARKUP, unique=MARKUP, **options)
    done = queue.enqueue(MARKUP.encode(), keep=60).id
    queue.complete(done, queue.claim().attempts, MARKUP.encode())
    queue.enqueue(payload, group=MARKUP)
    call = app.task(name=MARKUP)(lambda: None).prepare()
    app.schedule(echomq.Recurring(MARKUP, call, every=60))
    queue.backend.run(queue.name, model.Heartbeat(MARKUP, 60 * 10**6))
    paths = [path for path in SECTIONS[1:] if path != "/limiters"]  # Only keys can be any text.
    shown = [*map(browser.open, [*paths, f"/jobs/{dead}", f"/jobs/{done}"])]
    for page in [*shown, browser.open("/jobs", state="dead", kind=MARKUP, task=MARKUP)]:
        assert "</pre>\"'><marquee id=x>\\x1b[31m\\u202e" in page.text
        assert "x" not in page.values("id")
        assert "\x1b" not in page.response.text


def test_while_the_server_is_down_pages_say_so_without_its_password():
    with Server(password="s3cret/pass") as server, echomq.App(server.url, timeout=0.05) as app:
        server.kill()
        browser = Browser(Dashboard(app, authorize=lambda request: True))
        for page in (browser.open("/"), Page(browser.post("/pause?queue=q", headers=OWN))):
            assert page.status == 503
            assert f"Cannot reach {server.address}" in page.text
            assert "s3cret" not in page.response.text
