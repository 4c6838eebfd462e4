"""A persistent sorted set: a B+ tree of tuples, searched with `bisect`.

A node is the tuple ``(keys, children, size)``. A leaf has no children, and its keys are the items.
In a branch, each key is the largest item under the child at the same index. `size` counts the items
in or below the node. An update copies one path from the root and shares the rest.

Invariants:

- All leaves are at one depth.
- A node has at most `_MAX_WIDTH` keys. Every node but the root has at least `_MIN_WIDTH`.
- A root that is a branch has two or more children.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice, pairwise
from operator import eq, itemgetter
from typing import Any, Generic, Protocol, TypeAlias, TypeVar


class _Comparable(Protocol):
    def __lt__(self, other: Any, /) -> bool: ...


T = TypeVar("T", bound=_Comparable)

_Node: TypeAlias = tuple[tuple[Any, ...], tuple["_Node", ...], int]

_MAX_WIDTH = 64
_MIN_WIDTH = 16  # Well under half, so that a node does not split and merge by turns.

_size_of = itemgetter(2)


class SortedSet(Generic[T]):
    """An immutable ordered set whose updates return a new one in O(log n)."""

    __slots__ = ("_root",)

    def __init__(self, items: Iterable[T] = ()) -> None:
        run = tuple(item for item, _ in groupby(sorted(items)))
        self._root = _plant(_split(run, (), len(run)))

    def add(self, item: T) -> SortedSet[T]:
        """Return a set with `item`: this one, if it is present."""
        nodes = _add(self._root, item)
        return self._derive(_plant(nodes)) if nodes else self

    def discard(self, item: T) -> SortedSet[T]:
        """Return a set without `item`: this one, if it is absent."""
        root = _discard(self._root, item)
        return self if root is self._root else self._derive(root)

    def first(self) -> T | None:
        """Return the smallest item, or None when the set is empty."""
        keys, children, _ = self._root
        while children:
            keys, children, _ = children[0]
        return keys[0] if keys else None

    def last(self) -> T | None:
        """Return the largest item, or None when the set is empty."""
        keys = self._root[0]
        return keys[-1] if keys else None

    def at(self, index: int) -> T:
        """Return the item at a position in sorted order. A negative one counts from the end."""
        keys, children, size = self._root
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of range for a set of {size} items")
        index %= size
        while children:
            for child in children:
                if index < _size_of(child):
                    break
                index -= _size_of(child)
            keys, children, _ = child
        item: T = keys[index]
        return item

    def rank(self, item: T) -> int:
        """Count the items below `item`, which need not be present."""
        keys, children, _ = self._root
        below = 0
        while children:
            index = _route(keys, item)
            below += sum(map(_size_of, children[:index]))
            keys, children, _ = children[index]
        return below + bisect_left(keys, item)

    def iter_from(self, item: T) -> Iterator[T]:
        """Iterate lazily over the items that are not below `item`."""
        return chain.from_iterable(_leaves_from(self._root, item))

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(_leaves(self._root))

    def __len__(self) -> int:
        return self._root[2]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SortedSet):
            return NotImplemented
        return self._root is other._root or (len(self) == len(other) and all(map(eq, self, other)))

    def __repr__(self) -> str:
        return f"SortedSet({list(self)!r})"

    def _derive(self, root: _Node) -> SortedSet[T]:
        while len(root[1]) == 1:
            root = root[1][0]
        derived: SortedSet[T] = object.__new__(SortedSet)
        derived._root = root
        return derived


def _add(node: _Node, item: Any) -> tuple[_Node, ...]:
    """Return what replaces the node once it has `item`, or nothing if it had it already."""
    keys, children, size = node
    if children:
        index = _route(keys, item)
        nodes = _add(children[index], item)
        return nodes and _split(*_splice(node, index, index + 1, nodes), size + 1)
    index = bisect_left(keys, item)
    if _holds(keys, index, item):
        return ()
    return _split((*keys[:index], item, *keys[index:]), (), size + 1)


def _discard(node: _Node, item: Any) -> _Node:
    """Return the node without `item`: the same object, if it is absent. It may be too narrow."""
    keys, children, size = node
    if children:
        index = _route(keys, item)
        child = _discard(children[index], item)
        return node if child is children[index] else _shrink(node, index, child)
    index = bisect_left(keys, item)
    if not _holds(keys, index, item):
        return node
    return keys[:index] + keys[index + 1 :], (), size - 1


def _shrink(node: _Node, index: int, child: _Node) -> _Node:
    """Put back a child that lost an item, pooling it with a neighbour if it is too narrow."""
    _, children, size = node
    if len(child[0]) >= _MIN_WIDTH:
        return *_splice(node, index, index + 1, (child,)), size - 1
    start = max(index - 1, 0)
    left, right = (children[start], child) if index else (child, children[1])
    pooled = _split(left[0] + right[0], left[1] + right[1], left[2] + right[2])
    return *_splice(node, start, start + 2, pooled), size - 1


def _splice(
    branch: _Node, start: int, stop: int, nodes: tuple[_Node, ...]
) -> tuple[tuple[Any, ...], tuple[_Node, ...]]:
    """Return a branch's keys and children with `nodes` in place of a range of them."""
    keys, children, _ = branch
    return keys[:start] + _maxima(nodes) + keys[stop:], children[:start] + nodes + children[stop:]


def _split(keys: tuple[Any, ...], children: tuple[_Node, ...], size: int) -> tuple[_Node, ...]:
    """Make as few nodes of even width as will hold the keys and children."""
    if len(keys) <= _MAX_WIDTH:
        return ((keys, children, size),)
    parts = -(-len(keys) // _MAX_WIDTH)
    cuts = pairwise(len(keys) * part // parts for part in range(parts + 1))
    if children:
        return tuple((keys[a:b], children[a:b], sum(map(_size_of, children[a:b]))) for a, b in cuts)
    return tuple((keys[a:b], (), b - a) for a, b in cuts)


def _plant(nodes: tuple[_Node, ...]) -> _Node:
    """Add levels above sibling nodes until there is one root."""
    while len(nodes) > 1:
        nodes = _split(_maxima(nodes), nodes, sum(map(_size_of, nodes)))
    return nodes[0]


def _maxima(nodes: tuple[_Node, ...]) -> tuple[Any, ...]:
    if len(nodes) == 1:  # Nearly every call, so it is spared the generator.
        return nodes[0][0][-1:]
    return tuple(keys[-1] for keys, _, _ in nodes)


def _route(keys: tuple[Any, ...], item: Any) -> int:
    """Choose the child where `item` belongs: the last, if it is above them all."""
    return bisect_left(keys, item, 0, len(keys) - 1)


def _holds(keys: tuple[Any, ...], index: int, item: Any) -> bool:
    return index < len(keys) and keys[index] == item


def _leaves(node: _Node) -> Iterator[tuple[Any, ...]]:
    keys, children, _ = node
    if not children:
        yield keys
    for child in children:
        yield from _leaves(child)


def _leaves_from(node: _Node, item: Any) -> Iterator[tuple[Any, ...]]:
    keys, children, _ = node
    if not children:
        yield keys[bisect_left(keys, item) :]
        return
    index = _route(keys, item)
    yield from _leaves_from(children[index], item)
    for child in islice(children, index + 1, None):
        yield from _leaves(child)
