"""How a stream's rows are shared among ranks."""

import collections
import itertools

import numpy as np
import pytest

import stoker
from tests.streams.corpus import id_of, ranks, rows, write_corpus


def by_rank(stream, world, batch_size, **options):
    with ranks(stream, world, batch_size, **options) as loaders:
        found = [[list(map(id_of, batch)) for batch in loader] for loader in loaders]
        if stream.pipeline.is_counted:
            assert list(map(len, loaders)) == list(map(len, found))
        return found


def flat(found):
    return sorted(each for batches in found for batch in batches for each in batch)


@pytest.mark.parametrize(("count", "world", "size"), list(itertools.product([1, 25, 49, 50], [2, 4], [1, 6])))
def test_ranks_take_the_same_number_of_steps(count, world, size):
    stream = stoker.stream(rows(0, count)).shuffle()
    padded, dropped = by_rank(stream, world, size), by_rank(stream, world, size, drop_last=True)
    assert len(set(map(len, padded))) == 1
    assert set(flat(padded)) == set(range(count))
    assert len(flat(padded)) < count + world
    assert [list(map(len, each)) for each in dropped] == [[size] * (count // (world * size))] * world
    assert len(set(flat(dropped))) == len(flat(dropped))


@pytest.mark.parametrize("kind", ["parquet", "jsonl.zst"])
def test_without_padding_each_row_comes_once(tmp_path, kind):
    assert flat(by_rank(stoker.stream(write_corpus(tmp_path, kind)).shuffle(), 2, 7, pad=False)) == list(range(200))


def test_drop_last_loses_less_than_a_batch_of_an_uncounted_stream():
    (batches,) = by_rank(stoker.stream(rows(0, 500)).filter(lambda row: row["id"] % 80 > 30), 1, 16, drop_last=True)
    assert list(map(len, batches)) == [16] * (6 * 49 // 16)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("count", [0, 7, 100, 150, 1000])
def test_take_counts_rows_though_lanes_end_early_and_the_run_is_resumed(count, drop_last):
    stream = stoker.stream(rows(0, 800)).filter(lambda row: row["id"] % 8 == 3 or row["id"] < 80).take(count)
    found, state = [], None
    for steps in (3, 14, 1, None):
        with ranks(stream, 1, 6, state, drop_last=drop_last) as (loader,):
            batches = list(itertools.islice(iter(loader), steps))
            found, state = found + [id_of(row) for batch in batches for row in batch], loader.state_dict()
        if len(batches) != steps:
            break
    total = min(count, 170)
    assert len(set(found)) == len(found) == total - total % 6 * drop_last


def test_rows_that_a_filter_leaves_come_equally_often():
    stream = stoker.stream(range(800)).repeat().filter(lambda number: number % 2 == 0 or number < 80).take(16 * 440)
    assert set(collections.Counter(np.concatenate(list(stoker.Loader(stream, 64, workers=0)))).values()) == {16}


@pytest.mark.parametrize("seed", range(8))
def test_a_filter_that_leaves_few_rows_is_not_taken_to_leave_none(seed):
    stream = stoker.stream(range(16)).shuffle(seed).repeat().filter(lambda number: number == 5).take(16)
    assert list(stoker.Loader(stream, None, workers=0)) == [5] * 16


def test_an_uncounted_stream_is_refused_on_several_ranks():
    with pytest.raises(ValueError, match=r"repeat\(\).take\(n\).*pad=False"):
        by_rank(stoker.stream(rows(0, 50)).filter(bool), 2, 4)
    with pytest.raises(ValueError, match=r"take\(9\).*Put repeat"):
        by_rank(stoker.stream(rows(0, 50)).filter(bool).take(9), 2, 4, pad=False)


def test_ranks_that_do_not_divide_the_lanes_are_told_the_cost():
    with pytest.warns(stoker.StokerWarning, match="by 3 ranks.*lanes=24"):
        assert flat(by_rank(stoker.stream(rows(0, 60)), 3, 4, lanes=8)) == list(range(60))
