import collections
import datetime
import decimal

import numpy as np
import pytest

from stoker.loader.collate import collate
from stoker.streams.batching import collate_rows


def batch_of(rows):
    return collate_rows(rows, collate)


def column_of(values):
    return batch_of([{"x": each} for each in values])["x"]


def same(ours, theirs):
    if isinstance(theirs, np.ndarray):
        return type(ours) is np.ndarray and ours.dtype == theirs.dtype and np.array_equal(ours, theirs)
    if isinstance(theirs, dict):
        return type(ours) is type(theirs) and same(list(ours.items()), list(theirs.items()))
    if isinstance(theirs, (list, tuple)):
        return type(ours) is type(theirs) and len(ours) == len(theirs) and all(map(same, ours, theirs))
    return ours == theirs


Pair = collections.namedtuple("Pair", "image label")


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"id": n, "text": str(n), "jpg": b"x", "score": n / 2, "ok": n > 0, "meta": {"width": n}},
        lambda n: collections.OrderedDict(tokens=np.full(3, n, np.int32), half=np.float16(n)),
        lambda n: (np.full((2, 2), n), n, {"name": str(n)}),
        lambda n: [np.full((2, 2), n), n],
        lambda n: {"views": [np.full(2, n), np.full(3, n)]},
        lambda n: Pair(np.full(2, n), n),
        lambda n: n,
        str,
    ],
)
def test_regular_rows_give_what_the_loader_gives_for_any_source(make):
    rows = list(map(make, range(3)))
    assert same(batch_of(rows), collate(rows))


def test_a_field_that_a_row_lacks_is_none_there():
    rows = [{"a": 1, "b": "x"}, {"c": b"y", "a": 2}, {"b": "z", "a": 3}]
    assert same(batch_of(rows), {"a": np.array([1, 2, 3]), "b": ["x", None, "z"], "c": [None, b"y", None]})


def test_fields_are_matched_by_name_in_any_order():
    assert batch_of([{"a": "1", "b": "2"}, {"b": "4", "a": "3"}]) == {"a": ["1", "3"], "b": ["2", "4"]}


@pytest.mark.parametrize(
    "values",
    [
        [1, None],
        [None, None],
        [np.ones(2), None],
        [{"a": 1}, None],
        [1, "a"],
        [1.5, b"a"],
        [1, [2]],
        [2**60 + 1, 0.5],
        [[1, 2], [3]],
        [[], []],
        [["a"], ["b"]],
        [[1, None], [2, 3]],
        [[{"role": "user"}], [{"role": "system"}]],
        [{"a": 1}, {"b": 2}],
        [(1, 2), (3,)],
        [np.ones(2), np.ones(3)],
        [datetime.date(2020, 1, 1)] * 2,
        [decimal.Decimal("0.1")] * 2,
    ],
    ids=repr,
)
def test_values_that_no_array_holds_stay_a_list_of_themselves(values):
    for ordered in (values, values[::-1]):
        for column in (column_of(ordered), batch_of([(each, 0) for each in ordered])[0]):
            assert type(column) is list
            assert list(map(id, column)) == list(map(id, ordered))


def test_lists_of_numbers_of_one_length_are_the_rows_of_an_array():
    assert same(column_of([[1, 2, 3], [4, 5, 6]]), np.array([[1, 2, 3], [4, 5, 6]]))
    assert same(batch_of([[1, 2.5], [3, 4]]), np.array([[1, 2.5], [3, 4]]))


def test_whole_numbers_among_fractions_become_floats_as_json_writes_them():
    assert same(column_of([1, 0.5]), np.array([1.0, 0.5]))


def test_tensors_are_stacked_if_their_shapes_agree():
    torch = pytest.importorskip("torch")
    assert torch.equal(column_of([torch.ones(2), torch.ones(2)]), torch.ones(2, 2))
    assert [len(each) for each in column_of([torch.ones(2), torch.ones(3)])] == [2, 3]
