"""``stoker.Loader``'s default collate."""

import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
from PIL import Image

from stoker import Loader
from stoker.loader.collate import collate

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    corner: float
    label: str

    def __post_init__(self):
        assert isinstance(self.corner, float)


@pytest.mark.parametrize("workers", [0, 1])
def test_nested_containers_keep_their_types(workers):
    def sample(at):
        return {
            "pair": Pair(np.full((2, 3), at, np.float16), [at, (True, None)]),
            "box": Box(at / 2, f"box {at}"),
            "ordered": collections.OrderedDict(raw=bytes([at])),
        }

    (batch,) = Loader(range(2), 2, transform=sample, workers=workers)
    assert type(batch["pair"]) is Pair
    assert (batch["pair"].left.shape, batch["pair"].left.dtype) == ((2, 2, 3), np.float16)
    numbers, (flags, nothing) = batch["pair"].right
    assert (type(batch["pair"].right), type(batch["pair"].right[1])) == (list, tuple)
    assert (numbers.tolist(), flags.dtype, nothing) == ([0, 1], bool, None)
    assert (type(batch["box"]), batch["box"].corner.tolist(), batch["box"].label) == (Box, [0, 0.5], ["box 0", "box 1"])
    assert batch["ordered"] == collections.OrderedDict(raw=[b"\0", b"\1"])


@pytest.mark.parametrize("workers", [0, 1])
def test_arrays_of_any_layout_are_stacked_as_numpy_would(workers):
    def sample(at):
        return [
            np.array(at),
            np.zeros((0, 3)),
            (np.arange(20_000).reshape(100, 200) + at).T[::-1],
            np.array([at], ">i4"),
            np.array([at], [np.int8, np.float32][at]),
            np.array(["a" * (at + 1)]),
            np.array([{"at": at}] * 10_000),
            np.array([at], "datetime64[s]"),
            np.array([(at, 0.5)], "i4,f4"),
            np.float32(at),
            [1, 2.5][at],
            Image.new("RGB", (3, 2), at),
        ]

    (batch,) = Loader(range(2), 2, transform=sample, workers=workers)
    for field, *rows in zip(batch, sample(0), sample(1), strict=True):
        expected = np.stack(rows)
        assert field.dtype.newbyteorder("=") == expected.dtype.newbyteorder("=")
        np.testing.assert_array_equal(field, expected)


def test_tensors_stay_tensors():
    batch = collate([torch.ones(2, dtype=torch.bfloat16)] * 3)
    assert (batch.dtype, batch.shape) == (torch.bfloat16, (3, 2))


def test_containers_that_cannot_be_rebuilt_become_plain_ones():
    assert [side.tolist() for side in collate([torch.Size([1, 2]), torch.Size([3, 4])])] == [[1, 3], [2, 4]]
    assert collate([types.MappingProxyType({"x": 1})])["x"].tolist() == [1]


@pytest.mark.parametrize(
    "other", [np.zeros(3), None, "text", [1, 2, 3]], ids=["shape", "none", "string", "longer list"]
)
def test_samples_that_disagree_are_named_with_the_field(other):
    with pytest.raises((ValueError, TypeError), match=r"(?s)field.*'x'") as caught:
        list(Loader([{"x": np.zeros(2)}, {"x": other}], 2))
    assert "sample 0" in str(caught.value) and "sample 1" in str(caught.value)


@pytest.mark.parametrize(
    "samples",
    [
        [{"a": 1}, {"b": 1}],
        [{"a": 1}, {"a": 1, "b": 1}],
        [(1,), (1, 2)],
        [1, None],
        [None, 1],
        [1, "a"],
        [(1, 2), "ab"],
    ],
    ids=str,
)
def test_samples_of_different_structure_never_make_a_batch(samples):
    with pytest.raises((ValueError, TypeError, KeyError)):
        collate(samples)


def test_an_object_that_cannot_be_collated_is_named_with_its_field():
    with pytest.raises(TypeError, match=r"\['x'\]\[0\] is a set.*collate="):
        collate([{"x": [{1}]}])
