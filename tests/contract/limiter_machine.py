"""Simulated workers that take permits and claim, on the model and on a server, with equal replies.

It also keeps its own account of what started and what is running, and holds that to the limits.
"""

import random
from collections import Counter, defaultdict

from echomq import model
from echomq.model import LIMITERS, Answer, Ask, Declaration, Holding, NackKind, Options, Scope
from echomq.model.job import FOREVER, SECOND
from echomq.model.wait_lists import parts_of
from echomq.queue.needs import Need, ask_for, read_needs, write_needs
from tests.contract.machine import GROUPS, NO_LIMITS, QUEUES, ModelAgainstServer

LEASE = 4 * SECOND
DECLARED = [
    Declaration("p", 3, ((6, SECOND),)),
    Declaration("q", None, ((8, SECOND // 2), (20, 4 * SECOND))),
    Declaration("r", 1),
]
KEYS = (None, None, "k", 'é "\n\t')


class Worker:
    """What a worker does about limiters, one step at a time."""

    def __init__(self, machine, queue, name):
        self.machine, self.queue, self.name = machine, queue, name
        self.number = 0
        self.answer, self.unstarted, self.running = Answer(), [], []
        self.reported, self.starts = set(), Counter()

    def permitted(self):
        for permit in self.answer.permits:
            yield from ((parts_of(permit.subqueue)[1], costs) for costs in permit.each_cost())

    def report(self, wanted=()):
        places, reserved = Counter(), Counter()
        waiting = [*self.permitted(), *((job.needs, job.costs) for job in self.unstarted)]
        for need in (need for each in waiting for need in read_needs(*each)):
            places[need.id] += 1
            reserved[need.id] += need.cost
        places.update(need.id for job in self.running for need in read_needs(job.needs, job.costs))
        ids = sorted({*self.reported, *places, *self.starts})
        holdings = [Holding(id, places[id], reserved[id], self.starts[id]) for id in ids]
        asks = [*map(ask_for, wanted)]
        self.number += 1
        holder = self.name, self.number, LEASE, self.queue
        taken = self.machine.take(model.Take(*holder, holdings, asks, *self.machine.terms))
        self.reported, self.starts = {*places, *(id for ask in asks for id in ask.ids)}, Counter()
        if wanted:
            permits = [p.first(n) for p, n in zip(wanted, taken.granted, strict=True) if n]
            self.answer = Answer(permits, taken.refused, (), taken.wakes.stamp)

    def exchange(self, want, prefetch=0, completions=(), nacks=()):
        permits, answer, self.answer = Counter(self.permitted()), self.answer, Answer()
        command = model.Exchange(completions, nacks, True, FOREVER, want, prefetch, LEASE)
        reply = self.machine.both(self.queue, command._replace(answer=answer))
        assert Counter((job.needs, job.costs) for job in reply.jobs if job.needs) <= permits
        self.unstarted += reply.jobs
        self.report(reply.wanted)
        return reply

    def start(self):
        for job in self.unstarted:
            for need in read_needs(job.needs, job.costs):
                self.starts[need.id] += need.cost
                self.machine.started[need.id].append((self.machine.elapsed, need.cost))
        self.running, self.unstarted = self.running + self.unstarted, []

    def finish(self, count, kind=None):
        done, self.running = self.running[:count], self.running[count:]
        if kind:
            self.exchange(1, nacks=[model.Nack(job.id, job.attempts, kind) for job in done])
        else:
            self.exchange(2, completions=[(job.id, job.attempts, b"") for job in done])


class Simulation(ModelAgainstServer):
    """With `is_steady`, nobody changes a limiter or corrects a cost, so its limits must hold."""

    terms = DECLARED, SECOND  # A worker's declarations and grace.

    def __init__(self, server, seed, met, is_steady):
        super().__init__(server, met)
        self.chance, self.is_steady = random.Random(seed), is_steady
        self.workers = [Worker(self, queue, f"w{n}") for n, queue in enumerate("aaab")]
        self.terms = *self.terms, 0, bool(seed % 3)  # Most are paced.
        self.elapsed, self.started = 0, defaultdict(list)

    def take(self, command):
        reply = self.both(LIMITERS, command)
        wakes = reply if isinstance(reply, model.Wakes) else reply.wakes
        for queue, blocker in wakes.waiters:
            self.met["woken"] += 1
            if self.chance.random() < 0.9:  # Else it is lost.
                self.both(queue, model.Reopen([blocker], wakes.stamp))
        if isinstance(reply, model.Taken):
            self.met.update(["refused"] * len(reply.refused) + ["costly"] * len(reply.too_costly))
        return reply

    def wait(self, span):
        """Workers that are alive renew in time."""
        for _ in range(max(span // SECOND, 1)):
            self.now += min(span, SECOND)
            self.elapsed += max(min(span, SECOND), 0)
            for worker in self.workers:
                if worker.reported:
                    worker.report()
                if jobs := worker.running + worker.unstarted:
                    self.both(worker.queue, model.Extend([(j.id, j.attempts) for j in jobs], LEASE))

    def some_id(self):
        return Need(self.chance.choice("pqr"), self.chance.choice(KEYS)).id

    def add_jobs(self):
        pick = self.chance.choice
        names = pick(["p", "p", "q", "r", "pq", "pq", "qr", "pqr", ""])
        needs, costs = write_needs(Need(n, pick(KEYS), pick([1, 1, 1, 2, 5])) for n in names)
        options = Options(
            priority=pick([0, 0, 0, 1, -1]),
            group=pick([None, None, *GROUPS]),
            cost=pick([1, 1, 1, 2, 4]),
            expires_in=pick([0, 0, 0, 0, 2 * SECOND]),
            needs=needs,
            costs=costs,
        )
        queue = pick("aaab")
        self.ids[queue] += self.both(
            queue, model.Enqueue([(options, [b"j"] * pick([1, 2, 6]))])
        ).ids

    def change_queue(self):
        pick = self.chance.choice
        scope = pick([Scope.GROUP] * 4 + [Scope.GROUPS, Scope.QUEUE])
        changes = [{"concurrency": pick([1, 2])}, {"rate": (3, SECOND)}, {"paused": True}]
        changes = [*changes[: 2 if scope is Scope.GROUPS else 3], NO_LIMITS, NO_LIMITS]
        changes += [{"ordered": True}] * (scope is not Scope.QUEUE)
        changes += [{"weight": pick([None, 3])}] * (scope is Scope.GROUP)
        self.both(pick("aaab"), model.Limit(scope, pick(changes), pick(GROUPS)))

    def change_job(self):
        queue = self.chance.choice(QUEUES)
        ids = [self.id(queue, self.chance.randrange(30))]
        commands = [model.Cancel(ids), model.Remove(ids), model.Prioritize(ids, 2)]
        self.both(queue, self.chance.choice(commands))

    def change_limiter(self):
        pick = self.chance.choice
        changes = [{"concurrency": pick([None, 1, 5])}, {"paused": pick([True, False, False])}]
        changes += [{"rates": pick([None, ((4, SECOND),), ((9, SECOND // 4), (30, 9 * SECOND))])}]
        commands = [
            model.ChangeLimiter(self.some_id(), pick(changes)),
            model.ChangeLimiter(self.some_id(), {}, pick([1000, 2 * SECOND])),
            model.Spend(self.some_id(), -3, pick([1, 2**52])),
            model.Spend(
                self.some_id(), pick([-9, -1, 3]), self.now - pick([0, SECOND // 4, SECOND])
            ),
        ]
        self.take(pick(commands))

    def acquire(self):
        name, id = f"o{self.chance.randrange(30)}", self.some_id()
        ask = Ask([id], [[cost := self.chance.choice([1, 3, 7])]], 1, 0, name, name)
        if self.take(model.Take(name, 1, LEASE, "", (), [ask], DECLARED, SECOND, 500)).granted[0]:
            self.started[id].append((self.elapsed, cost))
        elif self.chance.random() < 0.7:  # It goes on waiting.
            return
        self.take(model.Take(name, 2, LEASE, "", [Holding(id, 0, 0)]))

    def step(self):
        pick, worker = self.chance.choice, self.chance.choice(self.workers)
        moves = [
            (4, self.add_jobs),
            (9, lambda: worker.exchange(pick([0, 1, 2, 5]), pick([0, 0, 4]))),
            (3, worker.start),
            (4, lambda: worker.finish(pick([1, 9]), pick([None, None, None, NackKind.RETRY]))),
            (3, lambda: self.wait(pick([1000, 20_000, SECOND // 3, SECOND, 3 * SECOND]))),
            (1, self.change_queue),
            (1, self.change_job),
            (1, self.acquire),
            (0.3, lambda: self.crash(worker)),
            (0.1, lambda: self.wait(-3 * SECOND)),
            (0 if self.is_steady else 2, self.change_limiter),
        ]
        self.chance.choices([move for _, move in moves], [weight for weight, _ in moves])[0]()
        self.check_places()
        if self.met["commands"] % 8 == 0:
            self.both(worker.queue, model.Candidates())

    def crash(self, worker):
        worker.start()
        name = f"w{self.met['commands']} {worker.name[-2:]}"
        self.workers[self.workers.index(worker)] = Worker(self, worker.queue, name)

    def check_places(self):
        jobs = [job for worker in self.workers for job in worker.running + worker.unstarted]
        places = Counter(need.id for job in jobs for need in read_needs(job.needs, job.costs))
        most = {each.name: each.concurrency or FOREVER for each in DECLARED}
        assert not self.is_steady or all(n <= most[id[0]] for id, n in places.items())

    def check_rates(self):
        rates = {each.name: each.rates or () for each in DECLARED}
        for id, starts in self.started.items() if self.is_steady else ():
            for amount, window in rates[id[0]]:
                for first, _ in starts:
                    assert sum(c for time, c in starts if first <= time < first + window) <= amount

    def drain(self):
        """With the limits that it began with, or looser ones, every job has to start."""
        for queue in QUEUES:
            for scope, group in [(Scope.QUEUE, ""), (Scope.GROUPS, "")] + [
                (Scope.GROUP, group) for group in GROUPS
            ]:
                self.both(queue, model.Limit(scope, {"paused": False}, group))
        for id in () if self.is_steady else [Need(n, k).id for n in "pqr" for k in KEYS[1:]]:
            self.take(model.ChangeLimiter(id, {"paused": False, "rates": None}))
        for _ in range(2000):
            if not self.jobs(lambda job: job.state is model.State.PENDING):
                return
            is_busy = False
            for worker in self.workers[-2:]:
                worker.start()
                worker.finish(99)
                is_busy |= bool(worker.exchange(5).jobs)
            for worker in self.workers[:2]:
                self.crash(worker)
            self.wait(0 if is_busy else SECOND)
        raise AssertionError("some jobs never started")

    def run(self, steps):
        try:
            for _ in range(steps):
                self.step()
            for command in (model.ReadLimiters(), model.ReadLimiters(keys_of="q", after="q k")):
                self.both(LIMITERS, command)
            self.both(LIMITERS, model.ReadLimiters(["q", "p k", "new"], [5, 2, 1]))
            self.states_agree()
            for queue in QUEUES:
                self.compare_details(queue)
            self.drain()
            self.check_rates()
        finally:
            self.close()
