"""Each promise's check, on a sound history and on that history with one fault planted in it."""

import pytest
from msgspec.structs import replace

from echomq import ids
from tools.chaos.checker import check
from tools.chaos.history import (
    Closed,
    Counted,
    Exited,
    Halted,
    Heard,
    Injected,
    Joined,
    Left,
    Nack,
    Refunded,
    Released,
    Sent,
    Started,
    Stored,
    Stuck,
    Suspended,
    Told,
    Took,
    Trimmed,
    Watched,
)
from tools.chaos.rules import CHUNKS, CLOCK_STEP, HOLD, LEASE, RATE_WINDOW, STEADY, TICK
from tools.chaos.timeline import History

BEGAN = 1_900_000_000_000_000
STEP = 1000


def at(step):
    return BEGAN + step * STEP


def id_of(serial):
    """Job `serial` is minted at that step."""
    return ids.encode(ids.compose(at(serial) // 1000, 1, 0))


def started(serial, token, step, **fields):
    return Started(
        id_of(serial), token, at(step), LEASE, began=at(step + 1), serial=serial, **fields
    )


def job(serial, start, end, queue="bulk", group=None, **sent):
    id = id_of(serial)
    return {
        f"sent {serial}": Sent(serial, id=id, called=at(serial), answered=at(serial), **sent),
        f"start {serial}": started(serial, 1, start, queue=queue, group=group),
        f"row {serial}": Stored(id, queue, serial, "completed", 1, at(end), 1, group),
    }


def use(name, costs, start, end, pid=1):
    return {
        f"took {name}": Took(name, pid, costs, at(start), at(start), serial=1),
        f"released {name}": Released(name, at(end)),
    }


def limited():
    """Each limit is reached. A killed worker, a frozen one and a refund each make room."""
    events = use("killed", {"tenant a": 1}, 0, 0, pid=2) | {"released killed": None}
    events |= use("frozen", {"tenant a": 1}, 0, 4000, pid=3) | use("other", {"tenant b": 1}, 0, 9)
    events |= {"kill": Halted(2, at(1500)), "freeze": Halted(3, at(500), at(3900))}
    events |= use("third", {"tenant a": 1}, 1500, 1600) | use("fourth", {"tenant a": 1}, 1500, 1600)
    events |= use("refunded", {"tokens": 40}, 8000, 8001) | use("next", {"tokens": 10}, 8010, 8011)
    events["refund"] = Refunded("refunded", "tokens", 30, at(8005))
    for name, start in (("second window", 8210), ("third window", 8410), ("next second", 9010)):
        events |= use(name, {"tokens": 40}, start, start + 1)
    events |= job(80, 81, 90) | job(81, 85 + HOLD // STEP, 900, "sums", parts=(80,))
    events["told 81"] = Told("sums", "o", "notices", id_of(81), "completed")
    events["closed"] = Closed(id_of(80), 1, "hold", at(85))
    for serial, start in ((90, 93), (91, 95), (92, 95), (93, 95)):
        events |= job(serial, start, 96, "mail", "acme", capped=True)
    events |= job(95, 96, 97, group="family", doomed=True)
    events["sent 95"].group, events["row 95"].state = "family", "cancelled"
    return events


def chunks(*attempts):
    """Each attempt is its number, its token, and the numbers that were heard of it."""
    heard = [(attempt, token, n) for attempt, token, numbers in attempts for n in numbers]
    return tuple((position, *chunk) for position, chunk in enumerate(heard, 1))


WHOLE = range(CHUNKS)
HEARD = chunks((1, 1, range(4)), (3, 3, WHOLE))


def sound():
    events = job(1, 10, 20) | job(2, 10, 5000, failures=1) | job(3, 50, 60, delay=40 * STEP)
    expiry = 10 + LEASE // STEP
    nacks = Nack(1, at(expiry), lost=True), Nack(2, at(3500), raised_by=2)
    events["row 2"] = replace(events["row 2"], token=3, returned_by=3, nacks=nacks)
    events["heard"] = Heard(id_of(2), "completed", HEARD)
    events["retry 2"] = started(2, 2, 3000)
    events["last try 2"] = started(2, 3, 4000, failures=1)
    for serial, start in ((4, 10), (5, 10), (6, 20)):
        events |= job(serial, start, start + 10, "tenants", "acme")
    for serial in range(10, 16):
        start = 20 + (RATE_WINDOW // STEP if serial == 15 else 0)
        events |= job(serial, start, start + 1, "metered", "acme")
    events |= job(20, 30, 40, "ordered", "acme") | job(21, 40, 50, "ordered", "acme")
    events |= job(30, 31, 40, unique="key") | job(40, 41, 50, unique="key")
    events["duplicate"] = Sent(35, "duplicate", id_of(30), unique="key")
    events |= job(50, 60, 70) | job(51, 55, 80, "sums", parts=(50,))
    events["row 51"] = replace(events["row 51"], token=2, returned_by=2)
    events["told"] = events["told again"] = Told("sums", "n", "notices", id_of(51), "completed")
    events["suspended"] = Suspended(id_of(51), 1)
    events["resumed"] = started(51, 2, 70)
    events["joined"] = Joined(id_of(51), 2, (50,))
    for serial in (60, 61, 62):
        events |= job(serial, 70, 80)
        events[f"start {serial}"].tick = BEGAN + serial * TICK
    events |= job(9000, 9000, 9001, "metered", STEADY) | job(9001, 9002, 9003)
    events["start 9001"].tick = BEGAN + 63 * TICK
    events["watched"] = Watched("a fault", at(6000), at(6000), at(12_000), at(13_000))
    events |= {"unknown": Sent(70, "unknown"), "refused": Sent(71, "not written")}
    return events | limited() | {"counted": Counted("tenants", 3)}


def changed(changes):
    events = sound()
    for name, change in changes.items():
        events[name] = replace(events[name], **change) if isinstance(change, dict) else change
    return [event for event in events.values() if event]


def stepped(events, step, moment):
    """The same history, had the server's clock stepped just before `moment`."""

    def shift(event):
        if isinstance(event, Stored):
            event = replace(event, nacks=tuple(map(shift, event.nacks)))
        is_later = isinstance(event, Started | Stored | Nack) and event.at >= moment
        return replace(event, at=event.at + step) if is_later else event

    return [*map(shift, events), Injected("a step", moment - 1, moment - 1, step)]


def complaints(events):
    return [violation.detail for violation in check(History(events))]


def test_a_sound_history_passes():
    assert complaints(changed({})) == []


@pytest.mark.parametrize("step", [CLOCK_STEP, -CLOCK_STEP])
def test_a_sound_history_passes_wherever_the_clock_steps(step):
    for moment in {event.at for event in changed({}) if isinstance(event, Started | Stored)}:
        assert complaints(stepped(changed({}), step, moment)) == []


def test_a_forward_step_may_shorten_a_rates_window_and_a_backward_step_may_not():
    early = {"start 15": {"at": at(120)}, "row 15": {"at": at(121)}}
    assert complaints(stepped(changed(early), CLOCK_STEP, at(100))) == []
    [complaint] = complaints(stepped(changed(early), -CLOCK_STEP, at(100)))
    assert "started more than 5" in complaint


def test_a_schedule_may_count_anew_only_after_a_backward_step():
    anew = {"start 9001": {"tick": BEGAN - CLOCK_STEP}}
    assert complaints(stepped(changed(anew), -CLOCK_STEP, at(6000))) == []
    [complaint] = complaints(stepped(changed(anew), CLOCK_STEP, at(6000)))
    assert "no tick after" in complaint


def test_a_small_server_may_drop_the_outcomes_of_jobs_that_it_counted_as_completed():
    dropped = {name: None for name in sound() if name.startswith("row ")} | {"small": Trimmed()}
    assert complaints(changed(dropped)) == []
    assert complaints(changed(dropped | {"counted": {"completed": 2}})) == [
        "tenants took 2 completions for 3 jobs"
    ]
    assert complaints(changed(dropped | {"start 1": None})) == [
        f"{id_of(1)} was acknowledged and is lost"
    ]


def test_a_start_that_may_have_been_in_an_earlier_window_is_excused():
    assert complaints(changed({"took next": {"began": at(8100)}})) == []
    surely_late = {"took next": {"since": at(8100), "began": at(8100)}}
    assert "tokens (40 in 200 ms) reached 50" in complaints(changed(surely_late))


def test_a_job_may_run_again_once_it_is_stopped_for_the_loss_of_its_place():
    stopped = Released(f"{id_of(51)} 1", at(60), stopped=True)
    assert complaints(changed({"suspended": None, "stopped": stopped})) == []


LOST = Nack(1, at(10 + LEASE // STEP), lost=True)

# What the checker must say, and the events that are changed, added or (with None) taken out.
PLANTED = {
    "acknowledged and is lost": {"row 1": None, "start 1": None},
    "ran and is lost": {"row 1": None, "sent 1": {"answer": "unknown"}},
    "was told: not written": {"sent 1": {"answer": "not written"}},
    "became 2 jobs": {"row 3": {"serial": 1}},
    "is still blocked": {"row 1": {"state": "blocked"}},
    "dead for no reason": {"row 1": {"state": "dead"}},
    "completed and never ran": {"start 1": None},
    "took 4 completions for 3 jobs": {"counted": {"completed": 4}},
    "twice under one token": {"retry 2": {"token": 1}},
    "ran under token 4, and ended under 3": {"last try 2": {"token": 4}},
    "took the result of token 1": {"row 2": {"returned_by": 1}},
    "took the error of token 1": {"row 2": {"nacks": (LOST, Nack(2, at(3500), False, 1))}},
    "ended twice": {"row 1": {"nacks": (LOST,)}},
    "token 2 neither failed nor was lost": {"row 2": {"nacks": (LOST,)}},
    "token 1 neither failed nor was lost": {"suspended": None},
    "while token 2 held it": {"last try 2": {"at": at(3499)}},
    "before its lease ran out": {"start 2": {"at": at(11)}},
    "spent 2 retries, and its handler failed 1": {"last try 2": {"failures": 2}},
    "was taken from a healthy worker, after a fault": {"watched": {"opened": at(2)}},
    "spent an attempt that never ran": {"watched": {"opened": at(2)}, "start 2": None},
    "the schedule stopped for 6.0 s": {"start 9001": {"tick": 0}},
    "the rate stopped for 5.5 s": {"start 9000": {"at": at(11_500), "began": at(11_501)}},
    "enqueues stopped": {"sent 9000": {"answer": "unknown"}, "sent 9001": {"answer": "unknown"}},
    "waited for a drain, after a fault": {"stuck": Stuck("a fault", "waited for a drain")},
    "acme of tenants had 3 jobs active": {"start 6": {"at": at(20) - 1}},
    "tenants had 51 jobs active": {
        key: event for n in range(100, 149) for key, event in job(n, 15, 16, "tenants").items()
    },
    "acme of metered started more than 5": {"start 15": {"at": at(20) + RATE_WINDOW - 1}},
    "acme of ordered ran": job(21, 25, 29, "ordered", "acme"),
    "tenant (2 at once) reached 3": {"kill": {"began": at(1501)}},
    "(2 at once) reached 3": {"freeze": {"ended": at(1400)}},
    "at once) reached 3": {"freeze": {"began": at(501)}},
    "tokens (40 in 200 ms) reached 50": {"refund": {"called": at(8011)}},
    "tokens (120 in 1000 ms) reached 160": {
        "took next second": {"since": at(8999), "began": at(8999)}
    },
    "started 0.50 s after its key's hold": {"closed": {"called": at(186)}},
    "the limiters stopped": {"watched": {"since": at(9010), "until": at(14_500)}},
    "acme of mail had 4 jobs pending": {"start 90": {"at": at(94)}},
    "is in the group None, not in 'family'": {"row 95": {"group": None}},
    "should have been cancelled, and is completed": {"row 95": {"state": "completed"}},
    "was cancelled, and its parent was not": {"sent 95": {"doomed": False}},
    "held the key": {"row 30": {"at": at(41)}},
    "never had its key": {"duplicate": {"id": id_of(1)}},
    "before its delay": {"start 3": {"at": at(42)}},
    "fired twice": {"start 62": {"tick": BEGAN + 61 * TICK}},
    "no tick after": {"start 62": {"tick": BEGAN + 63 * TICK}},
    "only a part of flow": {"row 50": None, "start 50": None, "sent 50": {"answer": "unknown"}},
    "was given the results of (1,)": {"joined": {"parts": (1,)}},
    "before its parts had ended": {"row 50": {"at": at(71)}},
    "missed or repeated a position": {"heard": {"chunks": HEARD[1:]}},
    "got attempt 3 out of order": {"heard": {"chunks": chunks((3, 3, reversed(WHOLE)))}},
    "got attempt 1 out of order": {"heard": {"chunks": chunks((1, 1, [0]), (1, 3, WHOLE))}},
    "went back to an earlier attempt": {"heard": {"chunks": chunks((4, 1, [0]), (3, 3, WHOLE))}},
    "did not get the last chunk": {"heard": {"chunks": HEARD[:-1]}},
    "was told: gone": {"heard": {"ending": "gone"}},
    "sums got 0 notices": {"told": None, "told again": None},
    "sums got 2 notices": {"told again": {"notice": "another"}},
    "deaths got 0 notices": {"sent 1": {"fatal": True}, "row 1": {"state": "dead"}},
    "deaths got 1 notices": {"untrue": Told("deaths", "m", "bulk", id_of(1), "dead")},
    "data was there": {"left": Left("data", "after the outcomes were purged")},
    "uniques was there": {"left": Left("uniques", "at the end")},
    "the tag a=1 of JOB1 was there": {"left": Left("the tag a=1 of JOB1", "with no job")},
    "a worker exited": {"exited": Exited(1)},
}


@pytest.mark.parametrize("complaint", PLANTED)
def test_a_planted_fault_is_found_whether_or_not_the_clock_steps_back(complaint):
    for events in (
        changed(PLANTED[complaint]),
        stepped(changed(PLANTED[complaint]), -CLOCK_STEP, at(15)),
    ):
        assert any(complaint in detail for detail in complaints(events))
