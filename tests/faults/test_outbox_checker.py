import pytest

from tools.chaos.outbox.checker import check
from tools.chaos.outbox.records import Committed, Findings, Started

FIRST = Started("a", "JOB1", 1)
SOUND = Findings(
    rows=1,
    committed=[Committed("session", 0, 0, "a", "orders", "JOB1")],
    started=[FIRST, FIRST._replace(token=2)],
    completed={"orders": 1, "mail": 0},
    leftovers=[],
    exits=[],
)


def test_a_second_delivery_is_no_second_job():
    assert check(SOUND) == []


@pytest.mark.parametrize(
    ("change", "promise"),
    [
        ({"started": []}, "lost"),
        ({"started": [FIRST, Started("a", "JOB2", 1)]}, "second job"),
        ({"started": [FIRST, FIRST]}, "second job"),
        ({"completed": {"orders": 2}}, "totals"),
        ({"completed": {"orders": 0}}, "totals"),
        ({"started": [Started("a", "JOB2", 1)]}, "handles"),
        ({"started": [FIRST, Started("b", "JOB2", 1)]}, "not committed"),
        ({"rows": 2}, "progress"),
        ({"leftovers": ["1 rows in echomq_outbox"]}, "leftovers"),
        ({"exits": ["worker exited by itself"]}, "survival"),
    ],
)
def test_each_broken_promise_is_found(change, promise):
    assert [violation.promise for violation in check(SOUND._replace(**change))] == [promise]
