"""How a stream's rows are shared among ranks."""

import itertools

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


def test_an_uncounted_stream_is_refused_on_several_ranks():
    with pytest.raises(ValueError, match=r"repeat\(\).take\(n\).*pad=False"):
        by_rank(stoker.stream(rows(0, 50)).filter(bool), 2, 4)


def test_ranks_that_do_not_divide_the_lanes_are_told_the_cost():
    with pytest.warns(stoker.StokerWarning, match="by 3 ranks.*lanes=24"):
        assert flat(by_rank(stoker.stream(rows(0, 60)), 3, 4, lanes=8)) == list(range(60))
