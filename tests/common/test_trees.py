import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from stoker.common import trees
from stoker.device.copies import transfer_to
from stoker.loader.collate import collate

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    left: object
    right: object


@dataclasses.dataclass(slots=True)
class Slots:
    left: object
    right: object


class Items(list):
    def __repr__(self):
        return f"Items{list(self)}"


CONTAINERS = [
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    lambda a, b: Items([a, b]),
    lambda a, b: {"b": a, 1: b},
    lambda a, b: collections.OrderedDict(z=a, a=b),
    lambda a, b: collections.defaultdict(list, x=a, y=b),
    lambda a, b: collections.UserDict(x=a, y=b),
    lambda a, b: types.MappingProxyType({"x": a, "y": b}),
    lambda a, b: {"empty": ({}, [], ()), "both": (a, b)},
    Pair,
    Box,
    Slots,
]


def random_tree(seed, leaf):
    """A seed gives one nesting, whose leaves are ``leaf(0)``, ``leaf(1)`` and so on."""
    rng, numbers = np.random.default_rng(seed), iter(range(1000))

    def grow(depth):
        if depth and (not rng.integers(4) or depth == 4):
            return leaf(next(numbers))
        return CONTAINERS[rng.integers(len(CONTAINERS))](grow(depth + 1), grow(depth + 1))

    return grow(0)


def rows(node, path=""):
    return trees.split(rows, node, 3, path) if trees.is_container(node) else node.tolist()


def labelled_leaves(node, path):
    if not trees.is_container(node):
        return [(path, node)]
    return [each for key, child in trees.items(node) for each in labelled_leaves(child, path + trees.label(node, key))]


@pytest.mark.parametrize("seed", range(60))
def test_every_walk_agrees_on_any_nesting_and_keeps_its_types(seed):
    samples = [random_tree(seed, lambda number, row=row: 10 * number + row) for row in range(3)]
    before, batch = repr(samples), collate(samples)
    assert repr(batch) == repr(random_tree(seed, lambda number: 10 * number + np.arange(3)))
    assert repr(rows(batch)) == before
    assert repr(trees.map_leaves(lambda leaf: leaf + 2, samples[0])) == repr(samples[2])
    assert repr(transfer_to("cpu")(batch)) == repr(random_tree(seed, lambda number: 10 * number + torch.arange(3)))
    leaves = labelled_leaves(samples[0], "sample")
    assert [leaf for _, leaf in leaves] == list(range(0, 10 * len(leaves), 10))
    assert all(eval(path, {"sample": samples[0]}) == leaf for path, leaf in leaves)
    assert repr(samples) == before


@pytest.mark.parametrize("leaf", ["text", b"bytes", None, {1}, range(2), np.zeros(2), torch.zeros(2), Box], ids=repr)
def test_anything_else_is_a_leaf(leaf):
    assert not trees.is_container(leaf) and not list(trees.items(leaf))
    assert trees.map_leaves(lambda each: [each], leaf)[0] is leaf


@pytest.mark.parametrize("base", [dict, collections.UserDict, collections.OrderedDict])
def test_a_subclass_of_a_dict_keeps_its_attributes(base):
    class Encoded(base):
        pass

    encoded = Encoded(ids=1)
    encoded.offsets = "kept"
    mapped = trees.map_leaves(lambda leaf: leaf + 1, encoded)
    assert (type(mapped), dict(mapped), mapped.offsets, encoded["ids"]) == (Encoded, {"ids": 2}, "kept", 1)


def test_a_named_tuple_does_not_convert_its_values_a_second_time():
    class Scaled(Pair):
        def __new__(cls, left, right):
            return super().__new__(cls, left / 255, right)

    batch = collate([Scaled(255, 0)])
    assert (type(batch), batch.left.tolist()) == (Scaled, [1])


def test_a_named_tuple_has_the_attributes_that_its_constructor_sets():
    class Counted(Pair):
        def __new__(cls, left, right):
            self = super().__new__(cls, left, right)
            self.total = np.sum(left)
            return self

    batch = collate([Counted(1, 0), Counted(2, 0)])
    assert (type(batch), batch.total) == (Counted, 3)


def test_a_tuple_with_fields_and_no_make_keeps_its_type():
    class Bunch(tuple):
        _fields = ("left", "right")

        def __new__(cls, left, right):
            return super().__new__(cls, (left, right))

    assert type(collate([Bunch(1, 2), Bunch(3, 4)])) is Bunch


def test_a_tensordict_keeps_its_batch_size():
    batch = {"inner": TensorDict({"x": torch.ones(4, 2)}, [4])}
    mapped = trees.map_leaves(lambda leaf: leaf + 1, batch)["inner"]
    assert (mapped.batch_size, mapped["x"].sum()) == ((4,), 16)
    assert collate([batch] * 3)["inner"].batch_size == (3, 4)


def test_a_size_counts_arrays_and_strings_wherever_they_are():
    holder = types.SimpleNamespace(array=np.zeros(10), number=5)
    assert trees.size_of({"a": (np.zeros(2), "abc"), "b": Box(holder, None), "c": [b"xy"] * 1000}) == 16 + 3 + 80 + 2000
    loop = []
    loop.append(loop)
    assert trees.size_of(loop) == 0
