import pickle
import random
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from echomq.model.persistent.champ import Champ

seeded = settings(derandomize=True, deadline=None)


@dataclass(frozen=True)
class Key:
    """A key whose hash the test chooses."""

    hash: int
    name: int = 0

    def __hash__(self):
        return self.hash


# Hashes that part at the first level, in the middle, at the last bit, or never.
hashes = st.sampled_from([0, 1, 32, 33, 1 << 30, 1 << 60, -(1 << 63), -2])
keys = st.builds(Key, hashes, st.integers(0, 2)) | st.integers(-3, 70)
steps = st.lists(st.tuples(keys, st.none() | st.integers(0, 3)), min_size=10, max_size=60)


def history(steps):
    """Yield each version beside the dict that it should equal. A value of None deletes."""
    champ, expected = Champ(), {}
    for key, value in steps:
        if value is None:
            champ, expected = champ.delete(key), {k: v for k, v in expected.items() if k != key}
        else:
            champ, expected = champ.set(key, value), {**expected, key: value}
        yield champ, expected


def shape(node):
    entry_map, child_map, entries, children = node
    assert not entry_map & child_map
    return entry_map, child_map, frozenset(entries), [shape(child) for child in children]


def node_ids(node):
    return {id(node)}.union(*map(node_ids, node[3]))


@seeded
@given(steps)
def test_every_version_stays_equal_to_its_dict(steps):
    for champ, expected in list(history(steps)):
        assert len(champ) == len(list(champ)) == len(expected)
        assert dict(champ.items()) == dict(zip(champ, champ.values(), strict=True)) == expected
        for key, _ in steps:
            assert champ.get(key) == expected.get(key)
            assert (key in champ) == (key in expected)


@seeded
@given(steps)
def test_the_shape_depends_on_the_keys_and_not_on_the_history(steps):
    for champ, expected in history(steps):
        fresh = Champ(reversed(expected.items()))
        assert shape(champ._root) == shape(fresh._root)
        assert champ == fresh


@seeded
@given(steps)
def test_two_versions_are_equal_only_when_their_dicts_are(steps):
    versions = list(history(steps))
    for a, a_expected in versions:
        for b, b_expected in versions[::4]:
            assert (a == b) == (a == b_expected) == (a_expected == b_expected)


def test_keys_with_one_hash_are_kept_apart():
    a, b, c = (Key(5, name) for name in range(3))
    champ = Champ({a: "a", b: "b"})
    assert (champ[a], champ[b], champ.get(c, "absent")) == ("a", "b", "absent")
    assert champ.set(a, "new") == {a: "new", b: "b"}
    assert champ.delete(c) is champ
    assert champ.delete(a)._root == Champ({b: "b"})._root


def test_an_absent_key_differs_from_a_stored_none():
    champ = Champ({"here": None})
    assert "here" in champ
    assert champ.delete("absent") is champ
    with pytest.raises(KeyError, match="absent"):
        champ["absent"]


def test_an_update_copies_one_path_and_shares_the_rest():
    before = Champ((n, n) for n in range(32**3))
    for after in (before.set(7, "new"), before.set(32**3, "new"), before.delete(7)):
        assert len(node_ids(after._root) - node_ids(before._root)) <= 4


def test_a_large_map_empties_in_any_order():
    names = [f"job-{n}" for n in range(20_000)]
    champ = Champ(zip(names, names, strict=True))
    random.Random(0).shuffle(names)
    for name in names:
        assert champ[name] == name
        champ = champ.delete(name)
    assert (len(champ), champ._root) == (0, Champ()._root)


def test_a_pickled_map_is_rebuilt_for_the_hashes_that_its_keys_have_then():
    # A plain object hashes by address, so its copy stands in for text in another process.
    copy = pickle.loads(pickle.dumps(Champ((object(), n) for n in range(100))))
    assert sorted(copy[key] for key in copy) == list(range(100))
