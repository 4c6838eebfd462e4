import random
from bisect import bisect_left
from functools import reduce
from itertools import islice
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from echomq.model.persistent import sortedset
from echomq.model.persistent.sortedset import SortedSet

seeded = settings(derandomize=True, deadline=None)
items = st.integers(0, 200)
runs = st.builds(lambda start, length: range(start, start + length), items, st.integers(0, 80))
steps = st.lists(
    st.tuples(st.sampled_from(["add", "discard"]), items)
    | st.tuples(st.just("add each"), st.lists(items) | runs)
    | st.tuples(st.just("discard the first"), st.integers(0, 40)),
    min_size=5,
    max_size=40,
)


def apply(actual, expected, verb, argument):
    """Take one step on a set and on the sorted list that it should equal."""
    if verb == "discard the first":
        return reduce(SortedSet.discard, expected[:argument], actual), expected[argument:]
    if verb == "add each":
        return reduce(SortedSet.add, argument, actual), sorted({*expected, *argument})
    model = set(expected)
    getattr(model, verb)(argument)
    return getattr(actual, verb)(argument), sorted(model)


def checked_height(node, is_root=True):
    keys, children, size = node
    assert len(keys) <= sortedset._MAX_WIDTH
    assert len(children) != 1 if is_root else len(keys) >= sortedset._MIN_WIDTH
    if not children:
        assert size == len(keys)
        return 1
    assert keys == tuple(child[0][-1] for child in children)
    assert size == sum(child[2] for child in children)
    (height,) = {checked_height(child, is_root=False) for child in children}
    return height + 1


def node_ids(node):
    return {id(node)}.union(*map(node_ids, node[1]))


@seeded
@given(runs, steps, items)
def test_every_version_stays_balanced_and_equal_to_its_sorted_list(start, steps, probe):
    # Narrow nodes give small examples a deep tree.
    with patch.multiple(sortedset, _MAX_WIDTH=4, _MIN_WIDTH=2):
        versions = [(SortedSet(start), list(start))]
        for step in steps:
            versions.append(apply(*versions[-1], *step))
        for actual, expected in versions:
            checked_height(actual._root)
            assert list(actual) == [actual.at(n) for n in range(len(actual))] == expected
            assert actual.first() == min(expected, default=None)
            assert actual.last() == max(expected, default=None)
            assert (probe in actual) == (probe in expected)
            assert actual.rank(probe) == bisect_left(expected, probe)
            assert list(actual.iter_from(probe)) == [item for item in expected if item >= probe]
            assert actual == SortedSet(expected)
            assert (actual == versions[0][0]) == (expected == list(start))


def test_a_set_grows_and_empties_in_any_order():
    pairs = [(n % 7, f"job-{n}") for n in range(10_000)]
    shuffle = random.Random(0).shuffle
    actual = SortedSet()
    shuffle(pairs)
    for pair in pairs:
        actual = actual.add(pair)
    assert list(actual) == sorted(pairs)
    shuffle(pairs)
    while pairs:
        actual = actual.discard(pairs.pop())
        if len(pairs) % 500 == 0:
            checked_height(actual._root)
            assert list(actual) == sorted(pairs)


def test_a_step_that_changes_nothing_returns_the_same_set():
    actual = SortedSet(range(1000))
    assert actual.add(5) is actual
    assert actual.discard(1000) is actual


def test_at_counts_from_either_end_and_no_further():
    actual = SortedSet("cab")
    assert (actual.at(-1), actual.at(-3)) == ("c", "a")
    for index in (3, -4):
        with pytest.raises(IndexError):
            actual.at(index)


def test_an_update_of_a_million_items_copies_a_few_nodes_and_shares_the_rest():
    before = SortedSet(range(0, 2_000_000, 2))
    assert checked_height(before._root) == 4
    assert (before.at(765_432), before.rank(1_001)) == (1_530_864, 501)
    assert list(islice(before.iter_from(1_001), 2)) == [1_002, 1_004]
    shared = node_ids(before._root)
    for after in (before.add(1_001), before.discard(1_000), before.add(2_000_000)):
        assert len(node_ids(after._root) - shared) <= 10
