"""A state machine that sends the same commands to the model and to a server, and compares.

Rules read the model's state to aim at the jobs that matter, and do several things in a row where
chance alone would seldom put them in order. `situations.py` lists what a run has to meet.
"""

import secrets
from collections import Counter
from itertools import pairwise

import hypothesis
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from echomq import ids, model
from echomq.backends.memory import Broker
from echomq.backends.valkey.connector import Connector
from echomq.model import LimiterState, NackKind, Options, Page, Scope, Side, State, Wake
from echomq.model.admission import NO_ID
from echomq.model.job import FINISHED, FOREVER, SECOND
from echomq.model.task_counts import TASK_PERIODS
from echomq.model.tuning import MAX_FAULTS, MAX_LOST, OLDEST_READS
from echomq.styles import BLOCKING, block
from tests.contract.moves import traceback_of
from tests.contract.situations import Step, situations_in
from tests.model.invariants import check_invariants

START = 1_800_000_000 * SECOND
QUEUES = ("a", "b")
GROUPS = ("g", "h", "gg", "é\0")
NO_LIMITS = {"concurrency": None, "rate": None, "ordered": None, "paused": False, "held": 0}
NO_LIMITS |= {"max_pending": None}
# What a queue may still hold once it has no jobs, schedules or workers.
LASTING_KEYS = {"meta", "marker", "peers", "sender", "queues", "names"}
LASTING_KEYS |= {"history", "returns", "tasks", "receipts", "forgotten"}


def some(kind, **fields):
    """Unlike `st.builds`, it leaves a named tuple's other fields at their defaults."""
    return st.fixed_dictionaries(fields).map(lambda drawn: kind(**drawn))


queues = st.sampled_from(["a", "a", "a", "b"])
picks = st.integers(0, 30)
groups = st.sampled_from(GROUPS)
bodies = st.sampled_from([b"", b"x", b"\x93\xa1t\xff\0", b"L" * 600, b'["u",' + b"H" * 17_000])
spans = st.sampled_from([0, 0, 1, SECOND, 3 * SECOND])
rates = st.sampled_from([None, (2, SECOND), (5, 3 * SECOND)])
# Ids on either side of those that queue 1 mints at the start, and among them.
own_ids = st.sampled_from(
    [ids.encode(ids.compose(START // 1000 + ms, 1, n)) for ms in (-9, 0, 1000) for n in (0, 2)]
)
tags = st.sampled_from([(("a", "1"),), (("a", "1"), ("é", "")), (("a", "12"),)])
shared_options = {
    "tags": st.just(()) | tags,
    "keep": st.sampled_from([0, 2, 100]),
    "priority": st.sampled_from([0, 0, 0, 1, -1, 10**9]),
    "group": st.none() | groups,
    "cost": st.sampled_from([1, 1, 1, 2, 4]),
    "delay": spans,
    "depth": st.sampled_from([0, 0, 0, 2]),
    "expires_in": st.sampled_from([0, 0, 0, 2 * SECOND]),
    "needs": st.sampled_from(["", "", "", "p", 'p\n["k"]']),
}
keys = st.sampled_from(["k", "l"])
names = st.sampled_from(["né", "n"])
wakes = st.sampled_from([Wake.GATHER | Wake.FAILURE, Wake.GATHER, ~Wake(0), Wake.SIGNAL, 0]).map(
    int
)
# None completes the job.
endings = st.sampled_from([None, NackKind.DIE, None, NackKind.DIE, None, NackKind.RETRY])
errors = st.sampled_from(["E: 1", "E: 2", "E: " + "é" * 60, "E: " + "long " * 200])
failures = st.builds(
    lambda error, depth: (error[:512], traceback_of(error, depth)), errors, st.integers(0, 9)
)
options = st.one_of(
    some(Options, keep=shared_options["keep"]),
    some(Options, keep=shared_options["keep"], tags=tags),
    some(Options, group=groups, priority=shared_options["priority"]),
    some(Options, **shared_options),
    some(Options, **shared_options, id=own_ids),
    some(Options, **shared_options, unique=keys, throttle=spans),
    some(Options, **shared_options, unique=keys, debounce=spans),
)
limits = st.fixed_dictionaries(
    {},
    optional={
        "concurrency": st.sampled_from([None, 1, 2, 5]),
        "rate": rates,
        "ordered": st.sampled_from([None, True, False]),
        "max_pending": st.sampled_from([None, 1000, 2000]),  # Only `fill_caps` reaches a cap.
    },
)
dead_limits = some(
    model.DeadLimit, count=st.sampled_from([None, 0, 1, 3]), age=st.sampled_from([None, 2 * SECOND])
)
schedules = st.lists(
    some(model.Schedule, name=st.sampled_from("xyz"), digest=st.sampled_from("12"), spec=bodies),
    max_size=3,
)
handlers = some(
    model.Handlers,
    handlers=st.lists(
        some(
            model.Handler,
            name=st.sampled_from(["h", "i"]),
            states=st.sets(st.sampled_from(sorted(FINISHED)), min_size=1).map(sorted),
            queue=st.sampled_from(["", "", "a", "b"]),
            tasks=st.sampled_from([(), (), ("t",)]),
            options=st.sampled_from(
                [{}, {"keep": 2, "group": "g"}, {"expires_in": SECOND, "tags": {"n": "1"}}]
            ),
        ),
        max_size=2,
    ),
    tasks=st.just(("u",)),
)


def exists(test):
    """Offer a rule only while some job passes the test."""
    return precondition(lambda machine: machine.jobs(test))


def is_runnable_dependency(job):
    return job.dependants and job.state in (State.SCHEDULED, State.PENDING, State.ACTIVE)


def is_dead_dependency(job):
    return job.dependants and job.state is State.DEAD and not job.stranded


def scan_all(backend, queue, state):
    """Each backend has its own order and cursors, so only a whole scan can be compared."""
    pages = [backend.run(queue, model.Scan(state))]
    while pages[-1].cursor:
        pages.append(backend.run(queue, model.Scan(state, pages[-1].cursor)))
    return {job for page in pages for job in page.jobs}


class ModelAgainstServer(RuleBasedStateMachine):
    def __init__(self, server, met=None):
        super().__init__()
        self.server = server
        self.met = Counter() if met is None else met
        self.now = START
        self.prefix = f"m{secrets.token_hex(6)}"
        self.broker = Broker(clock=lambda: self.now / SECOND)
        self.wire = Connector(self.server.url, prefix=self.prefix, clock=lambda: self.now / SECOND)
        self.ids = {queue: [] for queue in QUEUES}
        self.leases = {queue: [] for queue in QUEUES}
        self.unchecked = set(QUEUES)  # The queues that may have changed since `states_agree`.
        self.versions = {}
        for queue in QUEUES:
            self.both(queue, model.Cap(None))

    def both(self, queue, command):
        before = self.broker.snapshot(queue)
        expected = self.broker.run(queue, command)
        reply = self.wire.run(queue, command)
        assert reply == expected, f"{command}\n model: {expected}\nserver: {reply}"
        self.met["commands"] += 1
        after = self.broker.snapshot(queue)
        if after is not before:
            self.unchecked.add(queue)
            check_invariants(before, expected, after, self.now)
            self.met.update(situations_in(Step(before, command, after, self.now)))
        return expected

    def jobs(self, test):
        """The jobs that pass the test, each with its queue, oldest first."""
        rows = ((q, job) for q in QUEUES for job in self.broker.snapshot(q).rows.values())
        return sorted((row for row in rows if test(row[1])), key=lambda row: (row[1].id, row[0]))

    def job(self, test, pick):
        found = self.jobs(test)
        return found[pick % len(found)]

    def start(self, queue, id):
        """Claim until a job is active, lifting any limit in its way. Gives its lease, if any."""
        for attempt in range(3):
            job = self.broker.snapshot(queue).rows.get(id)
            if job is None or job.state not in (State.SCHEDULED, State.PENDING):
                break
            if job.state is State.SCHEDULED:
                self.both(queue, model.Reschedule(id, job.attempts, 0))
            if attempt:
                self.both(queue, model.Limit(Scope.QUEUE, NO_LIMITS))
            if attempt and job.group:
                self.both(queue, model.Limit(Scope.GROUP, NO_LIMITS, job.group))
            self.exchange(queue, model.Exchange(promote=True, want=4**attempt, lease=5 * SECOND))
        job = self.broker.snapshot(queue).rows.get(id)
        return (id, job.attempts) if job and job.state is State.ACTIVE else None

    def start_new(self, queue, group=None, unique=None):
        options = Options(100, 10**9, group, unique=unique)
        [id] = self.both(queue, model.Enqueue([(options, [b"new"])])).ids
        self.ids[queue].append(id)
        return self.start(queue, id)

    def run_to_end(self, queue, id, ending):
        if lease := self.start(queue, id):
            done, nacks = ([], [model.Nack(*lease, ending)]) if ending else ([(*lease, b"r")], [])
            self.exchange(queue, model.Exchange(done, nacks))
            self.relay(queue, True, [])

    def id(self, queue, pick):
        known = self.ids[queue]
        return known[-1 - pick % len(known)] if known else "JOB00000000000"

    def lease(self, queue, pick):
        """Mostly one that is held, else one that once was."""
        state = self.broker.snapshot(queue)
        held = [(id, state.rows[id].attempts) for _, id in state.active.order]
        choices = (held if pick % 5 else self.leases[queue]) or [(self.id(queue, pick), 0)]
        return choices[pick % len(choices)]

    @rule(
        span=st.sampled_from(
            [1, 1000, SECOND, SECOND, 2 * SECOND, 10 * SECOND, -SECOND, -9 * SECOND]
        )
    )
    def pass_time(self, span):
        self.now += span
        self.unchecked.update(QUEUES)

    @rule(
        queue=queues,
        runs=st.lists(
            st.tuples(options, st.lists(bodies, min_size=1, max_size=4)), min_size=1, max_size=4
        ),
    )
    def enqueue(self, queue, runs):
        self.ids[queue] += self.both(queue, model.Enqueue(runs)).ids

    @rule(
        queue=queues,
        want=st.integers(0, 6),
        prefetch=st.sampled_from([0, 0, 3]),
        reap=st.sampled_from([0, START + 3 * SECOND, FOREVER]),
    )
    def claim(self, queue, want, prefetch, reap):
        self.exchange(
            queue, model.Exchange((), (), True, reap, want, prefetch, 2 * SECOND, 500, want > 3)
        )

    def exchange(self, queue, command):
        """A claim is granted all the permits that it asks for. `limiter_machine` has refusals."""
        reply = self.both(queue, command._replace(answer=model.Answer()))
        self.leases[queue] += [(job.id, job.attempts) for job in reply.jobs]
        if reply.wanted:
            answer = model.Answer(reply.wanted)
            reply = self.both(
                queue, command._replace(completions=(), nacks=(), tasks=(), answer=answer)
            )
            self.leases[queue] += [(job.id, job.attempts) for job in reply.jobs]
        return reply

    @rule(
        queue=queues,
        done=st.lists(st.tuples(picks, bodies), max_size=4),
        nacks=st.lists(
            st.tuples(picks, st.sampled_from(NackKind), spans, st.booleans()), max_size=2
        ),
        want=st.integers(0, 3),
        wake_on=wakes,
    )
    def settle_and_claim(self, queue, done, nacks, want, wake_on):
        leases = [(*self.lease(queue, pick), result) for pick, result in done]
        completions = list({lease[0]: lease for lease in leases}.values())
        nacks = [
            model.Nack(*self.lease(queue, pick), kind, delay, "né", "trace", tolerant, wake_on)
            for pick, kind, delay, tolerant in nacks
        ]
        tasks = [("t", "u", "")[ord(each[0][-1]) % (want or 1)] for each in (*completions, *nacks)]
        command = model.Exchange(completions, nacks, want > 0, 0, want, 0, SECOND, tasks=tasks)
        self.exchange(queue, command._replace(worker=want % 3 << 30))

    @rule(queue=queues, declared=handlers, app=st.sampled_from([None, "p", "q"]), ending=endings)
    def declare_handlers(self, queue, declared, app, ending):
        if app:
            fields = {"version": f"h{self.met['commands']}", "app": app, "identity": b"i"}
            self.both(queue, model.Heartbeat("h", SECOND, **fields, handlers=declared))
        else:
            self.both(queue, model.OfferHandlers(declared))
        if lease := self.start_new(queue):
            self.run_to_end(queue, lease[0], ending)

    @rule(queue=queues, pick=picks, value=bodies, name=names)
    def write_as_holder(self, queue, pick, value, name):
        self.both(queue, model.Extend([self.lease(queue, pick)], 3 * SECOND, pick % 3))
        leases = [self.lease(queue, pick + n) for n in range(1, 2 + pick % 3)]
        self.both(queue, model.SaveProgress([model.Progress(*each, value) for each in leases]))
        records = [model.Record(*each, name, value, pick > 15) for each in leases]
        self.both(queue, model.SaveRecords(records))

    @rule(
        queue=queues,
        writes=st.lists(st.tuples(names, bodies, st.booleans()), min_size=3, max_size=5),
    )
    def write_records(self, queue, writes):
        if lease := self.start_new(queue):
            for some in (writes[:1], writes[1:]):
                self.both(queue, model.SaveRecords([model.Record(*lease, *each) for each in some]))
            self.both(queue, model.Records(lease[0]))

    @rule(
        queue=queues,
        group=st.none() | groups,
        times=st.sampled_from([1, MAX_LOST]),
        cancel=st.booleans(),
    )
    def lose_leases(self, queue, group, times, cancel):
        lease = self.start_new(queue, group)
        if lease and cancel:
            self.both(queue, model.Cancel(lease[:1]))
        for _ in range(times):
            if lease:
                self.both(queue, model.Extend([lease], 1))
                self.pass_time(1)
                self.exchange(queue, model.Exchange(reap=FOREVER))
                lease = self.start(queue, lease[0])

    @rule(
        queue=queues,
        texts=st.lists(failures, min_size=1, max_size=3),
        repeats=st.sampled_from([1, 2, 2, MAX_FAULTS]),
        ending=endings,
    )
    def fail_with_tracebacks(self, queue, texts, repeats, ending):
        if not (lease := self.start_new(queue)):
            return
        for text in [*texts, *texts[-1:] * (repeats - 1)]:
            if held := self.start(queue, lease[0]):
                nack = model.Nack(*held, NackKind.RETRY, 0, *text)
                self.exchange(queue, model.Exchange(nacks=[nack]))
        self.both(queue, model.Faults(lease[0]))
        self.run_to_end(queue, lease[0], ending)

    @rule(
        queue=queues,
        kind=st.sampled_from([model.Cancel, model.Remove, model.Replay]),
        chosen=st.lists(picks, max_size=3),
    )
    def cancel_remove_or_replay(self, queue, kind, chosen):
        self.both(queue, kind([self.id(queue, pick) for pick in chosen]))

    @rule(
        queue=queues,
        kind=st.sampled_from([model.Cancel, model.Remove]),
        chosen=st.lists(picks, max_size=3),
        states=st.lists(st.sampled_from(State), max_size=3),
        token=st.integers(0, 2),
    )
    def change_what_was_seen(self, queue, kind, chosen, states, token):
        ids = [self.id(queue, pick) for pick in chosen]
        self.both(queue, model.Replay(ids, token))
        self.both(queue, kind(ids, states))

    @rule(queue=queues, chosen=st.lists(picks, max_size=3), priority=shared_options["priority"])
    def prioritize(self, queue, chosen, priority):
        self.both(queue, model.Prioritize([self.id(queue, pick) for pick in chosen], priority))

    @rule(queue=queues, limit=dead_limits, deaths=st.integers(0, 2), lift=st.booleans())
    def limit_the_dead(self, queue, limit, deaths, lift):
        self.both(queue, model.Limit(Scope.DEAD, limit._asdict()))
        for _ in range(deaths):
            if lease := self.start_new(queue):
                self.run_to_end(queue, lease[0], NackKind.DIE)
            self.pass_time(SECOND)
        self.exchange(queue, model.Exchange())
        if lift:
            self.both(queue, model.Limit(Scope.DEAD, {"count": None, "age": None}))

    @rule(
        queue=queues,
        keep=st.sampled_from([0, 100]),
        parts=st.lists(
            st.tuples(st.sampled_from(model.Channel), st.sampled_from([0, 0, 0, -2, 1]), bodies),
            min_size=2,
            max_size=6,
        ),
        pick=picks,
        ending=endings,
    )
    def append(self, queue, keep, parts, pick, ending):
        self.enqueue(queue, [(Options(keep, 10**9), [b"new"])])
        id = self.ids[queue][-1]
        if not (lease := self.start(queue, id)):
            return
        for channel, error, data in parts:
            length = self.broker.snapshot(queue).rows[id].extent(channel).length
            part = model.Part(*lease, channel, max(length + error, 0), 2, data)
            self.both(queue, model.Append([part, model.Part(*self.lease(queue, pick), *part[2:])]))
        self.run_to_end(queue, id, ending)
        for channel in model.Channel:
            self.both(queue, model.Read(id, channel, pick % 6))

    @rule(queue=queues)
    def replay_the_dead(self, queue):
        self.both(queue, model.Replay([id for _, id in self.broker.snapshot(queue).dead.order]))

    @rule(queue=queues, pick=picks, value=bodies, delay=spans)
    def signal_and_reschedule(self, queue, pick, value, delay):
        self.both(queue, model.Signal(self.lease(queue, pick * 5)[0], "né" * (pick % 2 + 1), value))
        self.both(queue, model.Reschedule(*self.lease(queue, pick * 5), delay))

    @rule(
        queue=queues,
        timeout=spans,
        wake_on=st.sampled_from([int(Wake.SIGNAL), 0]),
        early=st.lists(names, max_size=1),
        late=st.lists(names, min_size=1, max_size=2),
    )
    def wait_for_a_signal(self, queue, timeout, wake_on, early, late):
        if lease := self.start_new(queue):
            for name in early:
                self.both(queue, model.Signal(lease[0], name, b"early"))
            nack = model.Nack(*lease, NackKind.AWAIT, timeout, "n", "", False, wake_on, late[:2])
            self.exchange(queue, model.Exchange(nacks=[nack]))
            for name in late:
                self.both(queue, model.Signal(lease[0], name, b"late"))

    @rule(
        queue=queues,
        group=groups,
        kind=st.sampled_from([NackKind.RELEASE, NackKind.DEFER]),
        delay=st.sampled_from([0, SECOND]),
        span=st.sampled_from([1, 25, 400]),
        ttl=st.sampled_from([0, SECOND]),
    )
    def give_back_and_report_timings(self, queue, group, kind, delay, span, ttl):
        if lease := self.start_new(queue, group):
            nack = model.Nack(*lease, kind, delay, waited=span * 1500)
            self.exchange(queue, model.Exchange(nacks=[nack]))
        timings = [model.Timing("a", {2: 1, 40: span}, {3: span}), model.Timing("b", {}, {})]
        self.both(queue, model.Heartbeat("timer", ttl, timings=timings))
        self.pass_time(span * SECOND)

    @rule(queue=queues, key=keys, delays=st.lists(spans, min_size=2, max_size=3))
    def debounce(self, queue, key, delays):
        for delay in delays:
            self.enqueue(queue, [(Options(delay=delay, unique=key, debounce=2 * SECOND), [b"d"])])

    @rule(
        queue=queues,
        group=st.sampled_from([*GROUPS, None]),
        costs=st.lists(st.sampled_from([3, 2, 1, 6]), min_size=2, max_size=4),
    )
    def use_up_a_rate(self, queue, group, costs):
        scope = Scope.GROUP if group else Scope.QUEUE
        self.both(queue, model.Limit(scope, {**NO_LIMITS, "rate": (4, SECOND)}, group or ""))
        self.enqueue(queue, [(Options(0, 10**9, group, cost), [b"x"]) for cost in costs])
        for span in (SECOND // 2, SECOND // 2, 1000):
            self.claim(queue, 6, 0, 0)
            self.pass_time(span)

    @rule(queue=queues, group=groups, kind=st.sampled_from(NackKind), delay=spans)
    def nack_in_an_ordered_group(self, queue, group, kind, delay):
        self.both(queue, model.Limit(Scope.GROUP, {"ordered": True}, group))
        if lease := self.start_new(queue, group):
            self.enqueue(queue, [(Options(group=group), [b"next"])])
            self.exchange(queue, model.Exchange(nacks=[model.Nack(*lease, kind, delay, "n")]))
            self.claim(queue, 6, 0, 0)

    @rule(queue=queues, how=st.sampled_from(model.Ending), times=st.sampled_from([1, 11]))
    def release_with_a_reason(self, queue, how, times):
        lease = self.start_new(queue)
        for _ in range(times):
            if lease:
                nack = model.Nack(*lease, NackKind.RELEASE, 0, how)
                self.exchange(queue, model.Exchange(nacks=[nack]))
                lease = self.start(queue, lease[0])

    @rule(queue=queues, kind=st.sampled_from([None, *NackKind]))
    def cancel_a_running_job(self, queue, kind):
        if lease := self.start_new(queue):
            self.both(queue, model.Cancel(lease[:1]))
            self.both(queue, model.Extend([lease], SECOND))
            self.run_to_end(queue, lease[0], kind)
            self.admit(queue, [(queue, self.new_member(queue))], lease)  # Too late to adopt.

    @rule(queue=queues, key=keys, by_child=st.booleans(), taken=st.booleans())
    def revive_a_unique_job(self, queue, key, by_child, taken):
        if not (lease := self.start_new(queue, unique=key)):
            return
        failing = lease[0]
        if by_child:
            child = self.new_member(queue)
            self.admit(queue, [(queue, child)], lease)
            self.exchange(queue, model.Exchange(nacks=[model.Nack(*lease, NackKind.JOIN)]))
            failing = child.id
        self.run_to_end(queue, failing, NackKind.DIE)
        if taken:
            self.enqueue(queue, [(Options(unique=key), [b"other"])])
        self.both(queue, model.Replay([failing]))

    @rule(queue=queues, payloads=st.lists(bodies, min_size=1, max_size=3), expires_in=spans)
    def prefetch(self, queue, payloads, expires_in):
        self.enqueue(queue, [(Options(), payloads)])
        self.enqueue(queue, [(Options(expires_in=expires_in), [b"x"])])
        self.claim(queue, 1, 30, 0)

    @rule(
        queue=queues,
        scope=st.sampled_from([Scope.QUEUE, Scope.GROUPS, Scope.GROUP]),
        changes=limits,
        group=groups,
    )
    def limit(self, queue, scope, changes, group):
        if scope is Scope.QUEUE:
            changes.pop("ordered", None)
        self.both(queue, model.Limit(scope, changes, group))

    @rule(
        queue=queues,
        group=groups,
        caps=st.tuples(*[st.sampled_from([None, 1, 2, 4])] * 3),
        runs=st.lists(st.tuples(options, st.lists(bodies, min_size=1, max_size=3)), max_size=2),
        when_full=st.sampled_from(model.WhenFull),
        amount=st.integers(1, 5),
    )
    def fill_caps(self, queue, group, caps, runs, when_full, amount):
        scopes = Scope.QUEUE, Scope.GROUPS, Scope.GROUP
        own = caps[0] and caps[0] + self.both(queue, model.Stats()).sizes[State.PENDING]
        for scope, cap in zip(scopes, (own, *caps[1:]), strict=True):
            self.both(queue, model.Limit(scope, {"max_pending": cap}, group))
        needs, grouped = [(None, amount), (group, amount)], Options(group=group)
        self.both(queue, model.Room(*needs[amount % 2]))
        gate, *ids = self.both(queue, model.Mint(4))
        members = [model.Member(id, grouped, b"m") for id in ids]
        self.both(queue, model.Gate(gate, [Page(queue, (ids[0],))], SECOND))
        self.both(queue, model.Stage(queue, self.now, members[:1], needs))
        for sent in (runs, [(grouped, [b"g"] * 2)], [(Options(), [b"p"] * amount)]):
            ids += filter(NO_ID.__ne__, self.both(queue, model.Enqueue(sent, when_full)).ids)
        self.both(queue, model.Commit(gate, needs=needs))
        writes = [model.Write(member.id, member) for member in members[1:]]
        self.both(queue, model.WriteOnce(self.both(queue, model.Forget([])), writes))
        self.ids[queue] += ids
        for scope in scopes:
            self.both(queue, model.Limit(scope, {"max_pending": None}, group))

    @rule(queue=queues, group=groups, weight=st.sampled_from([None, 1, 2, 3, 1000]), jobs=picks)
    def weigh_and_start(self, queue, group, weight, jobs):
        self.both(queue, model.Limit(Scope.GROUP, {"weight": weight}, group))
        self.enqueue(queue, [(Options(group=each), [b"new"] * 4) for each in (group, "light")])
        for _ in range(jobs % 6):
            self.exchange(queue, model.Exchange(want=1, lease=SECOND))

    @rule(
        queue=queues,
        scope=st.sampled_from([Scope.QUEUE, Scope.GROUP, Scope.GROUP]),
        paused=st.sampled_from([False, False, True]),
        group=groups,
        hold=spans,
        cap=st.sampled_from([None, 700]),
    )
    def pause_hold_and_cap(self, queue, scope, paused, group, hold, cap):
        self.both(queue, model.Limit(scope, {"paused": paused}, group, hold))
        self.both(queue, model.Cap(cap))

    @rule(
        queue=queues, size=st.sampled_from([0, 700, 20_000]), is_share=st.booleans(), result=bodies
    )
    def trim_and_keep_more(self, queue, size, is_share, result):
        self.both(queue, model.Trim(size, is_share))
        if lease := self.start_new(queue):
            self.exchange(queue, model.Exchange([(*lease, result)]))

    @rule(queue=queues, asks=st.lists(st.tuples(picks, st.integers(0, 2)), min_size=2, max_size=3))
    def wait_for_room(self, queue, asks):
        for pick, progress in asks:
            self.both(queue, model.Lead(*self.lease(queue, pick), progress))
            self.both(
                queue,
                model.Stall(*self.lease(queue, pick), progress > 0, "b g" if pick % 2 else None),
            )

    @rule(
        nodes=st.lists(
            st.tuples(queues, some(Options, **shared_options), st.sets(picks, max_size=2)),
            min_size=1,
            max_size=4,
        ),
        tolerant=st.booleans(),
        ending=st.sampled_from(["commit", "commit", "adopt", "abort", "abandon"]),
        pick=picks,
    )
    def flow(self, nodes, tolerant, ending, pick):
        home = nodes[-1][0]
        pages = [Page(queue, tuple(self.both(queue, model.Mint(1)))) for queue, *_ in nodes]
        parents = [sorted({p % n for p in node[2] if n}) for n, node in enumerate(nodes)]
        [gate] = self.both(home, model.Mint(1))
        holder = self.lease(home, pick) if ending == "adopt" else None
        self.both(home, model.Gate(gate, pages, 2 * SECOND))
        for n, (queue, options, _) in enumerate(nodes):
            dependants = [page for page, of in zip(pages, parents, strict=True) if n in of]
            if holder and n == len(nodes) - 1:
                dependants.append(Page(home, (holder[0],), gate))
            links = [pages[p] for p in parents[n]], dependants
            member = model.Member(pages[n].ids[0], options, b"m", *links, tolerant)
            parts = [member._replace(parents=()), member._replace(payload=None, dependants=())]
            self.both(queue, model.Stage(home, self.now, parts if pick % 2 else [member]))
            self.ids[queue] += pages[n].ids
        if ending == "abandon":  # As a slow producer would: too late, or for a member that is gone.
            self.both(queue, model.Stage(home, self.now - 1, [member]))
            self.both(queue, model.Stage(home, self.now, [model.Member(gate, options, None)]))
        else:
            adoption = holder and model.Adoption(*holder, pages[-1:], gate, b"children")
            self.both(home, model.Commit(gate, ending == "abort", adoption))

    @rule(
        queue=queues,
        jobs=st.lists(st.tuples(picks, own_ids, options), max_size=3),
        mark=st.sampled_from([None, None, None, 0, -1, FOREVER]),
        forget=st.lists(picks, max_size=2),
    )
    def write_once(self, queue, jobs, mark, forget):
        latest = self.both(queue, model.Forget([f"r{n}" for n in forget], "sé"[: len(jobs)]))
        self.both(queue, model.Senders())
        writes = [model.Write(f"r{n}", model.Member(id, each, b"o")) for n, id, each in jobs]
        reply = self.both(queue, model.WriteOnce(latest if mark is None else mark, writes))
        self.ids[queue] += [id for _, id, _ in jobs] + [id for id, _ in reply.unusual.values()]

    @rule(homes=st.tuples(queues, queues), id=own_ids, options=some(Options, **shared_options))
    def flow_once(self, homes, id, options):
        def twice(queue, writes=(), opens=()):
            command = model.WriteOnce(self.both(queue, model.Forget([])), writes, opens)
            return [self.both(queue, command) for _ in "12"][-1]

        key, pages = f"f{len(self.ids['a'])}.{len(self.ids['b'])}", []
        for n, queue in enumerate(homes):
            reply = twice(queue, [model.Write(f"{key}.{n}", model.Member(id, options, b"m"), True)])
            pages.append(Page(queue, (reply.unusual.get(0, [id])[0],)))
            self.ids[queue] += pages[n].ids
        for n, page in enumerate(pages):
            member = model.Member(*page.ids, options, None, pages[:n], pages[n + 1 :])
            twice(page.queue, [model.Write(f"{key}.{n}.0", member)])
        for page in pages:
            twice(page.queue, opens=page.ids)

    def admit(self, home, members, adopter=None):
        """Admit (queue, member) pairs as one flow, or as the children of a lease's job."""
        [gate] = self.both(home, model.Mint(1))
        by_queue = {queue: tuple(m.id for q, m in members if q == queue) for queue in QUEUES}
        pages = [Page(queue, ids) for queue, ids in by_queue.items() if ids]
        self.both(home, model.Gate(gate, pages, SECOND))
        for queue, member in members:
            if adopter:
                member = member._replace(dependants=[Page(home, adopter[:1], gate)])
            self.both(queue, model.Stage(home, self.now, [member]))
            self.ids[queue].append(member.id)
        adoption = adopter and model.Adoption(*adopter, pages, gate, b"children")
        self.both(home, model.Commit(gate, False, adoption))
        self.relay(home, True, [])

    def new_member(self, queue):
        return model.Member(self.both(queue, model.Mint(1))[0], Options(2, 10**9), b"m")

    @rule(
        chain=st.lists(st.tuples(queues, st.booleans()), min_size=2, max_size=3),
        first=endings,
        replay=st.booleans(),
    )
    def run_a_chain(self, chain, first, replay):
        members = [(q, self.new_member(q)._replace(tolerant=tolerant)) for q, tolerant in chain]
        pages = [Page(queue, (member.id,)) for queue, member in members]
        linked = [
            (queue, member._replace(parents=pages[:n][-1:], dependants=pages[n + 1 : n + 2]))
            for n, (queue, member) in enumerate(members)
        ]
        self.admit(pages[-1].queue, linked)
        queue, [id], _ = pages[0]
        self.run_to_end(queue, id, first)
        if replay:
            self.both(queue, model.Replay([id]))
            self.relay(queue, True, [])

    @rule(
        queue=queues,
        group=st.none() | groups,
        gathers=st.lists(st.lists(queues, min_size=1, max_size=2), min_size=2, max_size=3),
        early=st.lists(endings, max_size=1),
        kind=st.sampled_from([NackKind.JOIN, NackKind.AWAIT]),
        tolerant=st.booleans(),
        wake_on=wakes,
        late=st.lists(endings, min_size=1, max_size=3),
    )
    def gather(self, queue, group, gathers, early, kind, tolerant, wake_on, late):
        """A job adopts children and waits for them. Some end before it blocks, and some after."""
        if not (lease := self.start_new(queue, group)):
            return
        children = []
        for child_queues in gathers:
            members = [(each, self.new_member(each)) for each in child_queues]
            self.admit(queue, members, lease)
            children += [(each, member.id) for each, member in members]
        for child, ending in zip(children, early, strict=False):
            self.run_to_end(*child, ending)
        nack = model.Nack(*lease, kind, 0, "n", tolerant=tolerant, wake_on=wake_on)
        self.exchange(queue, model.Exchange(nacks=[nack]))
        for child, ending in zip(children[len(early) :], late, strict=False):
            self.run_to_end(*child, ending)

    @rule(
        levels=st.lists(queues, min_size=2, max_size=4),
        waits=st.lists(st.booleans(), min_size=3, max_size=3),
        early=st.none() | endings,
        kind=st.sampled_from([model.Cancel, model.Remove]),
    )
    def cancel_a_parent(self, levels, waits, early, kind):
        """Each level has two children, one of which is the next parent. Some are left running."""
        if not (lease := self.start_new(levels[0])):
            return
        root, held = lease[0], []
        for (home, queue), waits_now in zip(pairwise(levels), waits, strict=False):
            first, second = (self.new_member(queue) for _ in range(2))
            self.admit(home, [(queue, first), (queue, second)], lease)
            join = (home, model.Exchange(nacks=[model.Nack(*lease, NackKind.JOIN)]))
            self.exchange(*join) if waits_now else held.append(join)
            self.both(queue, model.Prioritize([first.id], 10**9))
            if not (started := self.exchange(queue, model.Exchange(want=1, lease=SECOND)).jobs):
                break
            lease = started[0].id, started[0].attempts
        if early is not None:
            self.run_to_end(queue, second.id, early)
        self.both(levels[0], kind([root]))
        for queue in levels:
            self.relay(queue, True, [])
            if held:
                self.exchange(*held.pop(0))

    @exists(is_runnable_dependency)
    @rule(pick=picks, ending=endings)
    def end_a_dependency(self, pick, ending):
        queue, job = self.job(is_runnable_dependency, pick)
        self.run_to_end(queue, job.id, ending)

    @exists(is_dead_dependency)
    @rule(pick=picks)
    def replay_a_dependency(self, pick):
        queue, job = self.job(is_dead_dependency, pick)
        self.both(queue, model.Replay([job.id]))

    @rule(
        pick=picks,
        states=st.sets(st.sampled_from(State), min_size=2),
        kind=st.sampled_from([model.Cancel, model.Remove, model.Signal]),
        name=names,
    )
    def cancel_remove_or_signal_by_state(self, pick, states, kind, name):
        for state in sorted(states):
            if self.jobs(test := lambda job, state=state: job.state is state):
                queue, job = self.job(test, pick)
                command = kind(job.id, name, b"s") if kind is model.Signal else kind([job.id])
                self.both(queue, command)

    @rule(queue=queues, acknowledged=st.booleans(), skip=st.sampled_from([[], ["a"], ["b"]]))
    def relay(self, queue, acknowledged, skip):
        messages, _, has_notices = self.both(queue, model.Relay({}, skip))
        if notices := has_notices and self.both(queue, model.RelayNotices({}, skip)):
            self.both(notices[0].queue, model.Notify(queue, notices))
            if acknowledged:
                self.both(queue, model.RelayNotices({notices[0].queue: notices[-1].number}))
        if messages:
            self.both(messages[0].queue, model.Deliver(queue, messages))
            if acknowledged:
                self.both(queue, model.Relay({messages[0].queue: messages[-1].number}))

    @rule(
        queue=queues, put=schedules, drop=st.lists(st.sampled_from("xyz"), max_size=1), job=options
    )
    def save_schedules_and_fire(self, queue, put, drop, job):
        self.both(queue, model.SaveSchedules(put, drop))
        _, due = self.both(queue, model.Schedules(only_due=True))
        ticks = [model.Tick(s.name, s.digest, s.due, s.due + SECOND, (job, b"t")) for s in due]
        ticks[1:2] = [tick._replace(at=self.now, missed=True) for tick in ticks[1:2]]
        self.both(queue, model.Fire(ticks + ticks[:1]))
        for name, digest, spec, *_ in put:
            if len(spec) % 2:
                self.both(queue, model.RunSchedule(name, digest, job, b"t"))
            else:
                self.both(queue, model.PauseSchedule(name, digest, self.now * len(drop)))

    @rule(
        queue=queues,
        beats=st.lists(
            st.tuples(
                st.sampled_from("uvw"),
                spans,
                st.sampled_from(["", "p", "p", "q"]),
                st.sampled_from("123"),
                st.sampled_from([None, None, None, 0]),
            ),
            min_size=1,
            max_size=5,
        ),
        declared=st.lists(st.tuples(schedules, rates, limits), min_size=3, max_size=3),
    )
    def heartbeat(self, queue, beats, declared):
        for n, (worker, ttl, app, version, revision) in enumerate(beats):
            # A version is a hash of what is declared, so it always stands for the same.
            saved, own, each = self.versions.setdefault((app, version), declared[n % 3])
            fields = (
                version,
                saved,
                (LimiterState(rate=own), LimiterState(**each)),
                app,
                b"\xff%d" % n,
                revision,
            )
            self.both(queue, model.Heartbeat(worker, ttl, b"\xff", *fields))
            self.both(queue, model.Apps())
            self.both(queue, model.Schedules(names=list("zyx")))

    @rule(
        queue=queues,
        beats=st.lists(
            st.tuples(st.sampled_from(["p", "q", ""]), st.sampled_from([None, 1, 2]), spans),
            min_size=1,
            max_size=4,
        ),
    )
    def deploy_apps_that_conflict(self, queue, beats):
        """Each version declares one limit and one schedule, or nothing, and has one worker."""
        for app, value, pause in [("p", 1, 0), ("q", 2, 0), *beats]:
            saved = [model.Schedule("x", str(value), b"spec")] if value else []
            declared = (LimiterState(), LimiterState(concurrency=value))
            fields = (
                f"v{value}",
                saved,
                declared,
                app,
                b"",
                None,
                model.DeadLimit(value and 5 * value),
            )
            self.both(queue, model.Heartbeat(f"{app}{value}", 2 * SECOND, b"", *fields))
            self.both(queue, model.Apps())
            self.both(queue, model.Schedules())
            self.pass_time(pause)

    @invariant()
    def states_agree(self):
        for queue in sorted(self.unchecked):
            state = self.broker.snapshot(queue)
            sizes = self.both(queue, model.Stats()).sizes
            for name in sorted({job.state for job in state.rows.values()}):
                self.both(queue, model.List(name, 0, 256))
            self.both(queue, model.Groups(GROUPS))
            self.both(queue, model.Status())
            self.both(queue, model.Candidates())
            if state.schedules:
                self.both(queue, model.ScheduleLogs(list("xyz")))
            stored = sum(not job.has_lapsed(self.now) for job in state.rows.values())
            assert stored == sum(sizes.values())
        self.unchecked.clear()

    def compare_details(self, queue):
        state = self.broker.snapshot(queue)
        for id in state.rows:
            self.both(queue, model.Faults(id))
            self.both(queue, model.Records(id))
            self.both(queue, model.Links([(id, side, 0) for side in Side]))
        self.both(queue, model.Get(self.ids[queue][:50], payloads=False))
        self.both(queue, model.Watch(self.ids[queue][:50]))
        for name in State:
            self.both(queue, model.List(name, 2, 3, results=False))
        self.both(queue, model.List(State.PENDING, 0, 0))
        self.both(queue, model.Sizes())
        self.both(queue, model.Unfinished(3))
        tasks = [*self.both(queue, model.TaskCounts()), "unknown"]
        for length in TASK_PERIODS:
            self.both(queue, model.TaskHistory(tasks, length))
        self.both(queue, model.History(99, 30 * SECOND))
        self.both(queue, model.History(9, returned=True))
        if self.both(queue, model.Stats()).sizes[State.PENDING] <= OLDEST_READS:
            self.both(queue, model.Oldest())
        self.both(queue, model.WorkerNames())
        self.both(queue, model.Presences())
        for kind in ("stopped", "limited", "failing", "paused"):
            self.both(queue, model.ListNames(model.NameKind(kind)))
        for kind, text in (("groups", "G"), ("stopped", ""), ("limited", "é"), ("schedules", "x")):
            self.both(queue, model.FindNames(model.NameKind(kind), text))
        for wanted in ([("a", "1")], [("a", "1"), ("é", "")], [("a", "12")]):
            self.both(queue, model.Tagged(tuple(wanted), "", "K"))
        for key in (*State, "grouped", "tags"):
            entries = self.both(queue, model.Range(key, (-(1 << 40), b""), False, 50)).entries
            for position, _ in entries[1:3]:
                self.both(queue, model.Range(key, position, True, 2))
                self.both(queue, model.Range(key, (position[0], position[1] + b"0"), False, 2))
        for name in (State.COMPLETED, State.CANCELLED):
            keeps = self.both(queue, model.Keeps(name))
            self.both(queue, model.Range(name, (0, b""), False, 9, max(keeps, default=0)))
            self.both(queue, model.Range(name, (0, b""), False, 9, 0, keeps[:1]))
        self.both(queue, model.Counts(State.DEAD, [0, self.now, self.now + 1]))
        for name in (None, *State):
            assert scan_all(self.wire, queue, name) == scan_all(self.broker, queue, name)
        for command in (model.Groups(), model.Schedules(), model.Workers(), model.History(9)):
            self.both(queue, command)

    def empty(self, queue):
        self.both(queue, model.SaveSchedules(drop=list("xyz")))
        for group in GROUPS:
            self.both(queue, model.Limit(Scope.GROUP, NO_LIMITS | {"weight": None}, group))
        for state in State:
            self.both(queue, model.Purge(state))
        self.both(queue, model.Exchange(promote=True))
        self.relay(queue, True, [])

    def teardown(self):
        try:
            for queue in QUEUES:
                self.compare_details(queue)
            self.now += 1000 * SECOND
            for queue in QUEUES:  # Emptying a queue ends jobs, whose notices would fill it again.
                self.both(queue, model.OfferHandlers(model.Handlers()))
                for app in self.broker.snapshot(queue).handlers:
                    self.both(queue, model.Heartbeat("h", 1, version="last", app=app))
            self.now += SECOND
            for queue in QUEUES * 3:
                self.empty(queue)
            keys = self.server.call("KEYS", f"{self.prefix}:*")
            assert {key.decode().split(":")[2] for key in keys} <= LASTING_KEYS
            for state in map(self.broker.snapshot, QUEUES):
                held = (state.rows, state.groups, state.pages, state.uniques, state.timers)
                assert not any((*held, state.faults, state.records, state.outbox, state.kept))
        finally:
            self.close()

    def close(self):
        block(self.wire.shut(BLOCKING))
        self.server.call("DEL", "-", *self.server.call("KEYS", f"{self.prefix}:*"))


def compare(server, examples, *, shrink=True, seed=0):
    """Run the machine. Gives how often it met each situation, and how many "commands" it sent."""
    met = Counter()

    @hypothesis.seed(seed)
    def machine():
        return ModelAgainstServer(server, met)

    phases = [Phase.generate, Phase.shrink] if shrink else [Phase.generate]
    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=examples,
            stateful_step_count=60,
            database=None,
            deadline=None,
            phases=phases,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
    return met
