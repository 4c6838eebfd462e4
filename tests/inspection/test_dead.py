import random
from collections import Counter

from echomq.inspection import DeadCounter, dead
from tests.inspection.support import bury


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
