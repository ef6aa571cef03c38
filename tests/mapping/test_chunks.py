import heapq

import pytest

from stoker.engine.chunker import Chunker
from stoker.mapping.chunks import Backlog, ChunkResult, Partition


def simulate(rows, cost, workers):
    """The share of the time that workers are busy, and the number of chunks. ``cost`` is of a range of rows."""
    partition = Partition.of(rows, 10, sorts=False)
    backlog, chunker = Backlog(partition), Chunker(partition.unit)
    running, now, count = [], 0.0, 0
    while backlog.done < rows:
        while len(running) < workers and (taken := backlog.take(chunker.size(left=backlog.left, workers=workers))):
            stop, limit = taken.stop, chunker.patience(len(taken), now)
            while stop - taken.start > 10 and cost(taken.start, stop - 10) > limit:
                stop -= max(10, (stop - taken.start) // 200 * 10)
            seconds = cost(taken.start, stop)
            heapq.heappush(running, (now + seconds + 0.0005, ChunkResult(taken.start, stop, taken.stop, seconds, None)))
        now, done = heapq.heappop(running)
        backlog.settle(done)
        chunker.observe(done.stop - done.start, done.seconds, now)
        count += 1
    return cost(0, rows) / (now * workers), count


@pytest.mark.parametrize("costly", [range(250_000), range(750_000, 1_000_000), range(600_000, 620_000)])
@pytest.mark.parametrize("workers", [2, 32])
def test_workers_stay_busy_wherever_the_costly_rows_are(costly, workers):
    def cost(start, stop):
        return (stop - start) * 1e-6 + 0.005 * len(range(max(start, costly.start), min(stop, costly.stop)))

    assert simulate(1_000_000, cost, workers)[0] > 0.95


def test_the_number_of_chunks_follows_the_time_and_not_the_rows():
    busy, count = simulate(10**9, lambda start, stop: (stop - start) * 1e-6, 8)
    assert busy > 0.99
    assert count < 3000


def test_a_chunk_is_handed_back_after_twice_its_expected_time_but_not_at_a_hiccup():
    chunker = Chunker(1)
    chunker.observe(items=10, seconds=0.01, elapsed=0.0)
    assert [chunker.patience(rows, 0.0) for rows in (1, 50, 10_000)] == pytest.approx([0.04, 0.1, 0.2])
