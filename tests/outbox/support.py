import sqlalchemy as sa

from echomq.tasks import envelope

ONLY_SQLITE = {"argnames": "database", "argvalues": ["sqlite"], "indirect": True}
ONLY_POSTGRES = {"argnames": "database", "argvalues": ["postgresql"], "indirect": True}


def leave(outbox, calls, due=0):
    """Commit rows as a producer does that then dies. Gives the ids of their jobs."""
    with outbox.engine.begin() as connection:

        def insert(values):
            return outbox.storage.insert(connection, [each | {"due": due} for each in values])

        return [handle.id for handle in outbox.write(calls, insert).handles]


def rows_in(outbox):
    with outbox.engine.connect() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(outbox.table))


def taken(app, queue="default"):
    """The first argument of each pending job, in the order in which they are claimed."""
    found = []
    while jobs := app.queue(queue).claim_many(500):
        found += (envelope.read(job.payload, app.codec, None).args[0] for job in jobs)
    return found
