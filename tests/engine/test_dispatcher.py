import mmap
import os
import time

import numpy as np
import pytest

import stoker
from tests.support import wait_until


class Marked:
    """Notes in shared memory which samples have been loaded. Sample 0 waits until ``until`` others have been."""

    def __init__(self, length, size=8, until=0):
        self.loaded = np.frombuffer(mmap.mmap(-1, length), np.uint8)
        self.size, self.until = size, until

    def __len__(self):
        return len(self.loaded)

    def __getitem__(self, index):
        if index == 0:
            wait_until(lambda: self.loaded.sum() >= self.until)
        self.loaded[index] = 1
        return np.full(self.size, index % 256, np.uint8), index, os.getpid()


@pytest.mark.parametrize("size", [8, 1 << 20])
@pytest.mark.parametrize("executor", ["process", "thread"])
def test_one_slow_sample_idles_nobody_and_the_order_holds(size, executor):
    loader = stoker.Loader(Marked(300, size, until=200), None, workers=3, executor=executor)
    assert [index for _, index, _ in loader] == list(range(300))


def test_a_task_goes_to_whichever_worker_is_free():
    pids = [pid for _, _, pid in stoker.Loader(Marked(200, until=150), None, workers=2)]
    assert pids[:150].count(pids[0]) <= 16


def test_a_consumer_that_is_away_is_prefetched_for_only_a_few_batches():
    source = Marked(500, 4 << 20)
    batches = iter(stoker.Loader(source, None, workers=2))
    wait_until(lambda: source.loaded.sum() == 4)
    time.sleep(0.2)
    assert source.loaded.sum() == 4
    assert next(batches)[1] == 0


def test_prefetch_is_bounded_in_bytes():
    source, most_ahead = Marked(60, 20 << 20), 0
    for delivered, _ in enumerate(stoker.Loader(source, None, workers=4, memory_limit="100MB"), 1):
        time.sleep(0.02)
        most_ahead = max(most_ahead, int(source.loaded.sum()) - delivered)
    assert 1 <= most_ahead <= 4


def test_a_batch_over_the_limit_runs_alone_and_is_named():
    source, indices = Marked(6, 4 << 20), []
    with pytest.warns(stoker.StokerWarning, match=r"One batch takes 4\.0 MiB, but memory_limit is 1\.0 MiB"):
        for _, index, _ in stoker.Loader(source, None, workers=2, memory_limit="1MiB"):
            indices.append(index)
            assert source.loaded.sum() <= len(indices) + 1
    assert indices == list(range(6))


def test_tasks_too_long_for_the_socket_arrive_whole():
    batches = list(stoker.Loader(np.arange(3_000_000), 1_000_000, workers=2))
    assert np.array_equal(np.concatenate(batches), np.arange(3_000_000))


class Sleepy:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.3 if index == 7 else 0.005)
        return index


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2}, {"workers": 2, "executor": "thread"}])
def test_the_counters_tell_where_the_time_went(options):
    loader = stoker.Loader(Sleepy(), 3, **options)
    list(loader)
    report = loader.report()
    assert (report.batches, report.workers) == (4, options["workers"])
    assert report.seconds["fetch"] >= 0.355
    assert report.slowest[0][1] == "sample 7"
    assert report.to_dict()["seconds"] == report.seconds
    assert "4 batches" in str(report)
