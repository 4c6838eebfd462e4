"""The samples of every round, and EchoMQ's lead over its rivals."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.figures import Metric
from benchmarks.systems import ECHOMQ, System

FIELDS: dict[str, Callable[[System], bool]] = {
    "best Python peer": lambda peer: peer.runtime == "python",
    "best that acknowledges": lambda peer: peer.runtime == "python" and peer.acknowledges,
    "Node": lambda peer: peer.runtime == "node",
}


class Lead(NamedTuple):
    """How many times better EchoMQ's median is than the rival's. Under 1, the rival wins."""

    ratio: float
    rival: System
    rival_median: float


class Failure(NamedTuple):
    system: str
    workload: str
    reason: str


@dataclass
class Results:
    samples: dict[Metric, dict[System, list[float]]] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    repeated: int = 0  # This and the next: runs that other guests of the host disturbed.
    disturbed: int = 0

    def add(self, metric: Metric, system: System, value: float) -> None:
        self.samples.setdefault(metric, {}).setdefault(system, []).append(value)

    def lead(self, metric: Metric, among: Callable[[System], bool]) -> Lead | None:
        ours = self.samples[metric].get(ECHOMQ)
        rivals = [
            (statistics.median(values), system)
            for other, by_system in self.samples.items()
            if other.name in metric.compared_with
            for system, values in by_system.items()
            if system.is_peer and among(system)
        ]
        if not ours or not rivals:
            return None
        best, rival = (min if metric.lower_is_better else max)(rivals, key=lambda pair: pair[0])
        ratio = statistics.median(ours) / best
        return Lead(1 / ratio if metric.lower_is_better else ratio, rival, best)

    def ratios(self, metric: Metric, commit: System) -> list[float]:
        """The working tree's figure divided by the commit's, for each round that has both."""
        ours, theirs = (self.samples[metric].get(system, []) for system in (ECHOMQ, commit))
        return [new / old for new, old in zip(ours, theirs, strict=False) if old]
