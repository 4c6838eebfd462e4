import copy
import dataclasses
import random

import pytest
from msgspec.structs import asdict

from echomq import InvalidId, ids, model
from echomq.model import Admission, QueueState, State, Verdict

NOW = 1_900_000_000


@pytest.fixture
def running():
    """A state, and the one job that is active in it."""
    state, _ = model.enqueue(QueueState(), b"job", now=NOW, keep=60)
    return model.claim(state, now=NOW, lease=10)


def test_three_enqueues_with_a_repeated_id_leave_two_jobs_and_each_completes_once():
    state, first = model.enqueue(QueueState(), b"one", now=NOW)
    state, second = model.enqueue(state, b"two", now=NOW)
    state, again = model.enqueue(state, b"again", now=NOW, id=first.id)
    assert again == (first.id, Admission.DUPLICATE)
    assert len(state.pending) == 2

    state, job = model.claim(state, now=NOW)
    assert (job.id, job.attempts, job.payload) == (first.id, 1, b"one")

    state, verdict = model.complete(state, job.id, job.attempts, now=NOW)
    assert verdict is Verdict.OK
    state, verdict = model.complete(state, job.id, job.attempts, now=NOW)
    assert verdict is Verdict.GONE
    assert list(state.rows) == [second.id]


def test_an_id_is_made_of_now_and_the_queues_number():
    _, receipt = model.enqueue(QueueState("builds", 761), b"", now=NOW + 0.25)
    assert receipt.id == ids.encode(ids.compose(NOW * 1000 + 250, 761, 0))
    with pytest.raises(InvalidId, match="length"):
        model.enqueue(QueueState(), b"", now=NOW, id="JOB1")


def test_enqueue_honours_its_options():
    state, plain = model.enqueue(QueueState(), b"", now=NOW, unique="k", group="g")
    state, urgent = model.enqueue(state, b"", now=NOW, delay=5, priority=1)
    assert model.enqueue(state, b"", now=NOW, unique="k")[1] == (plain.id, Admission.DUPLICATE)
    assert model.claim(state, now=NOW + 4)[1].group == "g"
    assert model.claim(state, now=NOW + 5)[1].id == urgent.id
    assert [model.promote(state, now=NOW + wait)[1] for wait in (4, 5)] == [0, 1]


@pytest.mark.parametrize(
    ("verb", "arguments", "options", "fields"),
    [
        (model.complete, [b"done"], {}, {"state": State.COMPLETED, "result": b"done"}),
        (model.fail, ["bad"], {}, {"state": State.DEAD, "last_error": "bad"}),
        (model.fail, ["bad"], {"retry_in": 0}, {"state": State.PENDING, "failures": 1}),
        (model.fail, ["bad"], {"retry_in": 1}, {"state": State.SCHEDULED, "failures": 1}),
        (model.release, [], {}, {"state": State.PENDING, "failures": 0}),
        (model.release, [], {"delay": 1}, {"state": State.SCHEDULED}),
        (model.progress, [b"half"], {}, {"state": State.ACTIVE, "progress": b"half"}),
        (model.extend, [], {}, {"state": State.ACTIVE}),
    ],
)
def test_a_holders_write_needs_the_token(running, verb, arguments, options, fields):
    state, job = running
    assert verb(state, job.id, 2, *arguments, now=NOW, **options) == (state, Verdict.STALE)
    after, verdict = verb(state, job.id, 1, *arguments, now=NOW, **options)
    assert verdict is Verdict.OK
    assert after != state
    assert fields.items() <= asdict(after.rows[job.id]).items()


def test_a_lease_is_reaped_at_its_deadline_unless_it_is_extended(running):
    state, job = running
    extended, _ = model.extend(state, job.id, 1, now=NOW + 5, lease=10)
    assert [model.reap(state, now=NOW + wait)[1] for wait in (9, 10)] == [0, 1]
    assert [model.reap(extended, now=NOW + wait)[1] for wait in (14, 15)] == [0, 1]


def test_cancel_replay_and_remove_give_their_verdicts(running):
    state, job = running
    assert model.cancel(state, job.id, now=NOW)[1] is Verdict.CANCELLING
    assert model.replay(state, job.id, now=NOW)[1] is Verdict.STALE
    state, _ = model.fail(state, job.id, 1, "bad", now=NOW)
    state, verdict = model.replay(state, job.id, now=NOW)
    assert (verdict, state.rows[job.id].state) == (Verdict.OK, State.PENDING)
    state, verdict = model.remove(state, job.id, now=NOW)
    assert (verdict, len(state.rows)) == (Verdict.OK, 0)
    assert model.cancel(state, job.id, now=NOW)[1] is Verdict.GONE


def test_a_paused_state_starts_nothing_until_it_is_resumed():
    state, receipt = model.enqueue(QueueState(), b"", now=NOW)
    state, _ = model.pause(state, now=NOW)
    assert model.claim(state, now=NOW) == (state, None)
    state, _ = model.resume(state, now=NOW)
    assert model.claim(state, now=NOW)[1].id == receipt.id


def random_step(state, chance, now):
    job = chance.choice([None, *map(state.rows.get, sorted(state.rows))])
    if job is None or chance.random() < 0.3:
        options = {
            "group": chance.choice([None, "a", "b"]),
            "unique": chance.choice([None, None, "k"]),
            **{name: chance.randrange(3) for name in ("priority", "delay", "keep")},
        }
        return model.enqueue(state, chance.randbytes(3), now=now, **options)
    held = (state, job.id, job.attempts)
    steps = [
        *[lambda: model.claim(state, now=now, lease=5)] * 4,
        lambda: model.complete(*held, b"result", now=now),
        lambda: model.fail(*held, "bad", now=now, retry_in=chance.choice([None, 1])),
        lambda: model.release(*held, now=now),
        lambda: model.extend(*held, now=now),
        lambda: model.progress(*held, b"half", now=now),
        lambda: model.cancel(state, job.id, now=now),
        lambda: model.remove(state, job.id, now=now),
        lambda: model.replay(state, job.id, now=now),
    ]
    return chance.choice(steps)()


def test_a_transition_disturbs_no_old_state_and_gives_the_same_answer_when_repeated():
    states, copies, answers = [QueueState()], [], []
    for n in range(300):
        copies.append(copy.deepcopy(states[-1]))
        state, answer = random_step(states[-1], random.Random(n), NOW + n / 10)
        states.append(state)
        answers.append(answer)
    assert states[:-1] == copies
    assert min(states[-1].totals) > 0
    for n, answer in enumerate(answers):
        assert random_step(states[n], random.Random(n), NOW + n / 10) == (states[n + 1], answer)


def test_states_jobs_and_commands_are_frozen(running):
    state, job = running
    with pytest.raises(dataclasses.FrozenInstanceError):
        state.floor = 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        del state.rows
    with pytest.raises(TypeError):
        state.rows[job.id] = None
    for value, field in [(job, "attempts"), (state.own, "paused"), (model.Cap(1), "size")]:
        with pytest.raises(AttributeError):
            setattr(value, field, 0)
