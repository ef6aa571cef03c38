"""A Grain MapDataset as the source of stoker.Loader."""

import itertools

import grain
import pytest

import stoker

SPARSE = (
    grain.MapDataset.range(60).seed(1).shuffle().filter(lambda x: x % 5 == 0).random_map(lambda x, r: x + r.random())
)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch_size", [None, 4])
def test_the_elements_are_those_that_grain_yields(workers, batch_size):
    got = list(stoker.Loader(SPARSE, batch_size, transform=lambda x: -x, workers=workers))
    assert (got if batch_size is None else [x for batch in got for x in batch]) == [-x for x in SPARSE]
    assert batch_size is None or all(map(len, got))


def test_ranks_get_as_many_batches_and_together_every_element():
    ranks = [list(stoker.Loader(SPARSE, 2, shard=(rank, 3), workers=0)) for rank in range(3)]
    assert [len(batches) for batches in ranks] == [10] * 3
    assert {x for batches in ranks for batch in batches for x in batch} == set(SPARSE)
    unpadded = [x for rank in range(3) for x in stoker.Loader(SPARSE, None, shard=(rank, 3), pad=False, workers=0)]
    assert sorted(unpadded) == sorted(SPARSE)


@pytest.mark.filterwarnings("error::stoker.StokerWarning")
def test_an_endless_dataset_resumes_at_another_worker_count():
    assert list(SPARSE)  # This leaves generators in its pool, which must not tie batches to workers.
    first, second = (stoker.Loader(SPARSE.repeat(), None, workers=workers) for workers in (1, 0))
    elements = iter(first)
    head = list(itertools.islice(elements, 15))
    second.load_state_dict(first.state_dict())
    assert head + list(itertools.islice(second, 15)) == list(itertools.islice(SPARSE.repeat(), 30))


def test_none_from_any_other_source_is_a_sample():
    assert list(stoker.Loader([None, 1], None, workers=0)) == [None, 1]
