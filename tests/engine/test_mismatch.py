import collections
import dataclasses

import numpy as np
import pytest

from stoker.engine.worker.mismatch import find_mismatch

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Record:
    image: np.ndarray


@pytest.mark.parametrize(
    ("first", "other", "expected"),
    [
        (np.ones(2), np.ones(3), "The sample is of shape (2,) in sample 10 but of shape (3,) in sample 12."),
        ({"a": [1]}, {"a": [1, 2]}, "['a'] is a sequence of length 1 in sample 10 but a sequence of length 2"),
        (collections.deque([1]), collections.deque(), "length 1 in sample 10 but a sequence of length 0"),
        ({"a": 1}, {}, "['a'] is present in sample 10 but missing"),
        ({}, {"a": 1}, "['a'] is missing in sample 10 but present"),
        ({"a": np.ones(1)}, {"extra": 0, "a": np.ones(2)}, "['a'] is of shape (1,)"),
        (Point(1, 2), Point(1, None), ".y is of shape () in sample 10 but None"),
        (Record(np.ones(1)), Record(np.ones(2)), ".image is of shape (1,)"),
        ([1, np.ones(1)], [1.5, np.ones(2)], "[1] is of shape (1,)"),
        (["a", np.ones(1)], [np.str_("b"), np.ones(2)], "[1] is of shape (1,)"),
        ([np.ones(1, "i4")], [np.ones(1, "f4")], "type int32 in sample 10 but of shape (1,) and type float32"),
        ({"a": 1}, [1], "The sample is a dict in sample 10 but a sequence"),
    ],
)
def test_the_field_that_matters_and_both_samples_are_named(first, other, expected):
    assert expected in find_mismatch([first, first, other], [10, 11, 12])


@pytest.mark.parametrize("samples", [[{"a": "x"}, {"a": "longer"}], {"not": "a list"}, [1, [2], 3], []])
def test_nothing_is_blamed_where_samples_agree_or_cannot_be_matched_to_indices(samples):
    assert find_mismatch(samples, [0, 1]) is None


def test_a_sample_that_contains_itself_does_not_hide_the_users_error():
    loop = []
    loop.append(loop)
    assert find_mismatch([loop, loop], [0, 1]) is None
