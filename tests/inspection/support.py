"""Putting a queue into a state by hand, as a worker would."""

import msgpack

from echomq import model
from echomq.model.job import SECOND


def kill_next(queue, error, traceback=""):
    job = queue.claim(lease=30)
    queue.fail(job.id, job.attempts, error, traceback=traceback)
    return job.id


def bury(queue, error, count=1, payload=b"raw", traceback="", **options):
    """Make dead jobs on a queue that has none pending, and give their ids."""
    queue.enqueue_many([payload] * count, **options)
    return [kill_next(queue, error.replace("#", str(n)), traceback) for n in range(count)]


def complete_next(queue, count=1):
    for job in queue.claim_many(count, lease=30):
        queue.complete(job.id, job.attempts)


def beat(queue, id="w1", **info):
    queue.backend.run(queue.name, model.Heartbeat(id, 60 * SECOND, msgpack.packb(info)))
