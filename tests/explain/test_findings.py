"""Each finding, on a program that has the fault and on one that does not."""

import io
import os
import random
import socket
import sqlite3
import threading
import time

import lmdb
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch._subclasses import FakeTensorMode
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, SequentialSampler, get_worker_info

import stoker
from stoker.engine.task import Timing
from stoker.explain import machine, speed
from stoker.system import limits
from stoker.torch import DataLoader


class Rows:
    """Sample ``i`` is ``read(self, i)``."""

    def __init__(self, length=16, read=lambda self, index: index, **held):
        self.length, self.read = length, read
        vars(self).update(held)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(self, index)


def found(loader, code, epochs=1):
    for _ in range(epochs):
        for _ in loader:
            pass
    return next((each for each in loader.report().findings if each.code == code), None)


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(3000))
    return 0


@pytest.fixture
def one_core():
    allowed = limits.allowed_cpus()
    os.sched_setaffinity(0, {min(allowed)})
    yield
    os.sched_setaffinity(0, allowed)


@pytest.fixture
def write_kernel_file(tmp_path, monkeypatch):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    monkeypatch.setattr(machine, "ROOT", str(tmp_path))
    return write


def test_computing_workers_beyond_the_cores_are_too_many_and_waiting_ones_are_not(one_core):
    computing, waiting = Rows(40, lambda *_: spin(0.005)), Rows(40, lambda *_: time.sleep(0.01) or 0)
    finding = found(stoker.Loader(computing, workers=4), "too-many-workers")
    assert finding.numbers == {"ranks": 1, "workers": 4, "threads": 1, "cores": 1}
    assert not found(stoker.Loader(computing, workers=1), "too-many-workers")
    assert not found(stoker.Loader(waiting, workers=4), "too-many-workers")


def test_the_other_ranks_workers_count(one_core, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    ranks = [stoker.Loader(Rows(20, lambda *_: spin(0.005)), workers=1) for _ in range(3)]
    list(zip(*ranks, strict=True))
    assert "3 ranks x 1 worker x" in found(ranks[0], "too-many-workers", epochs=0).evidence


def test_threads_that_the_dataset_starts_itself_count(one_core):
    def multiply(rows, index):
        torch.set_num_threads(4)
        return float(rows.table.sin_().sin_().sin_()[0])

    rows = Rows(40, multiply, table=torch.ones(1 << 21))
    assert found(stoker.Loader(rows, workers=1), "too-many-workers").numbers["threads"] >= 3


@pytest.mark.parametrize(("each_period", "throttled"), [(1, True), (0, False)])
def test_throttling_counts_only_while_the_loader_runs(write_kernel_file, each_period, throttled):
    write_kernel_file("proc/self/cgroup", "0::/\n")
    write_kernel_file("proc/self/mountinfo", "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n")
    write_kernel_file("sys/fs/cgroup/cpu.max", "50000 100000\n")

    def read(rows, index):
        counts = f"nr_periods {100 + index}\nnr_throttled {100 + each_period * index}\n"
        write_kernel_file("sys/fs/cgroup/cpu.stat", counts)
        return time.sleep(0.01) or 0

    finding = found(stoker.Loader(Rows(35, read), workers=0), "cpu-throttled")
    assert (finding is not None and "0.5 cores" in finding.evidence) == throttled


@pytest.mark.parametrize("governor", ["powersave", "performance"])
def test_a_power_saving_governor_is_named(write_kernel_file, governor):
    write_kernel_file(f"sys/devices/system/cpu/cpu{min(limits.allowed_cpus())}/cpufreq/scaling_governor", governor)
    assert bool(found(stoker.Loader(Rows(), workers=0), "power-saving")) == (governor == "powersave")


@pytest.mark.parametrize("workers", [0, 1])
def test_time_in_the_kernel_is_told_from_time_in_user_code(workers):
    def in_kernel(rows, index):
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            os.urandom(1 << 18)
        return 0

    assert found(stoker.Loader(Rows(40, in_kernel), workers=workers), "kernel-time")
    assert not found(stoker.Loader(Rows(40, lambda *_: spin(0.02)), workers=workers), "kernel-time")


@pytest.mark.parametrize("one_at_a_time", [True, False])
def test_storage_that_gains_nothing_from_more_readers_is_contended(one_at_a_time):
    queue, free_at = threading.Lock(), [0.0]

    def read(rows, index):
        with queue:
            now = time.monotonic()
            done = free_at[0] = max(now, free_at[0] * one_at_a_time) + 0.02
        return time.sleep(done - now) or 0

    loader = stoker.Loader(Rows(6, read), workers=1, executor="thread")
    list(loader)
    loader.workers, loader.source.length = 6, 24
    assert bool(found(loader, "io-contention")) == one_at_a_time


@pytest.mark.parametrize(("quick", "waited", "contended"), [(1.0, 1.0, True), (0.01, 1.0, False), (1.0, 0.1, False)])
def test_few_readers_because_reads_are_quick_is_no_contention(quick, waited, contended):
    def task(started, wall):
        return Timing(wall, 0.0, 0.0, wall, 0.0, 1, wall, 0, started, 0)

    tasks = [task(2.0 * at, quick) for at in range(6)] + [task(20.0, 4.0)] * 4
    calls = [(2.0 * at, 2.0 * at + waited) for at in range(6)] + [(20.0, 24.0)]
    assert bool(list(speed.io_contention(tasks, calls))) == contended


@pytest.mark.parametrize(("queue", "contended"), [(30, True), (1, False)])
def test_a_disk_with_a_long_queue_is_contended(write_kernel_file, queue, contended):
    def read(rows, index):
        busy = 10_000 * index
        write_kernel_file(
            "proc/diskstats", f"8 0 sda {1 + busy // 5} 0 0 {busy * queue} 0 0 0 0 0 {busy} {busy * queue}"
        )
        return time.sleep(0.05) or 0

    finding = found(stoker.Loader(Rows(7, read), workers=0), "io-contention")
    assert (finding is not None and "sda had 30 requests" in finding.evidence) == contended


def test_the_attribute_that_workers_copy_is_named_and_its_estimate_holds():
    names = [f"{index:0150d}" for index in range(200_000)]
    rows = Rows(4, lambda self, index: sum(map(len, self.names)), names=names, labels=np.zeros(8 << 20))
    loader = stoker.Loader(rows, workers=1, persistent_workers=True)
    with loader:
        finding = found(loader, "memory-copied")
        assert finding.numbers["attribute"] == "source.names"
        assert finding.numbers["bytes"] == pytest.approx(loader.report().processes[1].private_bytes, rel=0.35)
    assert not found(stoker.Loader(rows, workers=0), "memory-copied")
    rows.read = lambda self, index: 0
    assert not found(stoker.Loader(rows, workers=1), "memory-copied")
    rows.read = lambda self, index: len(self.names)
    for kept, copied in [
        (dict.fromkeys(names), True),
        (pd.DataFrame({"name": pd.Series(names, dtype=object)}), True),
        (pd.DataFrame({"name": pd.Series(names, dtype="string[pyarrow]")}), False),
        (names[:1] * 200_000, False),
        (np.array(names, "S"), False),
    ]:
        rows.names = kept
        assert bool(found(stoker.Loader(rows, workers=1), "memory-copied")) == copied


def test_a_cache_that_each_worker_fills_is_named():
    def cached(rows, index):
        rows.cache[index] = np.ones(1 << 20)
        return time.sleep(0.03) or 0

    loader = stoker.Loader(Rows(40, cached, cache={}), workers=1)
    assert found(loader, "memory-copied").numbers["attribute"] == "source.cache"


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_gpu_tensors_in_the_dataset_are_named(device):
    with FakeTensorMode():
        features = torch.empty(1 << 20, device=device)
    finding = found(DataLoader(Rows(parts={"x": features}), num_workers=0), "gpu-dataset")
    assert (finding and finding.numbers) == (
        {"attribute": "dataset.parts.0", "bytes": 4 << 20} if device == "cuda" else None
    )


@pytest.mark.parametrize(("batch_size", "nested"), [(4, True), (None, False)])
def test_a_batch_sampler_under_batch_size_loads_many_batches(batch_size, nested):
    table = torch.arange(64)
    loader = DataLoader(table, batch_size, sampler=BatchSampler(SequentialSampler(table), 8, False), num_workers=0)
    finding = found(loader, "nested-batch-sampler")
    assert (finding is not None and "4 batches of 8 samples, 32 in all" in finding.evidence) == nested


def test_a_stored_generator_is_repeated_unless_it_is_reseeded_or_unused():
    def reseed(worker):
        get_worker_info().dataset.rng.seed(worker)

    def loader(read=lambda self, index: self.rng.random(), **options):
        return DataLoader(Rows(read=read, rng=random.Random(0)), **{"num_workers": 2, **options})

    assert found(loader(), "repeated-generator").numbers == {"attribute": "dataset.rng", "workers": 2}
    assert found(loader(worker_init_fn=np.random.seed), "repeated-generator")
    assert found(loader(lambda self, index: sum(self.rng.choices([1], k=10 ** (index % 2)))), "repeated-generator")
    assert not found(loader(worker_init_fn=reseed), "repeated-generator")
    assert not found(loader(lambda self, index: index), "repeated-generator")
    assert not found(loader(num_workers=1), "repeated-generator")


class Shards(IterableDataset):
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return iter(own_part(self.rng.sample(range(16), 16)))


def test_generators_that_are_meant_to_meet_are_not_repeated():
    by_index = Rows(4, lambda self, index: self.rng.seed(index) or self.rng.random(), rng=random.Random(0))
    shuffled = DataLoader(by_index, shuffle=True, num_workers=2, generator=torch.Generator().manual_seed(0))
    assert not found(shuffled, "repeated-generator", epochs=3)
    assert not found(DataLoader(Shards(), 2, num_workers=2, persistent_workers=True), "repeated-generator", epochs=2)


class Whole(IterableDataset):
    def __iter__(self):
        return iter(range(24))


class Augmented(IterableDataset):
    def __iter__(self):
        return ((torch.rand(3), label) for label in range(24))


class Split(IterableDataset):
    def __iter__(self):
        return ((2 * step + get_worker_info().id, step) for step in range(12))


def own_part(samples):
    return samples[get_worker_info().id :: 2]


class SplitByHelper(IterableDataset):
    """Sorted by label, so that both workers' labels are the same."""

    def __iter__(self):
        return iter(own_part([(index, index // 4) for index in range(24)]))


class SplitAndOpaque(IterableDataset):
    def __iter__(self):
        return iter(own_part([(torch.tensor(index).bfloat16(), index // 4) for index in range(24)]))


class Noise(IterableDataset):
    def __iter__(self):
        return ((torch.rand(3), 0) for _ in range(24))


@pytest.mark.parametrize(
    ("dataset", "workers", "repeated"),
    [
        (Whole, 2, True),
        (Augmented, 2, True),
        (Whole, 1, False),
        (Split, 2, False),
        (SplitByHelper, 2, False),
        (SplitAndOpaque, 2, False),
        (Noise, 2, False),
    ],
)
def test_an_iterable_that_does_not_split_itself_is_repeated(dataset, workers, repeated):
    assert bool(found(DataLoader(dataset(), 2, num_workers=workers), "repeated-stream")) == repeated


def test_a_distributed_sampler_needs_its_epoch_set():
    def loader(**options):
        return DataLoader(Rows(), 2, sampler=DistributedSampler(Rows(), 2, 0, **options), num_workers=0)

    assert found(loader(), "epoch-not-set", epochs=2).numbers == {"passes": 2}
    assert not found(loader(shuffle=False), "epoch-not-set", epochs=2)
    resumed = loader()
    list(zip(range(2), resumed, strict=False))
    resumed.load_state_dict(resumed.state_dict())
    assert not found(resumed, "epoch-not-set")
    careful = loader()
    next(iter(careful))
    for epoch in range(3):
        careful.sampler.set_epoch(epoch)
        assert not found(careful, "epoch-not-set")


def test_handles_that_a_fork_breaks_are_named_and_harmless_ones_are_not(tmp_path):
    def handle(value, read=lambda self, index: id(self.store), **options):
        finding = found(stoker.Loader(Rows(2, read, store=value), **{"workers": 2, **options}), "fork-unsafe-handle")
        return finding and finding.evidence

    database = sqlite3.connect(tmp_path / "rows.db")
    assert "source.store is an SQLite connection" in handle(database)
    assert not handle(database, workers=0)
    assert not handle(database, read=lambda self, index: index)
    database.close()
    assert not handle(database)
    with socket.socket() as connection, open(tmp_path / "rows", "w+b") as writable, open(__file__) as read_only:
        assert "a socket" in handle([connection])
        assert "an open file" in handle(writable)
        assert not handle([read_only, io.BytesIO()])
    for lock in (True, False):
        with lmdb.open(str(tmp_path / f"{lock}.lmdb"), lock=lock) as environment:
            assert bool(handle(environment)) == lock


@pytest.mark.parametrize("kind", [stoker.Loader, DataLoader])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loop_that_keeps_views_of_its_batches_is_told_and_one_that_keeps_labels_is_not(kind, workers):
    def kept(part):
        count = {"workers" if kind is stoker.Loader else "num_workers": workers}
        loader = kind(Rows(80, lambda self, index: (np.zeros(1 << 17), index)), 2, **count)
        held = [part(batch) for batch in loader]
        assert len(held) == 40
        return found(loader, "batches-kept", epochs=0)

    assert kept(lambda batch: batch[0][0, :3]).numbers["leaf"] == "batch[0]"
    assert not kept(lambda batch: batch[1])


def test_samples_that_the_dataset_itself_holds_are_not_kept_batches():
    assert not found(stoker.Loader([np.zeros(1 << 18) for _ in range(40)], None, workers=0), "batches-kept")


def test_pillow_is_named_only_when_it_keeps_the_trainer_waiting():
    jpeg = io.BytesIO()
    Image.effect_noise((500, 375), 40).save(jpeg, "JPEG")

    def decode(rows, index):
        return np.array(Image.open(io.BytesIO(jpeg.getvalue())))[0]

    assert "decode" in found(stoker.Loader(Rows(480, decode), 4, workers=1), "pillow-decoding").numbers["function"]
    assert not found(stoker.Loader(Rows(8, lambda *_: spin(0.003)), workers=1), "pillow-decoding")

    class FromArrays(Rows):
        def __getitem__(self, index):
            with open(__file__):
                return Image.fromarray(np.zeros((2, 2), np.uint8)).width + spin(0.003)

        def show(self):
            return Image.open(jpeg)

    assert not found(stoker.Loader(FromArrays(8), workers=0), "pillow-decoding")
    fed = stoker.Loader(Rows(2, decode), workers=0)
    for _ in fed:
        time.sleep(0.4)
    assert not found(fed, "pillow-decoding", epochs=0)


def tokens(index, least):
    length = least + index * 7 % (65 - least)
    return np.pad(np.random.default_rng(index).integers(1, 999, length), (0, 64 - length))


@pytest.mark.parametrize(
    ("read", "share"),
    [
        (lambda index: tokens(index, 1), 0.5),
        (lambda index: {"ids": tokens(index, 1)[::-1], "attention_mask": tokens(index, 1)[::-1] > 0}, 0.5),
        (lambda index: np.outer(tokens(index, 1), np.ones(20, np.float32)), 0.5),
        (lambda index: tokens(index, 57), None),
        (lambda index: {"attention_mask": (tokens(index, 57) == 0) * -1e9}, None),
        (lambda index: np.eye(64, dtype=np.int64)[index % 64], None),
        (lambda index: np.zeros(64, np.int64), None),
        (lambda index: np.pad(np.ones((8 + index % 4, 28)), [(8, 12 - index % 4), (0, 0)]), None),
    ],
    ids=[
        "ids",
        "left with a mask",
        "frames",
        "like lengths",
        "additive mask",
        "one-hot",
        "constant",
        "image with a border",
    ],
)
def test_padding_is_measured_and_other_zeros_are_not_taken_for_it(read, share):
    finding = found(stoker.Loader(Rows(320, lambda self, index: read(index)), 32, workers=0), "padding")
    assert (finding and finding.numbers["share"]) == (share and pytest.approx(share, abs=0.05))


def test_the_results_that_map_collects_are_not_kept_batches():
    results = stoker.map(list(range(30)), lambda index: np.full(1 << 19, spin(0.025)), workers=1, progress=False)
    assert len(results) == 30
    assert "batches-kept" not in [each.code for each in stoker.map.report().findings]
