"""A cluster of three primaries, and moving a slot between them."""

from contextlib import ExitStack
from dataclasses import dataclass
from itertools import combinations

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from tools.endpoint import HOST, free_port
from tools.servers import Server
from tools.topologies.base import Topology
from tools.waiting import wait_until

_PRIMARIES = 3


class Node(Server):
    """A server in cluster mode."""

    @property
    def id(self) -> bytes:
        return bytes(self.call("CLUSTER", "MYID"))

    def _choose_ports(self) -> None:
        super()._choose_ports()
        self.bus_port = free_port()

    def _listen_args(self) -> list[str]:
        cluster = ["--cluster-enabled", "yes", "--cluster-port", str(self.bus_port)]
        return [*super()._listen_args(), *cluster]


class Cluster(Topology):
    """Three primaries with a third of the slots each. `args` go to each of them."""

    nodes: list[Node]

    def __init__(self, *args: str) -> None:
        self._args = args

    @property
    def url(self) -> str:
        return "valkey+cluster://" + ",".join(node.address for node in self.nodes)

    def client(self) -> redis.RedisCluster:
        """Make a plain redis-py cluster client."""
        return redis.RedisCluster(HOST, self.nodes[0].port)

    @staticmethod
    def slot_of(key: str) -> int:
        return key_slot(key.encode())

    def owner(self, slot: int) -> Node:
        """Tell which node serves a slot. During a migration it is the source."""
        ranges = self.nodes[0].call("CLUSTER", "SLOTS")
        port = next(primary[1] for low, high, primary, *_ in ranges if low <= slot <= high)
        return next(node for node in self.nodes if node.port == port)

    def begin_migration(self, slot: int, target: Node | None = None) -> "Migration":
        """Mark a slot as moving to `target`, by default the next node, and move no key yet."""
        source = self.owner(slot)
        target = target or self.nodes[(self.nodes.index(source) + 1) % len(self.nodes)]
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        return Migration(self, slot, source, target)

    def migrate(self, slot: int, target: Node | None = None) -> Node:
        """Move a whole slot, and return its new owner."""
        migration = self.begin_migration(slot, target)
        migration.finish()
        return migration.target

    def wait_until_ok(self) -> None:
        wait_until(
            lambda: all(b"cluster_state:ok" in node.call("CLUSTER", "INFO") for node in self.nodes),
            "the cluster to form",
        )

    def _start(self, stack: ExitStack) -> None:
        self.nodes = [stack.enter_context(Node(*self._args)) for _ in range(_PRIMARIES)]
        for index, node in enumerate(self.nodes):
            low = REDIS_CLUSTER_HASH_SLOTS * index // _PRIMARIES
            high = REDIS_CLUSTER_HASH_SLOTS * (index + 1) // _PRIMARIES - 1
            node.call("CLUSTER", "ADDSLOTSRANGE", low, high)
            node.call("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for node, other in combinations(self.nodes, 2):
            node.call("CLUSTER", "MEET", HOST, other.port, other.bus_port)
        self.wait_until_ok()


@dataclass(frozen=True)
class Migration:
    """A slot on its way, which a test can hold with its keys split between two nodes."""

    cluster: Cluster
    slot: int
    source: Node
    target: Node

    def move(self, count: int) -> int:
        """Move up to `count` keys, and return how many there were."""
        keys = self.source.call("CLUSTER", "GETKEYSINSLOT", self.slot, count)
        if keys:
            self.source.call("MIGRATE", HOST, self.target.port, "", 0, 5000, "KEYS", *keys)
        return len(keys)

    def finish(self) -> None:
        """Move the remaining keys and hand the slot over."""
        while self.move(100):
            pass
        # The target goes first, or the two would redirect clients to each other.
        others = [node for node in self.cluster.nodes if node is not self.target]
        for node in (self.target, *others):
            node.call("CLUSTER", "SETSLOT", self.slot, "NODE", self.target.id)
