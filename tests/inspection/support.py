"""Putting a queue into a state by hand, as a worker would."""

import msgpack

from echomq import model
from echomq.model.job import SECOND
from echomq.queue.needs import Need, write_needs


def kill_next(queue, error, traceback=""):
    job = queue.claim(lease=30)
    queue.fail(job.id, job.attempts, error, traceback=traceback)
    return job.id


def bury(queue, error, count=1, payload=b"raw", traceback="", **options):
    """Make dead jobs on a queue that has none pending, and give their ids."""
    queue.enqueue_many([payload] * count, **options)
    return [kill_next(queue, error.replace("#", str(n)), traceback) for n in range(count)]


def limited(queue, name, key=None, count=1, cost=1, **options):
    """Enqueue jobs that need one named limiter, and give their ids."""
    needs, costs = write_needs([Need(name, key, cost)])
    run = model.Options(**options, needs=needs, costs=costs), [b"job"] * count
    return queue.backend.run(queue.name, model.Enqueue([run])).ids


def complete_next(queue, count=1):
    for job in queue.claim_many(count, lease=30):
        queue.complete(job.id, job.attempts)


def beat(queue, id="w1", **info):
    queue.backend.run(queue.name, model.Heartbeat(id, 60 * SECOND, msgpack.packb(info)))
