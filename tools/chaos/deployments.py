"""The deployments to run on, each with the faults that can be injected into it."""

import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NamedTuple

from echomq.model import LIMITERS
from tools.chaos.faults import (
    Fault,
    IsolatedFault,
    clock_steps,
    joining_replica,
    replica_faults,
    wait_until_safe,
)
from tools.chaos.rules import QUEUES
from tools.proxy import Proxy
from tools.servers import Server
from tools.topologies import SYNCED, Cluster, SentinelSet, frozen


class Deployment(NamedTuple):
    url: str
    primaries: Callable[[], list[Server]]
    faults: list[Fault | IsolatedFault]
    is_small: bool = False  # It has so little memory that a run can fill it.


@contextmanager
def single() -> Iterator[Deployment]:
    options = *SYNCED, "--repl-diskless-sync", "no"
    with Server(*options, clock_offset=0) as server, Proxy(server) as proxy:

        def drop_replies(rng: random.Random) -> None:
            for _ in range(10):
                proxy.drop_reply(b"EVALSHA").wait(5)
                time.sleep(rng.uniform(0, 0.03))

        def stall(rng: random.Random) -> None:
            proxy.stall()
            time.sleep(rng.uniform(0.1, 3))
            proxy.resume()

        faults = [
            Fault("server killed", partial(_crash, [server]), 2),
            Fault("replies dropped", drop_replies, 2),
            Fault("sockets stalled", stall),
            *clock_steps(server),
            joining_replica(server),
        ]
        yield _deployment(proxy.url, lambda: [server], faults)


@contextmanager
def sentinel() -> Iterator[Deployment]:
    """Nothing is saved to disk, so only the replica can keep a job."""
    with SentinelSet(down_after=2, clock_offset=0) as servers:
        for watcher in servers.sentinels:  # Or each failover waits 14 seconds more for the last.
            watcher.call("SENTINEL", "DEBUG", "INFO-PERIOD", 1000, "PUBLISH-PERIOD", 1000)

        def fail_over(rng: random.Random) -> None:
            how = rng.choice(["request", "kill", "freeze"])
            old = servers.primary
            if how == "freeze":
                with frozen(old):
                    servers.wait_for_new_primary(old)
            else:
                servers.failover(kill=how == "kill")
                old.start()

        faults = [
            Fault("failover", fail_over, prepare=partial(wait_until_safe, servers)),
            *replica_faults(servers, lambda rng: (servers.primary, servers.replica)),
        ]
        yield _deployment(servers.url, lambda: [servers.primary], faults)


@contextmanager
def cluster() -> Iterator[Deployment]:
    with Cluster(*SYNCED) as nodes:

        def migrate(names: Sequence[str], rng: random.Random) -> None:
            migration = nodes.begin_migration(nodes.slot_of(rng.choice(names)))
            migration.move(rng.randrange(4))
            time.sleep(rng.uniform(0, 0.5))
            migration.finish()

        def crash(names: Sequence[str], rng: random.Random) -> None:
            _crash([nodes.owner(nodes.slot_of(name)) for name in names], rng)
            nodes.wait_until_ok()

        faults = [
            Fault("slot migrated", partial(migrate, QUEUES), 3),
            Fault("server killed", partial(crash, QUEUES)),
            Fault("limiters migrated", partial(migrate, [LIMITERS])),
            Fault("limiters killed", partial(crash, [LIMITERS])),
        ]
        yield _deployment(nodes.url, lambda: [*nodes.nodes], faults)


@contextmanager
def replicated_cluster() -> Iterator[Deployment]:
    """Nothing is saved to disk, so only the replicas can keep a job."""
    with Cluster(replicas=True, node_timeout=2, clock_offset=0) as nodes:

        def choose(rng: random.Random) -> tuple[Server, Server]:
            """The node with the schedule, the one with the rates, or the one with the limiters."""
            primary = nodes.owner(nodes.slot_of(rng.choice(["bulk", "metered", LIMITERS])))
            return primary, nodes.partner(primary)

        def fail_over(names: Sequence[str], rng: random.Random) -> None:
            old = nodes.owner(nodes.slot_of(rng.choice(names)))
            nodes.failover(old, kill=rng.random() < 0.5)
            old.start()
            nodes.wait_until_settled()

        safely = partial(wait_until_safe, nodes)
        faults = [
            Fault("failover", partial(fail_over, QUEUES), prepare=safely),
            Fault("limiters failed over", partial(fail_over, [LIMITERS]), prepare=safely),
            *replica_faults(nodes, choose),
        ]
        yield _deployment(nodes.url, lambda: [*nodes.primaries], faults)


@contextmanager
def small() -> Iterator[Deployment]:
    with Server(*SYNCED, "--maxmemory", "10mb") as server:
        faults = [Fault("server killed", partial(_crash, [server]))]
        yield _deployment(server.url, lambda: [server], faults)._replace(is_small=True)


DEPLOYMENTS: dict[str, Callable[[], AbstractContextManager[Deployment]]] = {
    "single": single,
    "sentinel": sentinel,
    "cluster": cluster,
    "replicated-cluster": replicated_cluster,
    "small": small,
}


def _deployment(
    url: str, primaries: Callable[[], list[Server]], faults: Iterable[Fault | IsolatedFault]
) -> Deployment:
    def repeatedly(*command: str) -> Callable[[random.Random], None]:
        def inject(rng: random.Random) -> None:
            for _ in range(5):
                rng.choice(primaries()).call(*command)
                time.sleep(rng.uniform(0, 0.05))

        return inject

    def freeze(rng: random.Random) -> None:
        with frozen(rng.choice(primaries())):
            time.sleep(rng.uniform(0.1, 0.8))

    everywhere = [
        Fault("scripts flushed", repeatedly("SCRIPT", "FLUSH"), 2),
        Fault("connections cut", repeatedly("CLIENT", "KILL", "TYPE", "normal"), 2),
        Fault("server frozen", freeze),
    ]
    return Deployment(url, primaries, [*faults, *everywhere])


def _crash(servers: list[Server], rng: random.Random) -> None:
    server = rng.choice(servers)
    server.kill()
    time.sleep(rng.uniform(0, 2))
    server.start()
