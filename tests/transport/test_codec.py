"""Any picklable result arrives equal, at the cost of one copy at most."""

import threading

import numpy as np
import pytest

import stoker
from stoker.loader.collate import collate
from tests.workers.probes import in_worker, in_workers, mapping_of


@pytest.mark.parametrize("side", [4, 200])
def test_arrays_of_every_layout_arrive_equal_and_writable(side):
    base = np.arange(side * side).reshape(side, side)
    arrays = [
        *(base, base.T, base[::-1, ::2], base[:0], np.array(3.5), np.broadcast_to(base[0], base.shape)),
        *(base.astype(kind) for kind in ("?", ">i4", "f2", "c16", "M8[s]", "U5", "S5", "O", "i2,f8", "g")),
        np.frombuffer(base.tobytes(), base.dtype),
        np.ma.masked_less(base, 3),
        base.astype("i2,f8").view(np.recarray),
    ]
    for theirs, ours in zip(in_worker(lambda: arrays), arrays, strict=True):
        np.testing.assert_array_equal(theirs, ours, strict=True)
        assert type(theirs) is type(ours)
        assert theirs.flags.writeable


def test_results_larger_than_a_socket_arrive_whole():
    result = [b"x" * (3 << 20), bytearray(b"y" * 100_000), "z" * 100_000, list(range(50_000))]
    assert in_worker(lambda: result) == result


def test_an_unpicklable_result_names_the_attribute_and_the_next_batch_still_comes():
    class Sample:
        def __init__(self):
            self.parts = [1, threading.Lock()]

    with stoker.Loader(range(2), None, transform=lambda at: at or {"meta": Sample()}, workers=1) as loader:
        batches = iter(loader)
        with pytest.raises(stoker.NotPicklable, match=r"batch\['meta'\]\.parts\[1\] \(a lock\)"):
            next(batches)
        assert next(batches) == 1


def test_the_default_collate_costs_no_copy_and_a_custom_one_costs_one(copied):
    def sample(index):
        return np.full(10_000, index)

    batches = in_workers(sample, 12, batch_size=4)
    assert copied() == 0
    assert "stoker-arena" in mapping_of(batches[0])[1]
    batches = in_workers(sample, 12, batch_size=4, collate=np.stack)
    assert copied() == sum(batch.nbytes for batch in batches)
    assert "stoker-arena" in mapping_of(batches[0])[1]


def test_a_batch_and_a_view_of_it_both_arrive():
    def with_views(samples):
        batch = collate(samples)
        return batch, batch.reshape(-1), batch[1:]

    for index, parts in enumerate(in_workers(lambda at: np.full(9000, at // 2), 20, batch_size=2, collate=with_views)):
        assert all((part == index).all() for part in parts)
