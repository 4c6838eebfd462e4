"""The real SDK, with its default integrations and a transport that keeps what it is given."""

import asyncio
import itertools
import logging
import os
import signal
import threading

import pytest
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

from echomq import App, Snooze, Worker, current
from echomq.model.tuning import MAX_LOST
from echomq.sentry import instrument


@pytest.fixture
def events():
    events = []

    class Local(Transport):
        def capture_envelope(self, envelope):
            events.extend(filter(None, [envelope.get_event()]))

    logs = LoggingIntegration(event_level=logging.ERROR)  # The default before version 3.
    sentry_sdk.init(transport=Local(), integrations=[logs], auto_enabling_integrations=False)
    yield events
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)


def raised(event):
    return [(each["type"], each["value"]) for each in event["exception"]["values"]]


class Declined(Exception):
    pass


def look_up(card):
    return {}[card]


def test_a_death_is_one_event_with_its_exceptions_frames_and_job(app, drain, events):
    instrument(app)
    instrument(app)

    @app.task(name="charge", queue="billing", group="acme", retries=2, backoff=0)
    def charge(card: str) -> None:
        try:
            look_up(card)
        except KeyError as error:
            raise Declined("no funds:\ntry later") from error

    handle = charge.using(tags={"customer": 7}).enqueue("visa")
    drain()
    [event] = events
    assert raised(event) == [("KeyError", "'visa'"), ("Declined", "no funds:\ntry later")]
    cause, error = event["exception"]["values"]
    assert error["module"] == __name__
    assert [frame["function"] for frame in cause["stacktrace"]["frames"]] == ["charge", "look_up"]
    frame = cause["stacktrace"]["frames"][-1]
    assert (frame["abs_path"], frame["context_line"]) == (__file__, "return {}[card]")
    assert frame["lineno"] == look_up.__code__.co_firstlineno + 1
    assert event["tags"] == {
        "customer": "7",
        "echomq.job": handle.id,
        "echomq.task": "charge",
        "echomq.queue": "billing",
        "echomq.group": "acme",
    }
    assert "args" not in event.get("extra", {})


def test_a_timeout_a_killed_process_and_a_group_of_exceptions(app, drain, events):
    instrument(app)

    @app.task(name="slow", timeout=0.01, retries=0)
    async def slow() -> None:
        await asyncio.sleep(30)

    @app.task(name="crash", executor="process", retries=0)
    def crash() -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    @app.task(name="many", retries=0)
    async def many() -> None:
        async def fail() -> None:
            look_up("x")

        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    app.enqueue_many(task.prepare() for task in (slow, crash, many))
    drain()
    by_task = {event["transaction"]: event for event in events}
    assert len(events) == 3
    assert raised(by_task["slow"])[-1] == ("JobTimeout", "it ran for more than 0.01 s")
    frames = by_task["slow"]["exception"]["values"][0]["stacktrace"]["frames"]
    assert "slow" in [frame["function"] for frame in frames]
    killed = "its process was killed by signal 9 (Killed)"
    assert raised(by_task["crash"]) == [("ProcessDied", killed)]
    member, group = by_task["many"]["exception"]["values"]
    assert (member["type"], group["type"]) == ("KeyError", "ExceptionGroup")
    assert member["stacktrace"]["frames"][-1]["function"] == "look_up"


def test_lost_leases_are_an_event_and_retries_snoozes_and_waits_are_not(echomq_kit, events):
    app = App()
    instrument(app)
    moves = iter([ValueError("again"), Snooze(5), None, None])

    @app.task(name="patient")
    def patient() -> None:
        if error := next(moves):
            raise error
        current().sleep("nap", 60)

    kit = echomq_kit(app)
    handle = patient.enqueue()
    kit.drain(raises=False, skip_waits=True)
    assert (handle.status().state, events) == ("completed", [])
    patient.enqueue()
    for _ in range(MAX_LOST):
        app.queue().claim()
        kit.advance(60)
        app.queue().reap()
    kit.drain()
    assert [*map(raised, events)] == [[("JobFailed", "its worker lost the lease")]]


def test_other_errors_in_the_log_are_still_events(app, drain, events):
    instrument(app)
    app.task(lambda: logging.getLogger("shop").error("odd"), name="logs").enqueue()
    drain()
    assert [event["logentry"]["message"] for event in events] == ["odd"]


def test_the_first_event_is_prepared_alone(app, events):
    instrument(app)
    arrivals, overlaps, second = itertools.count(), [], threading.Event()

    def before_send(event, hint):
        if next(arrivals):
            second.set()
        else:
            overlaps.append(second.wait(0.3))
        return event

    sentry_sdk.get_client().options["before_send"] = before_send

    @app.task(retries=0)
    def charge() -> None:
        raise Declined

    app.enqueue_many([charge.prepare() for _ in range(4)])
    Worker(app, concurrency=4).run(burst=True)
    assert (len(events), overlaps) == (4, [False])
