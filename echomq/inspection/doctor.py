"""The checks of `echomq doctor`: the server's set-up, the queues and the workers."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any, cast

from echomq.backends.valkey.rows import count_replicas, info_number, read_info
from echomq.backends.valkey.urls import is_loopback
from echomq.errors import Misconfigured, StoreError
from echomq.inspection.limited_jobs import LimiterWait, WaitReason
from echomq.inspection.limiters import LimiterSummary, limiters
from echomq.inspection.memory import server_memory
from echomq.inspection.names import NameKind, find_names
from echomq.inspection.outboxes import OutboxInfo, outboxes_of
from echomq.inspection.queues import QueueSummary, summaries
from echomq.inspection.schedules import named_schedules
from echomq.inspection.workers import WorkerInfo, workers
from echomq.model import Apps, Declared, Scope, State, Stats
from echomq.model.state import SCHEDULE
from echomq.queue import Bus, Queue
from echomq.styles import BLOCKING, block
from echomq.tasks import ownership
from echomq.wording import many

if TYPE_CHECKING:
    from echomq.backends.valkey.connector import Connector

MANY_DEAD = 100
_MOST_NAMED = 5
_NEARLY_FULL = 0.9
_MUCH_DEAD = 0.1  # Of maxmemory.

# Each with as many arguments as the server needs to check it. "K" stands for a key.
NEEDED = (
    *("PING", "INFO", "TIME", "SCRIPT LOAD x", "EVAL x 1 K", "EVALSHA x 1 K", "MULTI"),
    *("EXEC", "EXISTS K", "GET K", "SET K x", "BZPOPMIN K 1"),
    *("HGET K x", "HMGET K x", "HSET K x x", "HSETNX K x x", "HDEL K x", "HEXISTS K x"),
    *("HGETALL K", "HKEYS K", "HVALS K", "HLEN K", "SADD K x", "SREM K x", "SMISMEMBER K x"),
    *("RPUSH K x", "LINDEX K 0", "LRANGE K 0 0", "LTRIM K 0 0", "ZADD K 0 x", "ZREM K x"),
    *("ZCARD K", "ZRANGE K 0 0", "ZRANGEBYLEX K - +", "ZRANGEBYSCORE K 0 0"),
    *("ZREMRANGEBYLEX K - +", "ZREMRANGEBYRANK K 0 0", "ZCOUNT K 0 0", "HSCAN K 0", "ZSCAN K 0"),
    "ZSCORE K x",
)
_PUBSUB = ("PUBLISH C x", "SUBSCRIBE C")
# 1 if the command is allowed, and -1 if the server cannot say. It raises for one that is absent.
_ACL_CHECK = """#!lua flags=no-writes
if not redis.acl_check_cmd then return -1 end
local exists, is_allowed = pcall(redis.acl_check_cmd, unpack(ARGV))
return exists and is_allowed and 1 or 0"""


class Level(StrEnum):
    OK = "ok"
    WARN = "warn"
    FAIL = "fail"


@dataclass(frozen=True)
class Finding:
    level: Level
    check: str
    subject: str  # A server, a queue or a worker.
    text: str
    advice: str = ""


def diagnose(bus: Bus) -> list[Finding]:
    """The bus must be on a server. An unreachable one raises `Unavailable`."""
    connector = cast("Connector", bus.backend)
    findings: list[Finding] = []
    try:
        findings += _Server(connector, "").findings()
        if connector.target.kind == "cluster":
            nodes = {node.id: node for node in (_Server(connector, q) for q in bus.queue_names())}
            nodes.pop(_Server(connector, "").id, None)
            findings += (finding for node in nodes.values() for finding in node.findings())
        findings += memory_findings(bus)
        queues = summaries(bus)
        for queue in queues:
            fine = Finding(Level.OK, "queue", queue.name, many(queue.workers, "worker"))
            named = bus.queue(queue.name)
            found = [*queue_findings(_with_old_pauses(named, queue)), *app_findings(named)]
            findings += [*found, *schedule_findings(named)] or [fine]
        findings += (f for limiter in limiters(bus, queues) for f in _limiter_findings(limiter))
        known = workers(bus, lost=True)
        findings += (f for worker in known for f in worker_findings(worker))
        for outbox in outboxes_of(known):
            fine = Finding(Level.OK, "outbox", outbox.name, str(outbox))
            findings += [*outbox_findings(outbox)] or [fine]
    except Misconfigured as error:
        findings.append(Finding(Level.FAIL, "access", str(connector.target), str(error)))
    except StoreError:  # A script that fails for want of a command must not hide that finding.
        if not any(f.check == "acl" and f.level is Level.FAIL for f in findings):
            raise
    return findings


def queue_findings(queue: QueueSummary, many_dead: int = MANY_DEAD) -> Iterator[Finding]:
    name, dead = queue.name, queue.counts[State.DEAD]
    left = sum(queue.counts[state] for state in (State.PENDING, State.SCHEDULED, State.ACTIVE))
    ticking = queue.schedules - queue.status.paused_schedules
    if not queue.workers:
        level = Level.FAIL if left or ticking else Level.OK
        waiting = many(left, "job") if left else many(ticking, "schedule")
        affected = f" for its {waiting}" if level is Level.FAIL else ""
        advice = f"echomq worker MODULE:APP --queue {name}" if affected else ""
        yield Finding(level, "workers", name, f"no worker{affected}", advice)
    if queue.limits.paused:
        yield Finding(Level.WARN, "paused", name, "paused", f"echomq resume {name}")
    if queue.is_full:
        text = f"full at {queue.limits.max_pending:,} pending jobs, so enqueues are refused"
        yield Finding(Level.WARN, "full", name, text, f"echomq limit {name} --max-pending N")
    if queue.full_groups:
        text = many(queue.full_groups, "full group")
        yield Finding(Level.WARN, "full", name, text, f"echomq groups -q {name}")
    yield from (finding for wait in queue.limiters for finding in _wait_findings(queue, wait))
    status = queue.status
    if status.paused_groups:
        text, advice = (
            many(status.paused_groups, "paused group"),
            f"echomq groups -q {name} --paused",
        )
        yield Finding(Level.WARN, "paused", name, text, advice)
    if status.paused_schedules:
        text = many(status.paused_schedules, "paused schedule")
        yield Finding(Level.WARN, "paused", name, text, f"echomq schedules -q {name} --paused")
    if status.failing_schedules:
        text = many(status.failing_schedules, "failing schedule")
        yield Finding(Level.WARN, "schedules", name, text, f"echomq schedules -q {name} --failing")
    if dead >= many_dead:
        advice = f"echomq jobs --by-error --queue {name}"
        yield Finding(Level.WARN, "dead", name, many(dead, "dead job"), advice)


def _wait_findings(queue: QueueSummary, wait: LimiterWait) -> Iterator[Finding]:
    """Of waits that no passing of time will end."""
    command = f"echomq limiter {wait.limiter}"
    if wait.reason is WaitReason.UNDEFINED:
        level = Level.FAIL if queue.workers else Level.WARN  # A worker may yet declare it.
        advice = f"give it limits in app.limiter, or: {command} --rate RATE"
        yield Finding(level, "limiter", queue.name, str(wait), advice)
    elif wait.reason is WaitReason.PAUSED:
        yield Finding(Level.WARN, "limiter", queue.name, str(wait), f"{command} --resume")
    elif wait.reason is WaitReason.KEY_PAUSED:
        yield Finding(Level.WARN, "limiter", queue.name, str(wait), command)


def _limiter_findings(limiter: LimiterSummary) -> Iterator[Finding]:
    """One that jobs wait for has its warning under their queue."""
    if limiter.paused and not limiter.pending:
        advice = f"echomq limiter {limiter.name} --resume"
        yield Finding(Level.WARN, "limiter", limiter.name, "paused", advice)
    elif limiter.is_defined and not limiter.paused:
        yield Finding(Level.OK, "limiter", limiter.name, limiter.limits or "no limits")


def _with_old_pauses(queue: Queue, summary: QueueSummary) -> QueueSummary:
    """Among many groups, the count leaves out those that 0.1.0 paused until they are indexed."""
    if summary.status.groups_indexed:
        return summary
    stopped = find_names(queue, NameKind.STOPPED_GROUPS).count
    status = summary.status._replace(paused_groups=max(stopped - summary.status.held_groups, 0))
    return replace(summary, status=status)


def schedule_findings(queue: Queue) -> Iterator[Finding]:
    """The first few that are failing, by name."""
    failing = find_names(queue, NameKind.FAILING_SCHEDULES, limit=_MOST_NAMED)
    for schedule in named_schedules(queue, failing.names):
        text = f"{schedule.name!r} has had {many(schedule.failures, 'dead run')} in a row"
        text += f": {schedule.error}" * bool(schedule.error)
        advice = shlex.join(["echomq", "schedule", schedule.name, "-q", queue.name])
        yield Finding(Level.WARN, "schedules", queue.name, text, advice)


def memory_findings(bus: Bus) -> Iterator[Finding]:
    """What memory goes to. Dead jobs get a warning, as nothing else frees them."""
    for server in server_memory(bus):
        yield Finding(Level.OK, "usage", server.name, str(server))
        yield Finding(Level.OK, "budget", server.name, server.describe_budget())
        for name, memory in server.queues.items():
            if server.limit and memory.dead >= server.limit * _MUCH_DEAD:
                advice = f"replay or purge them, or: echomq limit {name} --dead-count N"
                yield Finding(Level.WARN, "usage", name, str(memory), advice)
            elif memory.total:
                yield Finding(Level.OK, "usage", name, str(memory))


def app_findings(queue: Queue) -> Iterator[Finding]:
    """Conflicts between the queue's apps, and what is in force only for an app that is gone."""
    known = queue.backend.run(queue.name, Apps())
    for conflict in ownership.conflicts(known):
        advice = "declare it alike or in one app only, or give each app its own queue"
        yield Finding(Level.WARN, "conflict", queue.name, conflict.text, advice)
    gone = [app.declared for app in known.apps if ownership.is_gone(app, known.now)]
    wanted = {
        item for app in known.apps if app.declared not in gone for item in app.declared.owned()
    }
    for app in gone:
        for item in sorted(_in_force(queue, app) - wanted):
            owner = ownership.describe_app(app)
            text = f"{ownership.describe_item(item)} is declared by {owner}, which has no worker"
            advice = f"if that app is gone for good: {_removal(queue.name, item)}"
            yield Finding(Level.WARN, "abandoned", queue.name, text, advice)


def _in_force(queue: Queue, app: Declared) -> set[str]:
    stats = queue.backend.run(queue.name, Stats())
    stored = ownership.stored_schedules(queue, [name for name, _ in app.schedules])
    digests = tuple((schedule.name, schedule.digest) for schedule in stored if schedule.declared)
    actual = app._replace(
        schedules=digests, limits=(stats.own, stats.defaults), dead=stats.dead_limit
    )
    return {item for item, _ in app.owned().items() & actual.items().items()}


def _removal(queue: str, item: str) -> str:
    if item.startswith(SCHEDULE):
        return f"app.unschedule({item.removeprefix(SCHEDULE)!r}, queue={queue!r})"
    scope, field = item.split()
    method = "limit" if scope == Scope.QUEUE else f"limit_{scope}"
    return f"app.queue({queue!r}).{method}({field}=None)"


def worker_findings(worker: WorkerInfo) -> Iterator[Finding]:
    if problem := worker.problem():
        # One that is gone fails the check of its queue, if no other serves that.
        level = Level.FAIL if worker.presence == "live" else Level.WARN
        text = problem if worker.presence == "live" else f"{worker.presence}: {problem}"
        yield Finding(level, "worker", worker.id, text)
    for text, advice in worker.warnings().items():
        yield Finding(Level.WARN, "worker", worker.id, text, advice)


def outbox_findings(outbox: OutboxInfo) -> Iterator[Finding]:
    level = Level.WARN if outbox.is_reachable and not outbox.failing else Level.FAIL
    for text, advice in outbox.warnings().items():
        yield Finding(level, "outbox", outbox.name, text, advice)


class _Server:
    """The primary that holds one queue or, for "", the registry."""

    def __init__(self, connector: Connector, queue: str) -> None:
        self._connector, self._queue, self._target = connector, queue, connector.target
        self._info = read_info(self._call("INFO"))
        self.id = self._info.get("run_id", "")
        self._name = f"node {self.id[:8]}" if self._target.kind == "cluster" else str(self._target)

    def _call(self, *arguments: Any) -> Any:
        return block(self._connector.call(BLOCKING, self._queue, *arguments))

    def findings(self) -> Iterator[Finding]:
        checks = [self._version, self._persistence, self._durability, self._eviction, self._memory]
        for check in (*checks, self._acl, self._pubsub):
            level, *words = check()
            yield Finding(level, check.__name__[1:], self._name, *words)

    def _version(self) -> tuple[Level, str, str]:
        """Connecting has already refused one that is too old."""
        product = "valkey" if "valkey_version" in self._info else "redis"
        return Level.OK, f"{product.title()} {self._info.get(product + '_version', '')}", ""

    def _persistence(self) -> tuple[Level, str, str]:
        info = self._info
        if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
            return Level.FAIL, "its last write to disk failed", "see the server's log"
        if info.get("aof_enabled") == "1":
            return Level.OK, "the append-only file is on", ""
        if "aof_enabled" not in info:
            return Level.WARN, "it does not say what it keeps on disk", "ask its host"
        text = "no append-only file: a crash loses all since the last snapshot, if there is one"
        return Level.WARN, text, "set appendonly yes"

    def _durability(self) -> tuple[Level, str, str]:
        """Connecting has already refused a level that was named and cannot be given."""
        level, (ready, silent, joining) = self._target.durability, count_replicas(self._info)
        if info_number(self._info, "master_repl_offset"):
            joining += silent
        else:  # There has been no write to acknowledge.
            ready += silent
        risk = "a failover can lose the latest jobs, and run finished ones again"
        if level == "off":
            return Level.OK, "off: writes wait for no replica", ""
        if "role" not in self._info:
            text = f"it does not say whether it has replicas, so writes wait for none: {risk}"
            return Level.WARN, text, "to accept that, set durability=off"
        if level is None and (ready or joining) and not self._has_wait():
            text = f"it refuses WAIT, so writes cannot wait for its replica: {risk}"
            return Level.WARN, text, "allow WAIT or, to accept that, set durability=off"
        if joining and not ready:
            return Level.WARN, "writes wait for no replica until one has loaded its first copy", ""
        if level == "fsync":
            return Level.OK, "writes wait for the disk" + " and a replica" * bool(ready), ""
        return Level.OK, "writes wait for a replica" if ready else "it has no replica", ""

    def _has_wait(self) -> bool:
        try:
            self._call("WAIT", 0, 1)
        except Misconfigured:
            return False
        return True

    def _pubsub(self) -> tuple[Level, str, str]:
        if denied := self._denied(_PUBSUB):
            text = f"without {denied}, those who wait for results poll, which is slower"
            return Level.WARN, text, f"grant that, and the channels &{self._target.prefix}:*"
        return Level.OK, "results are pushed to those who wait", ""

    def _eviction(self) -> tuple[Level, str, str]:
        if not (policy := self._info.get("maxmemory_policy")):
            return Level.WARN, "it does not say whether it evicts keys", "have eviction turned off"
        if policy == "noeviction":
            return Level.OK, "maxmemory-policy is noeviction", ""
        risk = "whole queues" if policy.startswith("allkeys") else "the replies kept for resends"
        text = f"maxmemory-policy {policy} can evict {risk} once maxmemory is reached"
        return Level.WARN, text, "set maxmemory-policy noeviction"

    def _memory(self) -> tuple[Level, str, str]:
        used, limit = (info_number(self._info, name) for name in ("used_memory", "maxmemory"))
        text = f"{used / 2**20:,.1f} MiB used" + f" of {limit / 2**20:,.1f}" * bool(limit)
        if not limit or used < limit * _NEARLY_FULL:
            return Level.OK, text, ""
        level = Level.FAIL if used >= limit else Level.WARN
        advice = "drain, purge, or raise maxmemory"
        if (backlog := info_number(self._info, "mem_replication_backlog")) > limit / 4:
            text += f", with {backlog / 2**20:,.1f} for the replication backlog"
            advice = f"lower repl-backlog-size, {advice}"
        return level, text, f"enqueues fail when it is full: {advice}"

    def _acl(self) -> tuple[Level, str, str]:
        user = f"the user {self._target.username or 'default'!r}"
        if self._target.credentials:
            user = "the credential provider's user"
        if self._permission("PING") < 0:
            return (
                Level.WARN,
                f"it cannot say what {user} may do",
                "compare with docs/guides/servers.md",
            )
        if denied := self._denied(NEEDED):
            advice = f"grant those, and the keys ~{self._target.prefix}:*"
            return Level.FAIL, f"{user} may not use {denied}", advice
        is_local = all(is_loopback(host) or not port for host, port in self._target.addresses)
        if self._target.password or self._target.credentials or is_local:
            return Level.OK, f"{user} may do all that EchoMQ needs", ""
        return Level.WARN, f"{user} needs no password", "whoever reaches it can run your tasks"

    def _denied(self, commands: Sequence[str]) -> str:
        return ", ".join(c.split()[0] for c in commands if not self._permission(c))

    def _permission(self, command: str) -> int:
        key = self._target.key(self._queue, "meta")
        names = {"K": key, "C": self._target.channel}
        words = [names.get(word, word) for word in command.split()]
        return int(self._call("EVAL", _ACL_CHECK, 1, key, *words))
