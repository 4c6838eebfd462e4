from datetime import timedelta

import pytest

from echomq import App, Backoff, Fail, JobFailed, ReplayRefused, Retry, Snooze, current


@pytest.fixture
def app(url, clock):
    with App(url, clock=clock) as app:
        yield app


@pytest.fixture
def waits(clock, drain):
    """Runs a job to its end, and gives the seconds that it waited between attempts."""

    def run(handle):
        seen = []
        drain()
        while (status := handle.status()).state == "scheduled":
            seen.append((status.since - clock.now).total_seconds())
            clock.advance(seen[-1] + 0.001)
            drain()
        return seen

    return run


def raising(app, *errors, **options):
    """Enqueues a job that raises each error in turn, and then returns its attempt."""
    left = list(errors)

    @app.task(**options)
    def flaky():
        if left:
            raise left.pop(0)
        return current().attempt

    return flaky.enqueue()


def test_by_default_a_job_is_retried_five_times_with_doubling_waits(app, waits):
    handle = raising(app, *(ValueError(n) for n in range(9)))
    for wait, most in zip(waits(handle), [1, 2, 4, 8, 16], strict=True):
        assert 0.75 * most <= wait <= most
    with pytest.raises(JobFailed, match="ValueError: 5") as failure:
        handle.result(0)
    assert "raise left.pop(0)" in failure.value.traceback
    assert "execution.py" not in failure.value.traceback


@pytest.mark.parametrize(
    ("backoff", "expected"),
    [
        (7, [7, 7, 7]),
        (lambda failures: timedelta(minutes=failures), [60, 120, 180]),
        (Backoff(base=2, factor=3, cap=10, jitter=0), [2, 6, 10]),
    ],
)
def test_a_task_chooses_its_backoff(app, waits, backoff, expected):
    handle = raising(app, *[OSError()] * 3, backoff=backoff)
    assert waits(handle) == expected
    assert handle.result(0) == 4


def test_the_millionth_wait_is_the_cap_with_jitter():
    waits = {Backoff()(1_000_000) for _ in range(100)}
    assert len(waits) > 1
    assert all(450 <= wait <= 600 for wait in waits)


def test_a_policy_that_raises_falls_back_to_the_default(app, waits, caplog):
    [wait] = waits(raising(app, OSError(), backoff=lambda _: 1 / 0))
    assert 0.75 <= wait <= 1
    assert "the retry policy of" in caplog.text


@pytest.mark.parametrize("retry_on", [OSError, (KeyError, OSError), lambda error: not error.args])
def test_only_errors_that_pass_the_filter_are_retried(app, waits, retry_on):
    handle = raising(app, TimeoutError(), ValueError("bad"), retry_on=retry_on, backoff=1)
    assert waits(handle) == [1]
    assert (handle.status().state, handle.status().last_error) == ("dead", "ValueError: bad")


@pytest.mark.parametrize("error", [Fail("no user"), ExceptionGroup("tasks", [Fail("no user")])])
def test_fail_ends_a_job_whatever_retries_are_left(app, waits, error):
    handle = raising(app, error)
    assert waits(handle) == []
    assert handle.status().state == "dead"
    assert "no user" in app.queue().errors(handle.id)[0].traceback


def test_retry_sets_its_own_wait_passes_the_filter_and_spends_a_retry(app, waits):
    handle = raising(app, *[Retry("busy", delay=30)] * 3, retries=2, retry_on=KeyError)
    assert waits(handle) == [30, 30]
    assert (handle.status().state, handle.status().last_error) == ("dead", "Retry: busy")


def test_snooze_spends_no_retry(app, waits):
    handle = raising(app, Snooze(60), Snooze(timedelta(hours=1)), retries=0)
    assert waits(handle) == [60, 3600]
    assert handle.result(0) == 1
    assert app.queue().errors(handle.id) == []


def test_a_job_keeps_its_last_ten_failures(app, drain):
    handle = raising(app, *(ValueError(n) for n in range(13)), retries=12, backoff=0)
    drain()
    faults = app.queue().errors(handle.id)
    assert [fault.error for fault in faults] == [f"ValueError: {n}" for n in range(3, 13)]
    assert all("in flaky" in fault.traceback for fault in faults)


def test_a_replay_refills_the_retries_of_a_dead_job(app, drain):
    handle = raising(app, *[OSError()] * 3, retries=1, backoff=0)
    with pytest.raises(ReplayRefused, match="it is not dead"):
        handle.replay()
    drain()
    assert [job.id for job in app.queue().jobs("dead")] == [handle.id]
    handle.replay()
    drain()
    assert handle.result(0) == 2


def test_dead_jobs_are_replayed_by_filter(app, drain):
    errors = {"disk": OSError(), "bug": KeyError(), "network": OSError()}
    handles = [raising(app, error, name=name, retries=0) for name, error in errors.items()]
    drain()
    assert app.queue().replay_all(lambda job: job.last_error == "OSError") == 2
    drain()
    assert [handle.status().state for handle in handles] == ["completed", "dead", "completed"]


def group(*errors):
    return ExceptionGroup("tasks", errors)


@pytest.mark.parametrize(
    ("error", "retry_on", "expected", "ending"),
    [
        (group(ConnectionError()), ConnectionError, [7], "completed"),
        (group(ValueError(), group(ConnectionError())), ConnectionError, [7], "completed"),
        (group(ValueError()), ConnectionError, [], "dead"),
        (group(ValueError()), ExceptionGroup, [7], "completed"),
        (group(OSError(503, "busy")), lambda error: error.errno == 503, [7], "completed"),
        (group(KeyError()), lambda error: not isinstance(error, KeyError), [], "dead"),
        (group(Fail(), Fail()), Exception, [], "dead"),
        (group(OSError(), group(Fail())), Exception, [], "dead"),
        (group(Retry(delay=2), Retry(delay=30), KeyError()), OSError, [30], "completed"),
        (group(Snooze(5), group(Snooze(60))), OSError, [60], "completed"),
        (group(Snooze(5), OSError()), OSError, [7], "completed"),
        (group(Snooze(5), KeyError()), lambda error: not isinstance(error, KeyError), [], "dead"),
    ],
)
def test_an_exception_group_counts_as_what_it_holds(app, waits, error, retry_on, expected, ending):
    handle = raising(app, error, retry_on=retry_on, backoff=7)
    assert waits(handle) == expected
    assert handle.status().state == ending


def test_a_job_that_died_of_a_group_is_described_by_what_the_group_held(app, drain):
    handle = raising(app, group(KeyError("a"), group(KeyError("a"), OSError("down"))), retries=0)
    drain()
    assert handle.status().last_error == "ExceptionGroup: KeyError: 'a'; OSError: down"
