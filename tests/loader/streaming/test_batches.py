"""A stream's epochs when things go wrong, and the processes behind them."""

import functools
import os
import random
import time

import numpy as np
import psutil
import pytest
import torch

import stoker
from tests.streams.corpus import ids, ranks, rows, write_corpus
from tests.support import descendants, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")


def fails_at_50(row):
    if row["id"] == 50:
        raise KeyError("bad row")
    return row


def all_fail_at_50(batch):
    for each in batch["id"]:
        fails_at_50({"id": each})
    return batch


FAILING = {
    "map": lambda stream: stream.map(fails_at_50),
    "filter": lambda stream: stream.filter(fails_at_50),
    "batched": lambda stream: stream.map(all_fail_at_50, batch_size=16),
}


@pytest.fixture(scope="module")
def parquet(tmp_path_factory):
    return stoker.stream(write_corpus(tmp_path_factory.mktemp("corpus"), "parquet"))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stage", FAILING)
def test_a_failing_row_is_named_or_skipped(parquet, stage, workers):
    stream = FAILING[stage](parquet.shuffle())
    with pytest.raises(KeyError, match=r"row 7 of .*002\.parquet"):
        list(stoker.Loader(stream, 8, workers=workers))
    with stoker.Loader(stream, 8, workers=workers, on_error="skip") as loader:
        assert sorted(ids(loader)) == [at for at in range(200) if at != 50]
        assert [each["sample"].endswith("002.parquet") for each in loader.report().skipped] == [True]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failed_block_does_not_pass_for_the_end_of_the_epoch(workers):
    with stoker.Loader(stoker.stream(range(3000)).filter(lambda at: 1 / (at - 2900)), 8, workers=workers) as loader:
        batches = iter(loader)
        with pytest.raises(ZeroDivisionError):
            list(batches)
        with pytest.raises(stoker.StokerError):
            next(batches)
        assert not loader.state_dict()["loader"]["finished"]


def test_a_batched_map_that_fails_changes_its_other_rows_only_once():
    def ended(batch):
        for each in batch:
            each.append(1 / (each[0] - 3) * 0)
        return batch

    stream = stoker.stream(range(8)).map(lambda at: [at]).map(ended, batch_size=8)
    found = list(stoker.Loader(stream, None, workers=0, lanes=1, on_error="skip"))
    assert found == [[at, 0] for at in range(8) if at != 3]


def test_ranks_keep_step_when_a_whole_batch_is_skipped():
    with ranks(stoker.stream(rows(0, 60)).map(fails_at_50), 2, 1, on_error="skip") as loaders:
        assert [len(list(loader)) for loader in loaders] == [30, 30]


@pytest.mark.parametrize("stage", ["map", "filter"])
def test_skipping_stops_when_most_rows_fail(stage):
    stream = getattr(stoker.stream(range(500)), stage)(lambda number: 1 / (number % 10 == 0))
    with pytest.raises(stoker.TooManyFailures):
        list(stoker.Loader(stream, 8, workers=0, on_error="skip"))


@pytest.mark.parametrize("stage", ["map", "filter"])
def test_a_row_that_kills_every_worker_is_named_or_skipped(stage):
    stream = getattr(stoker.stream(range(1, 80)), stage)(lambda number: os._exit(3) if number == 41 else number)
    with pytest.raises(stoker.WorkerCrashed, match="sample 40 "):
        list(stoker.Loader(stream, 8, workers=2))
    found = np.concatenate(list(stoker.Loader(stream, 8, workers=2, on_error="skip")))
    assert sorted(found) == [each for each in range(1, 80) if each != 41]


@pytest.mark.parametrize("stage", ["map", "filter"])
def test_a_row_that_hangs_times_out(stage):
    stream = getattr(stoker.stream(range(40)), stage)(lambda number: time.sleep(100) if number == 9 else 1)
    with pytest.raises(stoker.LoaderTimeout):
        list(stoker.Loader(stream, 8, workers=1, timeout=0.5, retries=0))


@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz"])
def test_a_cut_shard_is_named_or_skipped(tmp_path, kind):
    cut = write_corpus(tmp_path, kind) / f"002.{kind}"
    cut.write_bytes(cut.read_bytes()[:-20])
    stream = stoker.stream(tmp_path).shuffle()
    with pytest.raises(stoker.ShardError, match=cut.name):
        list(stoker.Loader(stream, 8))
    with stoker.Loader(stream, 8, on_error="skip") as loader:
        assert sorted(ids(loader)) == [*range(43), *range(114, 200)]
        assert [each["sample"] for each in loader.report().skipped] == [str(cut)]


def test_a_missing_shard_is_never_skipped(tmp_path):
    stream = stoker.stream(write_corpus(tmp_path, "jsonl"))
    (tmp_path / "003.jsonl").unlink()
    with pytest.raises(stoker.FetchError, match=r"003\.jsonl"):
        list(stoker.Loader(stream, 8, on_error="skip"))


def reader_of(batches):
    return psutil.Process(batches.order.epoch._reader.pid)


@pytest.mark.parametrize("stage", ["repeat", "map", "filter"])
def test_the_death_of_the_reader_process_changes_nothing(tmp_path, stage):
    stream = stoker.stream(write_corpus(tmp_path, "jsonl.gz")).shuffle().repeat()
    stream = (stream if stage == "repeat" else getattr(stream, stage)(dict)).take(6000)
    with stoker.Loader(stream, 50, workers=2) as loader:
        expected = ids(loader)
        loader.set_epoch(0)
        batches = iter(loader)
        found = ids([next(batches)])
        reader_of(batches).kill()
        assert found + ids(batches) == expected
        assert loader.report().deaths == 1


def with_pid(row):
    return {**row, "pid": os.getpid()}


@pytest.mark.parametrize("in_blocks", [False, True])
def test_persistent_workers_serve_every_epoch_and_give_the_same_batches(parquet, in_blocks):
    stream = parquet.shuffle().map(with_pid)
    stream = stream.flat_map(lambda row: [row]) if in_blocks else stream
    with stoker.Loader(stream, 8, workers=1, persistent_workers=True) as kept, stoker.Loader(stream, 8) as plain:
        next(iter(kept)), next(iter(plain))
        epochs = [list(kept), list(kept)]
        assert list(map(ids, epochs)) == [ids(plain), ids(plain)]
        assert len({int(pid) for epoch in epochs for batch in epoch for pid in batch["pid"]} - {os.getpid()}) == 1


def test_an_iterator_that_is_dropped_takes_its_processes_with_it(parquet):
    loader = stoker.Loader(parquet.filter(bool).map(dict).repeat(), 8, workers=1)
    batches = iter(loader)
    next(batches)
    assert descendants()
    del batches
    wait_until(lambda: not descendants())


def noisy(generator, row):
    return {"id": row["id"], "noise": generator.random() + random.random() + torch.rand(()).item()}


class Noisy:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 60

    def __getitem__(self, at):
        return noisy(self.generator, {"id": at})


@pytest.mark.parametrize(
    "stream", [stoker.stream(Noisy()), stoker.stream(rows(0, 60)).map(functools.partial(noisy, random.Random(0)))]
)
def test_generators_that_user_code_holds_follow_the_rows_place(stream):
    runs = [{"workers": 0}, {"workers": 2}, {"workers": "auto"}]
    found = [
        [each for batch in stoker.Loader(stream, 4 + at, **run) for each in batch["noise"]]
        for at, run in enumerate(runs)
    ]
    assert found[0] == found[1] == found[2]
    assert len(set(found[0])) == 60


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 1}, {"workers": 2, "executor": "thread"}])
@pytest.mark.parametrize("stage", ["repeat", "map", "filter"])
def test_batches_go_to_a_device(parquet, stage, options):
    stream = parquet if stage == "repeat" else getattr(parquet, stage)(dict)
    batches = list(stoker.Loader(stream, 16, device="cpu", **options))
    assert {type(batch["id"]) for batch in batches} == {torch.Tensor}
    assert sorted(ids(batches)) == list(range(200))


def test_the_report_gives_the_time_of_each_stage(parquet):
    def slow(row):
        time.sleep(0.002)
        return row

    with stoker.Loader(parquet.filter(slow).map(dict), 8, workers=2) as loader:
        count, report = len(list(loader)), loader.report()
    assert report.batches == count
    assert report.seconds["filter slow"] >= 0.4
    assert {"read", "map dict", "open shards"} <= set(report.seconds)
    assert "filter slow" in str(report)
