"""Workers may use threads, whatever pools the parent has run."""

import signal

import numpy as np
import pytest
import threadpoolctl

from tests.workers.probes import in_worker


def test_threads_per_worker_sizes_blas_after_the_parent_used_it(start):
    matrix = np.ones((300, 300))
    before = threadpoolctl.threadpool_info()
    assert (matrix @ matrix)[0, 0] == 300

    def multiply():
        sizes = {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if "numpy" in pool["filepath"]}
        return (matrix @ matrix)[0, 0], sizes

    assert in_worker(multiply, start=start, threads_per_worker=2, timeout=60) == (300, {2})
    assert threadpoolctl.threadpool_info() == before


def test_a_fixed_worker_count_gets_one_thread_each():
    assert in_worker(lambda: {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}) == {1}


@pytest.mark.parametrize("by_hand", [False, True])
def test_torch_runs_parallel_regions_after_the_parent_did(by_hand):
    torch = pytest.importorskip("torch")

    def compute():
        if by_hand:
            torch.set_num_threads(24)
        return int(torch.ones(1 << 20).add(1).sum()), torch.get_num_threads()

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert torch.ones(1 << 20).add(1).sum() == 2 << 20
        assert in_worker(compute, threads_per_worker=3, timeout=60) == (2 << 20, 24 if by_hand else 3)
        assert (torch.ones(1 << 20).add(1).sum(), torch.get_num_threads()) == (2 << 20, 2)
    finally:
        torch.set_num_threads(before)


def test_opencv_runs_in_parallel_after_the_parent_did(start):
    cv2 = pytest.importorskip("cv2")

    def resize():
        return int(cv2.resize(np.ones((1000, 1000), np.uint8), (1500, 1500)).sum()), cv2.getNumThreads()

    total, threads = resize()
    assert in_worker(resize, start=start, threads_per_worker=3, timeout=60) == (total, 3)
    assert resize() == (total, threads)


def test_samples_load_on_the_main_thread_so_that_signal_handlers_work(start):
    def handle():
        caught = []
        signal.signal(signal.SIGALRM, lambda number, _: caught.append(number))
        signal.raise_signal(signal.SIGALRM)
        return caught

    assert in_worker(handle, start=start) == [signal.SIGALRM]
