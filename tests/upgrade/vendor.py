"""An app whose new code has gained a named limiter, weights and caps. Both versions can run it."""

import time

from shop import LONG, flag, note, release

import echomq
from echomq import App, Recurring

app = App()
limits, caps = {}, {}
if release() == "new":
    limits, caps = {"limits": app.limiter("api", concurrency=2)}, {"max_pending": 10_000}

    @app.on_outcome("dead", name="mourn", queue="calls", **limits)
    def mourn(outcome):
        note("mourn", outcome.id)


app.limit("plain", concurrency=50, **caps)
app.limit_groups("plain", concurrency=5, **caps)


@app.task(name="call", queue="calls", retries=0, **limits)
def call(n, ballast=""):
    note("call", n, 1)
    time.sleep(0.005)
    note("call", n, -1)
    return n


@app.task(name="echo", queue="plain")
def echo(value):
    return [release(), value]


@app.task(name="linger", queue="calls", retries=0)
def linger():
    note("linger")
    while not flag("go on").exists():
        time.sleep(0.01)
    return release()


@app.task(name="fan_out", queue="plain")
def fan_out():
    return echomq.current().gather("calls", [linger.prepare(), linger.prepare()])


def enqueue(task, options, *arguments):
    return app.tasks[task].using(**options).enqueue(*arguments).id


def backlog(count):
    """Gives the ids of jobs of every kind, whose results are their places."""
    kinds = [{}, {"priority": 3}, {"group": "a"}, {"group": "ordered"}, {"delay": 0.2}]
    app.queue("calls").group("ordered").limit(ordered=True)
    calls = [call.using(**kinds[n % len(kinds)]).prepare(n) for n in range(count - 2)]
    calls += [call.prepare(count - 2, LONG), call.prepare(count - 1, call.prepare(count).output)]
    return [each.enqueue().id for each in calls]


def across():
    """A flow from a queue with no limiter to one with."""
    return call.prepare(1, echo.prepare(1).output).enqueue().id


def schedule(name):
    app.schedule(Recurring(name, call.prepare(name), every=0.2))


def schedule_with_own_limiter():
    """Its task has none."""
    app.schedule(Recurring("own", echo.using(**limits).prepare(0), every=0.2))


def refusals():
    """What each way of writing to `calls` raises."""
    errors = []
    for write in (
        lambda: call.enqueue(0),
        lambda: call.using(priority=1).enqueue(0),
        lambda: call.enqueue(0, LONG),
        lambda: call.prepare(call.prepare(0).output).enqueue(),
        across,
        lambda: schedule("refused"),
        app.queue("calls").claim,
        app.queue("calls").purge,
    ):
        try:
            write()
            errors.append("none")
        except echomq.Misconfigured as error:
            errors.append(str(error))
    return errors
