"""The benchmark's own checks, which its figures rest on."""

from itertools import chain, islice

import pytest

from benchmarks.streams import consumer as consumers
from benchmarks.streams.consumer import Batch, Consumer, Job
from benchmarks.streams.data import Shards

SHARDS = Shards("parquet", 4, 128, distinct=2)


class Listed(Consumer):
    def open(self, numbers, _):
        return lambda: (Batch(part, ["text"]) for part in (numbers[:256], numbers[256:]))


@pytest.fixture
def started(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_BENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(consumers.gc, "freeze", lambda: None)
    consumer = Listed()

    def start(numbers):
        consumer.choose(Job(SHARDS))
        consumer.start((list(numbers), ""))
        return consumer

    yield start
    consumer.close()


def test_an_epoch_of_the_generated_files_passes(started):
    import stoker

    consumer = started([])
    numbers = [row["id"] for row in stoker.stream(consumer.folder)]
    assert started(numbers).epoch().count == SHARDS.total


def test_a_lost_row_fails(started):
    with pytest.raises(AssertionError, match="0 too many and 1 missing"):
        started(islice(chain(range(256), range(256)), 511)).epoch()


def test_a_repeated_row_fails_even_in_part_of_an_epoch(started):
    with pytest.raises(AssertionError, match="254 too many"):
        started([0] * 512).epoch(limit=0)


def test_labels_are_counted_by_shard(started):
    consumer = started(sorted([*range(256)] * 2))
    consumer.epoch()
    assert consumer.labels() == 1
    consumer = started([*range(256)] * 2)
    consumer.epoch()
    assert consumer.labels() == 2
