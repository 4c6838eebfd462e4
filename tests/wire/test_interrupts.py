"""An exception from a signal handler reaches the caller, wherever it lands, and harms no other."""

import gc
import itertools
import sys
import threading
import time
from pathlib import Path

import pytest

import echomq
from tests.wire.programs import run_python

KINDS = [KeyboardInterrupt, TimeoutError, OSError, ValueError, RuntimeError, SystemExit, IndexError]
PACKAGE = str(Path(echomq.__file__).parent)

pytestmark = [  # An interrupt can land between making one of these and using it.
    pytest.mark.filterwarnings("ignore:coroutine .* was never awaited"),
    pytest.mark.filterwarnings("ignore:Exception ignored in. <coroutine object"),
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
]


def interrupt_at(step, call):
    """Raise before the call's nth line in the package. False if it has fewer."""
    error, steps, raised = KINDS[step % len(KINDS)]("from a handler"), itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and next(steps) == step:
            raised.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            raise error
        return trace

    caught = None
    gc.disable()  # Python drops what is raised in the finaliser of some earlier object.
    sys.settrace(trace)
    try:
        call()
    except BaseException as seen:
        caught = seen
    finally:
        sys.settrace(None)
        gc.enable()
    assert caught is (error if raised else None), raised
    return bool(raised)


@pytest.mark.parametrize("name", ["enqueue", "enqueue_many", "result", "status", "connect"])
def test_an_interrupt_at_each_line_in_turn_is_raised_and_leaves_nothing_stuck(app, queue, name):
    echo = app.task(lambda *_: None, name="echo")
    finished = echo.enqueue()
    job = queue.claim()
    queue.complete(job.id, job.attempts)
    call = {
        "enqueue": lambda: echo.enqueue(1),
        "enqueue_many": lambda: queue.enqueue_many([b"", b""]),
        "result": lambda: finished.result(5),
        "status": finished.status,
        "connect": lambda: queue.enqueue(b""),
    }[name]
    call()
    for step in itertools.count():
        if name == "connect":
            app.close()
        if not interrupt_at(step, call):
            break
        assert not queue.coalescer._state.get().lock
        payload = b"%d" % step
        assert queue.get(queue.enqueue(payload).id).payload == payload
    assert step > 50


def test_threads_that_share_requests_with_an_interrupted_one_get_one_job_each(proxy, prefix):
    with echomq.connect(proxy.url, prefix=prefix) as bus:
        queue, done, sent, errors = bus.queue(), threading.Event(), {}, []

        def produce(name):
            try:
                for n in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
                    payload = f"{name} {n}".encode()
                    sent[queue.enqueue(payload).id] = payload
            except BaseException as error:
                errors.append(error)

        threads = [threading.Thread(target=produce, args=[name]) for name in "abc"]
        for thread in threads:
            thread.start()
        try:
            for step in [*range(300)] * 2:
                interrupt_at(step, lambda: queue.enqueue(b""))
                time.sleep(0)
        finally:
            done.set()
            for thread in threads:
                thread.join()
        jobs = queue.jobs("pending", limit=1_000_000)
    assert not errors
    assert {job.id: job.payload for job in jobs if job.payload} == sent


def test_real_signals_are_all_raised_and_later_calls_get_their_own_replies(url):
    code = """
        import random, signal, warnings, echomq
        warnings.simplefilter("ignore")
        app = echomq.App()
        queue, echo, chance = app.queue(), app.task(lambda n: n, name="echo"), random.Random(1)
        echo.enqueue(0).status()
        kinds = [KeyboardInterrupt, TimeoutError, OSError, ValueError, Exception, SystemExit]
        def handle(*_):
            raised.append(chance.choice(kinds)("from a handler"))
            raise raised[0]
        signal.signal(signal.SIGALRM, handle)
        for n in range(600):
            raised = []
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3))
                while not raised:
                    queue.enqueue(b"")
            except BaseException as error:
                assert error is raised[0], error
            else:
                raise AssertionError(f"{raised} was swallowed")
            assert queue.get(queue.enqueue(b"%d" % n).id).payload == b"%d" % n
    """
    run_python(code, url)
