"""Laying a flow out from left to right, each job after those that it depends on."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean

from echomq.inspection import FlowGraph, FlowNode
from echomq.queue.dependencies import URGENCY

WIDTH, HEIGHT = 156, 46  # Of one job's box.
_ACROSS, _DOWN, _MARGIN = WIDTH + 44, HEIGHT + 12, 20
_LABEL = 17


@dataclass(frozen=True)
class Box:
    node: FlowNode
    x: float
    y: float

    @property
    def label(self) -> str:
        name = (self.node.task or self.node.id).rpartition(".")[2]
        return name if len(name) <= _LABEL else name[: _LABEL - 1] + "…"


@dataclass(frozen=True)
class Layout:
    width: float
    height: float
    boxes: list[Box]
    edges: list[str]  # SVG paths.
    truncated: bool
    box_size = WIDTH, HEIGHT


def lay_out(graph: FlowGraph) -> Layout:
    columns = _columns(graph)
    tallest = max(map(len, columns))
    boxes: dict[str, Box] = {}

    def level_of_parents(node: FlowNode) -> float:
        levels = [boxes[a].y for a, b in graph.edges if b == node.id and a in boxes]
        return fmean(levels) if levels else tallest * _DOWN

    for depth, column in enumerate(columns):
        # Beside their parents, so that few lines cross; and then the most urgent on top.
        column.sort(key=lambda node: URGENCY.index(node.state))
        for row, node in enumerate(sorted(column, key=level_of_parents)):
            y = _MARGIN + (row + (tallest - len(column)) / 2) * _DOWN
            boxes[node.id] = Box(node, _MARGIN + depth * _ACROSS, y)
    return Layout(
        width=(len(columns) - 1) * _ACROSS + WIDTH + 2 * _MARGIN,
        height=(tallest - 1) * _DOWN + HEIGHT + 2 * _MARGIN,
        boxes=[*boxes.values()],
        edges=[_curve(boxes[a], boxes[b]) for a, b in graph.edges],
        truncated=graph.truncated,
    )


def _columns(graph: FlowGraph) -> list[list[FlowNode]]:
    """Each job goes as far right as it can, so that few lines have to pass a column."""
    depths: dict[str, int] = {}
    for node in reversed(graph.nodes):
        before_dependants = (depths[b] - 1 for a, b in graph.edges if a == node.id)
        depths[node.id] = min(before_dependants, default=node.depth)
    deepest = max(depths.values())
    return [[n for n in graph.nodes if depths[n.id] == depth] for depth in range(deepest + 1)]


def _curve(parent: Box, child: Box) -> str:
    x1, y1, x2, y2 = parent.x + WIDTH, parent.y + HEIGHT / 2, child.x, child.y + HEIGHT / 2
    if x2 - x1 > _ACROSS and y1 == y2:  # Straight, it would be hidden by the boxes in between.
        return f"M{x1} {y1}C{x1 + 10} {y1 - HEIGHT} {x2 - 10} {y2 - HEIGHT} {x2} {y2}"
    middle = (x1 + x2) / 2
    return f"M{x1} {y1}C{middle} {y1} {middle} {y2} {x2} {y2}"
