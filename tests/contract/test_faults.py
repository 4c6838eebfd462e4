"""A job's failures read back as they were written, though the texts that repeat are stored once."""

import pytest

from echomq import model
from echomq.model.faults import REPEATED
from echomq.model.tuning import MAX_FAULTS
from tests.contract.moves import ENDINGS, MANY, started, traceback_of

LONG = "Refused: " + "the card of order 7 was declined; " * 9
FAILURES = {
    "ordinary": ("Refused: order 7", traceback_of("Refused: order 7")),
    "with a message that the frames hold too": ("KeyError: 7", traceback_of("KeyError: 7")),
    "with no message": ("Refused", traceback_of("Refused")),
    "with a long error": (LONG, traceback_of(LONG)),
    "with a message longer than the error": (LONG, traceback_of(LONG * 9)),
    "with no error": ("", traceback_of("Refused")),
    "with no traceback": (LONG, ""),
    "of another language": ("Error: é", "Error: é\n" + "    at run (/srv/shop.js:1:2)\n" * 40),
    "with the marks for cuts": ("Refused: \x1f", traceback_of("Refused: \x1e \x1f")),
    "like a reference": ("Refused", "(shared traceback AAAAAAAAAAAAAAAA)\nRefused"),
    "like a repeat": (REPEATED, REPEATED),
}


def texts(queue, id):
    return [(fault.error, fault.traceback) for fault in queue.errors(id)]


def fail_with(queue, failures, **options):
    """Gives the id of a new job that has failed so, and is pending."""
    id = queue.enqueue(b"", **options).id
    for error, traceback in failures:
        queue.fail(id, queue.claim().attempts, error, traceback=traceback, retry_in=0)
    return id


@pytest.mark.parametrize("failure", FAILURES.values(), ids=FAILURES)
def test_failures_read_back_whole(queue, stored, failure):
    failures = [failure, failure, FAILURES["ordinary"], failure, failure, failure]
    if failure[0] == REPEATED:
        del failures[2]
    id = fail_with(queue, failures)
    assert texts(queue, id) == failures
    queue.remove(id)
    assert stored() == set()


@pytest.mark.parametrize("end", ENDINGS.values(), ids=ENDINGS)
def test_a_traceback_lasts_as_long_as_any_job_that_has_it(queue, clock, stored, end):
    failures = [(f"Refused: {n}", traceback_of(f"Refused: {n}")) for n in range(2)]
    first = fail_with(queue, failures[:1], keep=5)
    queue.release(first, queue.claim().attempts, delay=1)
    second = started(queue)
    queue.fail(second.id, 1, failures[1][0], traceback=failures[1][1], retry_in=10**6)
    clock.advance(1)
    end(queue, clock, queue.claim())
    queue.purge("dead")
    clock.advance(5)
    assert (queue.claim(), queue.get(first)) == (None, None)
    assert texts(queue, second.id) == failures[1:]
    queue.remove(second.id)
    assert stored() == set()


def test_a_traceback_goes_when_its_last_fault_leaves_the_ring(queue, stored):
    failures = [("Refused", traceback_of("Refused", depth)) for depth in range(10, 25)]
    failures += [("short", "")] * (MAX_FAULTS - 1)
    id = fail_with(queue, failures)
    assert texts(queue, id) == failures[-MAX_FAULTS:]
    assert "sharers" in stored()
    queue.fail(id, queue.claim().attempts, "short")
    assert "sharers" not in stored()
    queue.remove(id)
    assert stored() == set()


def test_the_tracebacks_of_live_jobs_outlast_the_checks_for_unused_ones(bus, clock):
    def run(command):
        return bus.backend.run("jobs", command)

    run(model.Enqueue([(model.Options(), [b""] * MANY)]))
    failure = FAILURES["ordinary"]
    while jobs := run(model.Exchange(want=200, lease=1)).jobs:
        run(
            model.Exchange(
                nacks=[model.Nack(job.id, 1, model.NackKind.DIE, 0, *failure) for job in jobs]
            )
        )
        last = jobs[-1].id
    for _ in range(4):
        clock.advance(10)
        assert not run(model.Exchange()).more
    assert [fault[2:] for fault in run(model.Faults(last))] == [failure]


def test_only_the_first_outcome_with_a_traceback_weighs_it(queue, bus):
    error, traceback = FAILURES["ordinary"]
    weights = []
    for _ in range(2):
        id = fail_with(queue, [(error, traceback)] * 4, keep=60)
        queue.complete(id, queue.claim().attempts)
        weights.append(bus.backend.run("jobs", model.Stats()).kept - sum(weights))
    assert weights[1] < 1200 < len(traceback) - 50 < weights[0] - weights[1] < len(traceback)


def test_a_traceback_passes_from_job_to_job_within_one_command(queue, bus, stored):
    failure = FAILURES["ordinary"]
    fail_with(queue, [failure], keep=0)
    last_to_have_it, *others = queue.claim(), started(queue), started(queue)
    nacks = [model.Nack(job.id, 1, model.NackKind.DIE, 0, *failure) for job in others]
    done = last_to_have_it.id, last_to_have_it.attempts, b""
    bus.backend.run("jobs", model.Exchange([done], nacks))
    assert [texts(queue, job.id) for job in others] == [[failure]] * 2
    first, second = (queue.get(job.id).weight for job in others)
    assert first - second > len(failure[1]) - 50
    queue.purge("dead")
    assert stored() == set()
