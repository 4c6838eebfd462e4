"""An app that uses only what release 0.1.0 had, so that both versions can run it."""

import json
import os
import sys
import time
from pathlib import Path

import echomq
from echomq import App, Recurring, current

QUEUES = ["main", "children", "limited"]
HOUR = 3600
LONG = "long " * 5000

app = App()
app.limit("limited", concurrency=4, rate="5000/s")
app.limit_groups("limited", ordered=True)


def release():
    return "new" if hasattr(App, "limit_dead") else "old"


def flag(name):
    return Path(os.environ["SHOP_FOLDER"], name)


def note(*words):
    """Each line of the ledger says which version did what."""
    with flag("ledger").open("a") as ledger:
        ledger.write(json.dumps([release(), *words]) + "\n")
    return release()


def decline(order, depth=8):
    if not depth:
        raise ValueError(f"order {order} was declined")
    if depth % 2:  # On two lines, as Python folds frames that repeat.
        return decline(order, depth - 1)
    return decline(order, depth - 1)


@app.task(name="echo", queue="main")
def echo(value):
    return value


@app.task(name="add", queue="children")
def add(a, b):
    return a + b


@app.task(name="in_order", queue="limited")
def in_order(group, n):
    note("in order", group, n)
    return n


@app.task(name="flaky", queue="main", backoff=lambda failures: 0.02)
def flaky(n):
    note("flaky", n)
    return n if current().attempt > 3 else decline(n)


@app.task(name="doomed", queue="main", retries=2, backoff=lambda failures: 0.02)
def doomed(n):
    return n if flag("mended").exists() else decline(n)


@app.task(name="checkout", queue="main")
def checkout(n):
    job = current()
    job.step("reserve", note, "reserve", n)
    job.sleep("pause", 0.1)
    parts = job.gather("parts", [add.prepare(n, 1), add.prepare(n, 2)])
    approval = job.wait_for("approval", HOUR)
    job.step("ship", note, "ship", n)
    return [*parts, approval]


@app.every(1, name="tick", queue="main")
def tick():
    note("tick", current().tick.timestamp())


def entry(handle, result):
    return [handle.id, result]


def populate():
    """Leave jobs in every state, with no worker. Gives each one's id and result, by a label."""
    main, limited = app.queue("main"), app.queue("limited")
    jobs = {
        "completed": entry(echo.enqueue(LONG), LONG),
        "dead": entry(doomed.enqueue(1), 1),
        "dead of a dependency": entry(echo.prepare(doomed.prepare(2).output).enqueue(), 2),
        "awaiting a signal": entry(checkout.enqueue(3), [4, 5, "approved"]),
    }
    for _ in range(8):
        echomq.Worker(app, QUEUES).run(burst=True)
        time.sleep(0.05)
    jobs["awaiting children"] = entry(checkout.enqueue(4), [5, 6, "approved"])
    for _ in range(2):
        echomq.Worker(app, ["main"]).run(burst=True)
        time.sleep(0.15)

    urgent = echo.using(priority=100)
    jobs["retrying"] = entry(urgent.enqueue("retrying"), "retrying")
    job = main.claim()
    main.fail(job.id, job.attempts, "OSError: busy", retry_in=2, traceback=LONG[:3000])
    jobs["active"] = entry(urgent.enqueue("active"), "active")
    main.claim(lease=2)
    jobs["cancelled"] = entry(cancelled := echo.enqueue(0), None)
    cancelled.cancel()
    flow = echo.prepare(add.prepare(add.prepare(1, 2).output, 4).output)
    jobs["flow"] = entry(flow.enqueue(), 7)
    jobs["long payload"] = entry(echo.enqueue(LONG), LONG)
    for label, options in {"delayed": {"delay": 2}, "unique": {"unique": "key"}}.items():
        jobs[label] = entry(echo.using(**options).enqueue(label), label)
    limited.group("paused").pause()
    for group, n in [("acme", 0), ("paused", 0), ("acme", 1), ("acme", 2)]:
        jobs[f"{group} {n}"] = entry(in_order.using(group=group).enqueue(group, n), n)
    app.schedule(Recurring("saved", in_order.prepare("saved", 0), every=1))
    return jobs


def produce(name, first):
    """Enqueue a mix until told to stop. Gives the ids and results, and the ids that are to die."""
    jobs, dying = [], []
    for n in range(first, first + 5000):
        if flag(f"stop {name}").exists():
            break
        jobs += map(entry, app.enqueue_many(echo.prepare(i) for i in range(20)), range(20))
        jobs += [
            entry(echo.enqueue(LONG[: n % 7 * 4000]), LONG[: n % 7 * 4000]),
            entry(flaky.enqueue(n), n),
            entry(in_order.using(group=name).enqueue(name, n), n),
            entry(echo.prepare(add.prepare(flaky.prepare(-n).output, 1).output).enqueue(), 1 - n),
            entry(order := checkout.enqueue(n), [n + 1, n + 2, "approved"]),
        ]
        order.signal("approval", "approved")
        dying.append([doomed.enqueue(n).id, n])
        time.sleep(0.03)
    return jobs, dying


def errors(ids):
    return [app.queue("main").errors(id) for id in ids]


def failure(id):
    try:
        app.handle(id).result(0)
    except echomq.JobFailed as error:
        return error.error


def main(program):
    print(json.dumps(getattr(program, sys.argv[1])(*json.loads(sys.argv[2]))))
