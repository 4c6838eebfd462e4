"""A state machine that sends the same commands to the model and to a server, and compares."""

import secrets

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)

from echomq import ids, model
from echomq.backends.memory import Broker
from echomq.backends.valkey.connector import Connector
from echomq.model import LimiterState, NackKind, Options, Page, Scope, Side, State
from echomq.model.job import FOREVER, SECOND
from echomq.styles import BLOCKING, block

START = 1_800_000_000 * SECOND
QUEUES = ("a", "b")
# What a queue may still hold once it has no jobs, schedules or workers.
LASTING_KEYS = {"meta", "marker", "peers", "history", "sender", "queues"}


def some(kind, **fields):
    """Unlike `st.builds`, it leaves a named tuple's other fields at their defaults."""
    return st.fixed_dictionaries(fields).map(lambda drawn: kind(**drawn))


queues = st.sampled_from(["a", "a", "a", "b"])
picks = st.integers(0, 30)
groups = st.sampled_from(["g", "h", "gg", "é\0"])
bodies = st.sampled_from([b"", b"x", b"\xff\x00y", b"L" * 600, b"H" * 17_000])
spans = st.sampled_from([0, 0, 1, SECOND, 3 * SECOND])
rates = st.sampled_from([None, (2, SECOND), (5, 3 * SECOND)])
# Ids on either side of those that queue 1 mints at the start, and among them.
own_ids = st.sampled_from(
    [ids.encode(ids.compose(START // 1000 + ms, 1, n)) for ms in (-9, 0, 1000) for n in (0, 2)]
)
shared_options = {
    "keep": st.sampled_from([0, 2, 100]),
    "priority": st.sampled_from([0, 0, 0, 1, -1, 10**9]),
    "group": st.none() | groups,
    "cost": st.sampled_from([1, 1, 1, 2, 4]),
    "delay": spans,
    "expires_in": st.sampled_from([0, 0, 0, 2 * SECOND]),
}
keys = st.sampled_from(["k", "l"])
options = st.one_of(
    some(Options, keep=shared_options["keep"]),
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
    },
)
schedules = st.lists(
    some(model.Schedule, name=st.sampled_from("xyz"), digest=st.sampled_from("12"), spec=bodies),
    max_size=3,
)


class ModelAgainstServer(RuleBasedStateMachine):
    server = None

    def __init__(self):
        super().__init__()
        self.now = START
        self.prefix = f"m{secrets.token_hex(6)}"
        self.broker = Broker(clock=lambda: self.now / SECOND)
        self.wire = Connector(self.server.url, prefix=self.prefix, clock=lambda: self.now / SECOND)
        self.ids = {queue: [] for queue in QUEUES}
        self.leases = {queue: [] for queue in QUEUES}
        self.gates = []
        self.versions = {}
        for queue in QUEUES:
            self.both(queue, model.Cap(None))

    def both(self, queue, command):
        expected = self.broker.run(queue, command)
        reply = self.wire.run(queue, command)
        assert reply == expected, f"{command}\n model: {expected}\nserver: {reply}"
        return expected

    def id(self, queue, pick):
        known = self.ids[queue]
        return known[-1 - pick % len(known)] if known else "JOB00000000000"

    def lease(self, queue, pick):
        """Mostly one that is held, else one that once was."""
        state = self.broker.snapshot(queue)
        held = [(id, state.rows[id].attempts) for _, id in state.active.order]
        choices = (held if pick % 5 else self.leases[queue]) or [(self.id(queue, pick), 0)]
        return choices[pick % len(choices)]

    @rule(span=st.sampled_from([1, 1000, SECOND, SECOND, 2 * SECOND, 10 * SECOND, -SECOND]))
    def pass_time(self, span):
        self.now += span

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
        ahead=st.sampled_from([0, 0, 3]),
        reap=st.sampled_from([0, START + 3 * SECOND, FOREVER]),
    )
    def claim(self, queue, want, ahead, reap):
        self.exchange(
            queue, model.Exchange((), (), True, reap, want, ahead, 2 * SECOND, 500, want > 3)
        )

    def exchange(self, queue, command):
        self.leases[queue] += [(job.id, job.attempts) for job in self.both(queue, command).jobs]

    @rule(
        queue=queues,
        done=st.lists(st.tuples(picks, bodies), max_size=4),
        nacks=st.lists(
            st.tuples(picks, st.sampled_from(NackKind), spans, st.booleans()), max_size=2
        ),
        want=st.integers(0, 3),
        wake_on=st.sampled_from([0, 0, 1, 2, 7]),
    )
    def settle_and_claim(self, queue, done, nacks, want, wake_on):
        leases = [(*self.lease(queue, pick), result) for pick, result in done]
        completions = list({lease[0]: lease for lease in leases}.values())
        nacks = [
            model.Nack(*self.lease(queue, pick), kind, delay, "né", "trace", tolerant, wake_on)
            for pick, kind, delay, tolerant in nacks
        ]
        self.exchange(queue, model.Exchange(completions, nacks, want > 0, 0, want, 0, SECOND))

    @rule(queue=queues, pick=picks, value=bodies, name=st.sampled_from(["né", "n"]))
    def write_as_holder(self, queue, pick, value, name):
        self.both(queue, model.Extend([self.lease(queue, pick)], 3 * SECOND))
        self.both(queue, model.Progress(*self.lease(queue, pick + 1), value))
        self.both(queue, model.Record(*self.lease(queue, pick + 2), name, value, pick > 15))

    @rule(
        queue=queues,
        kind=st.sampled_from([model.Cancel, model.Remove, model.Replay]),
        chosen=st.lists(picks, max_size=3),
    )
    def control(self, queue, kind, chosen):
        self.both(queue, kind([self.id(queue, pick) for pick in chosen]))

    @rule(queue=queues)
    def replay_the_dead(self, queue):
        self.both(queue, model.Replay([id for _, id in self.broker.snapshot(queue).dead.order]))

    @rule(queue=queues, pick=picks, value=bodies, delay=spans)
    def nudge(self, queue, pick, value, delay):
        self.both(queue, model.Signal(self.lease(queue, pick * 5)[0], "né" * (pick % 2 + 1), value))
        self.both(queue, model.Reschedule(*self.lease(queue, pick * 5), delay))

    @rule(queue=queues, scope=st.sampled_from(Scope), changes=limits, group=groups)
    def limit(self, queue, scope, changes, group):
        if scope is Scope.QUEUE:
            changes.pop("ordered", None)
        self.both(queue, model.Limit(scope, changes, group))

    @rule(
        queue=queues,
        scope=st.sampled_from([Scope.QUEUE, Scope.GROUP, Scope.GROUP]),
        paused=st.sampled_from([False, False, True]),
        group=groups,
        hold=spans,
        cap=st.sampled_from([None, 700]),
    )
    def stop_or_go(self, queue, scope, paused, group, hold, cap):
        self.both(queue, model.Limit(scope, {"paused": paused}, group, hold))
        self.both(queue, model.Cap(cap))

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
        if ending != "abandon":
            adoption = holder and model.Adoption(*holder, pages[-1:], gate, b"children")
            self.both(home, model.Commit(gate, ending == "abort", adoption))

    @rule(queue=queues, acknowledged=st.booleans(), skip=st.sampled_from([[], [], ["b"]]))
    def relay(self, queue, acknowledged, skip):
        messages = self.both(queue, model.Relay({}, skip)).messages
        if messages:
            self.both(messages[0].queue, model.Deliver(queue, messages))
            if acknowledged:
                self.both(queue, model.Relay({messages[0].queue: messages[-1].number}))

    @rule(
        queue=queues, put=schedules, drop=st.lists(st.sampled_from("xyz"), max_size=1), job=options
    )
    def plan_and_fire(self, queue, put, drop, job):
        self.both(queue, model.SaveSchedules(put, drop))
        _, due = self.both(queue, model.Schedules(only_due=True))
        ticks = [model.Tick(s.name, s.digest, s.due, s.due + SECOND, (job, b"t")) for s in due]
        self.both(queue, model.Fire(ticks + ticks[:1]))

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
            # An edition is a hash of what is declared, so it always stands for the same.
            plans, own, each = self.versions.setdefault((app, version), declared[n % 3])
            fields = (
                version,
                plans,
                (LimiterState(rate=own), LimiterState(**each)),
                app,
                b"\xff%d" % n,
                revision,
            )
            self.both(queue, model.Heartbeat(worker, ttl, b"\xff", *fields))
            self.both(queue, model.Apps())
            self.both(queue, model.Schedules(names=list("zyx")))

    @invariant()
    def states_agree(self):
        for queue in QUEUES:
            state = self.broker.snapshot(queue)
            self.both(queue, model.Stats())
            for name in State:
                self.both(queue, model.List(name, 0, 256))
            self.both(queue, model.Groups(["g", "h", "gg", "é\0"]))
            stored = sum(not job.has_lapsed(self.now) for job in state.rows.values())
            assert stored == sum(self.broker.run(queue, model.Stats()).sizes.values())

    def compare_details(self, queue):
        state = self.broker.snapshot(queue)
        for id in state.rows:
            self.both(queue, model.Faults(id))
            self.both(queue, model.Records(id))
            self.both(queue, model.Links([(id, side, 0) for side in Side]))
        self.both(queue, model.Get(self.ids[queue][:50], payloads=False))
        self.both(queue, model.Watch(self.ids[queue][:50]))
        self.both(queue, model.List(State.PENDING, 2, 3, results=False))
        for command in (model.Groups(), model.Schedules(), model.Workers(), model.History(9)):
            self.both(queue, command)

    def empty(self, queue):
        self.both(queue, model.SaveSchedules(drop=list("xyz")))
        blank = {"concurrency": None, "rate": None, "ordered": None, "paused": False, "held": 0}
        for group in ("g", "h", "gg", "é\0"):
            self.both(queue, model.Limit(Scope.GROUP, blank, group))
        for state in State:
            self.both(queue, model.Purge(state))
        self.both(queue, model.Exchange(promote=True))
        self.relay(queue, True, [])

    def teardown(self):
        try:
            for queue in QUEUES:
                self.compare_details(queue)
            self.now += 1000 * SECOND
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


def compare(server, examples, *, shrink=True, derandomize=True):
    machine = type("Machine", (ModelAgainstServer,), {"server": server})
    phases = [Phase.generate, Phase.shrink] if shrink else [Phase.generate]
    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=examples,
            stateful_step_count=60,
            derandomize=derandomize,
            database=None,
            deadline=None,
            phases=phases,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
