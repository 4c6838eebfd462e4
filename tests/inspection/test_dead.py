import random
from collections import Counter

from echomq import inspection
from echomq.inspection import DeadCounter, Filter, dead
from echomq.model import State
from echomq.queue.dependencies import UNNAMED_CAUSE
from tests.inspection.support import bury, complete_next, kill_next


def test_counts_stay_true_as_jobs_die_and_go(app, clock, monkeypatch):
    monkeypatch.setattr(dead, "_BUCKET", 8)
    monkeypatch.setattr(dead, "_SMALL", 2)
    queues, counter, rng = [app.queue("a"), app.queue("b")], DeadCounter(), random.Random(2)
    for _ in range(60):
        queue = rng.choice(queues)
        bury(queue, rng.choice(["HTTP 503", "HTTP 404", "full"]), rng.randrange(6))
        for job in list(queue.jobs("dead")):
            if rng.random() < 0.05:
                queue.remove(job.id)
        clock.advance(rng.choice([0, 1, 1]))
        if rng.random() < 0.5:
            counter.count(queues, scan=3)
            continue
        found = counter.count(queues)
        truth = Counter((job.last_error, q.name) for q in queues for job in q.jobs("dead"))
        assert {(g.kind, q): n for g in found.groups for q, n in g.queues.items()} == truth
        assert found.scanned == found.total == truth.total()


def test_only_what_has_changed_is_read_again(queue, clock, monkeypatch):
    monkeypatch.setattr(dead, "_BUCKET", 10)
    monkeypatch.setattr(dead, "_SMALL", 2)
    ids = [clock.advance(1) or bury(queue, "boom")[0] for _ in range(50)]
    clock.advance(1)
    counter = DeadCounter()
    assert [counter.count([queue], scan=20).scanned for _ in range(3)] == [20, 40, 50]
    queue.remove(ids[25])
    [group] = counter.count([queue], scan=9).groups
    assert (group.count, group.example) == (49, ids[-1])


def test_a_cause_that_was_replayed_is_neither_counted_nor_matched(app, queue, clock):
    task, counter = app.task(lambda: None, name="task"), DeadCounter()
    causes = [task.prepare(), task.prepare()]
    *_, root = app.enqueue_many([*causes, task.using(queue="roots", after=causes).prepare()])
    first, _ = kill_next(queue, "full"), kill_next(queue, "boom")
    queues = [queue, app.queue("roots")]
    clock.advance(1)

    def chosen(**where):
        [part] = inspection.select(queues, [State.DEAD], Filter(**where))
        return {match.id for match in part.matches}

    def kinds():
        return {group.kind for group in counter.count(queues).groups}

    assert chosen(error="full") == {first, root.id}
    assert kinds() == {"full", "boom", "dependency <id> failed: full"}
    queue.replay(first)
    kill_next(queue, "late")
    assert (chosen(error="full"), chosen(error="late")) == (set(), {first, root.id})
    assert kinds() == {"late", "boom", "dependency <id> failed: late"}
    queue.replay(first)
    complete_next(queue)
    assert chosen(error="full") == chosen(search="full") == set()
    assert kinds() == {"boom", UNNAMED_CAUSE}
    assert chosen(kind=UNNAMED_CAUSE) == {root.id}


def test_an_error_may_look_like_a_cause_and_name_no_job(queue):
    bury(queue, "dependency JOB___________ failed: x")
    assert len(inspection.jobs(queue, "dead", Filter(error="failed")).jobs) == 1
    assert inspection.dead_by_error(queue).kinds == 1


def test_a_word_does_not_match_the_name_of_a_placeholder(queue):
    bury(queue, "no customer ada@example.com at 2030-01-31")
    for error, count in (("email", 0), ("time", 0), ("customer <email>", 1)):
        assert len(inspection.jobs(queue, "dead", Filter(error=error)).jobs) == count
