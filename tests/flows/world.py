"""An app on a fake clock, whose commands a test can watch and interrupt, and its workers."""

import contextlib

import echomq
from echomq import App, Broker, State, Worker, current, model
from echomq.backends.base import Backend
from echomq.styles import BLOCKING, block
from echomq.tasks.options import KEEP

QUEUES = ("a", "b", "c")
_BOOKKEEPING = {"meta", "marker", "history", "peers", "workers", "names", "returns", "tasks"}
_MODEL_BOOKKEEPING = {
    "keeps",
    "share",
    "shared_at",
    "reported",
    "leader",
    *("latest", "tasks", "open_periods", "periods", "returned", "returns", "suspended"),
    *("name", "number", "minted", "floor", "totals", "turn", "ungrouped_turn", "peers"),
    *(
        "apps",
        "seen",
        "revision",
        "history",
        "workers",
        "names",
        "own",
        "defaults",
        "cap",
        "last_message",
    ),
}


class Died(BaseException):
    """Stands for SIGKILL: no handler of errors gets to tidy up."""


class Tap(Backend):
    """`hook(queue, command, sent)` is called before and after each command, and may raise."""

    def __init__(self, inner):
        self.inner, self.hook = inner, None

    async def send(self, style, queue, command, fail_fast=False):
        if hook := self.hook:
            hook(queue, command, False)
        reply = await self.inner.send(style, queue, command, fail_fast)
        if hook:
            hook(queue, command, True)
        return reply

    async def wait(self, style, queues, timeout):
        return await self.inner.wait(style, queues, timeout)

    def wait_groups(self, queues):
        return self.inner.wait_groups(queues)

    def listen(self, listener):
        self.inner.listen(listener)

    async def shut(self, style):
        await self.inner.shut(style)


def leftovers(backend, queue):
    """What a queue stores, beyond the fixed few things that any used queue does."""
    if isinstance(backend, Broker):
        blank, state = model.QueueState(), backend.snapshot(queue)
        names = {name for name, value in vars(state).items() if value != getattr(blank, name)}
        return names - _MODEL_BOOKKEEPING

    def call(command, name):
        return block(backend.call(BLOCKING, queue, command, backend.target.key(queue, name)))

    names = {key.removeprefix(backend.target.key(queue, "")).decode() for key in call("KEYS", "*")}
    return {name for name in names - _BOOKKEEPING if call("TTL", name) == -1}


class World:
    def __init__(self, backend, clock):
        self.clock = clock
        self.direct = echomq.Bus(backend)  # Goes round the tap.
        self.tap = Tap(backend)
        self.app = self.another_app()
        self.ran = []  # The names given to `node`, as their jobs start.
        self.failing = set()  # The names whose jobs raise.

        @self.app.task(name="node", queue="a", retries=0)
        def node(name, *inputs):
            self.ran.append(name)
            if name in self.failing:
                raise RuntimeError(f"{name} broke")
            return [name, *(type(i).__name__ if isinstance(i, Exception) else i for i in inputs)]

        self._node = node

    def another_app(self):
        """Other code on the same store."""
        return App(self.tap)

    def node(self, name, *parents, **options):
        """A call whose result is its name and then its parents' results."""
        return self._node.using(**options).prepare(name, *(parent.output for parent in parents))

    def work(self, *queues, app=None, concurrency=4):
        """Run what can run now, on the given queues or on all."""
        app = app or self.app
        queues = queues or [*QUEUES, *app.declared_queues()]
        Worker(app, queues, concurrency=concurrency).run(burst=True)

    def later(self, seconds, *queues, app=None):
        self.clock.advance(seconds)
        self.work(*queues, app=app)

    def stays(self, app):
        """Work on "a", and stay listed while the heartbeat lasts, as if still running."""

        def keep_listed(queue, command, sent):
            if type(command) is model.Heartbeat and not command.ttl:
                raise echomq.Unavailable("it does not sign off")

        with self.hooked(keep_listed):
            self.work("a", app=app)

    def intervals(self):
        """Of the schedules in force on "a", by name."""
        return {schedule.name: schedule.every for schedule in self.app.schedules("a")}

    @contextlib.contextmanager
    def hooked(self, hook):
        self.tap.hook = hook
        try:
            yield
        finally:
            self.tap.hook = None

    def die_at(self, step):
        """Of the moments just before and just after each command, die at this one."""
        steps = iter(range(step))

        def hook(*_):
            if next(steps, None) is None:
                raise Died

        return self.hooked(hook)

    def lose_lease(self):
        """From a handler: have its lease reaped, as if its worker had frozen."""
        job, queue = current().job, self.direct.queue(current().queue.name)
        queue.extend(job.id, job.attempts, 0.000001)
        self.clock.advance(0.001)
        queue.reap()

    def jobs(self, state):
        return [job for name in QUEUES for job in self.direct.queue(name).jobs(state, limit=10_000)]

    def only(self, state):
        """A handle on the one job in a state."""
        [job] = self.jobs(state)
        return self.app.handle(job.id)

    def leftovers(self):
        found = {queue: leftovers(self.tap.inner, queue) for queue in QUEUES}
        return {queue: names for queue, names in found.items() if names}

    def assert_no_leftovers(self):
        """Once the dead are removed and every `keep` has passed, nothing may remain."""
        for queue in QUEUES:
            self.direct.queue(queue).purge(State.DEAD)
        self.later(KEEP + 1)
        assert not self.leftovers(), self.leftovers()
