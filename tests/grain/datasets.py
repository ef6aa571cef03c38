"""Random pipelines of Grain's datasets, which both Grain's workers and stoker's can import."""

import functools
import os
import random
import signal

import grain
import numpy as np
from grain import experimental

from tests.grain.pipelines import SERIAL


def document(key):
    return {"tokens": np.arange(key, key + 1 + key * 7 % 8, dtype=np.int32), "labels": np.full(1 + key % 3, key / 2)}


def noisy(element, rng):
    return {**element, "tokens": element["tokens"] + np.int32(rng.integers(100))}


def kept(modulus, element):
    return int(element["tokens"].sum()) % modulus != 0


def cropped(element):
    return {name: values[:1] for name, values in element.items()}


class Twice(experimental.FlatMapTransform):
    max_fan_out = 2

    def flat_map(self, element):
        return [element] * (int(element["tokens"][0]) % 3)


def _indexed(choose, *, whole):
    """Grain takes milliseconds for each index of a small shuffle, so these are the start of a large one."""
    first, length = choose.randrange(1000), choose.choice([4, 9, 30, 50])
    if whole:
        dataset = grain.MapDataset.source(list(range(first, first + length))).seed(first)
    else:
        dataset = grain.MapDataset.source(range(60_000)).seed(first).shuffle()[:length]
    dataset = dataset.map(document)
    for step in choose.sample(range(3), choose.randrange(3)):
        if step == 0:
            dataset = dataset.repeat(2)
        elif step == 1:
            dataset = dataset.random_map(noisy)
        else:
            dataset = dataset.filter(functools.partial(kept, choose.randint(2, 5)))
    return dataset


def _iterated(choose, kind, sequential):
    reading, indexed = (
        choose.choice([SERIAL, grain.ReadOptions(2, 4)]),
        functools.partial(_indexed, choose, whole=sequential),
    )
    if kind == "mixed early":
        return grain.MapDataset.mix([indexed(), indexed()], [2, 1]).to_iter_dataset(reading)
    if kind == "mixed late":
        return grain.IterDataset.mix([indexed().to_iter_dataset(reading) for _ in range(2)], [1, 3])
    if kind == "files":
        files = [indexed()[:7].to_iter_dataset(SERIAL) for _ in range(6)]
        return experimental.InterleaveIterDataset(files, cycle_length=2)
    return indexed().to_iter_dataset(reading)


def _packed(choose, dataset):
    lengths = {"tokens": choose.choice([8, 20]), "labels": choose.choice([4, 12])}
    kind = choose.choice([experimental.FirstFitPackIterDataset, experimental.BestFitPackIterDataset, None])
    if kind is None:
        return experimental.ConcatThenSplitIterDataset(dataset, length_struct=lengths)
    return kind(
        dataset,
        length_struct=lengths,
        num_packing_bins=choose.choice([1, 3]),
        shuffle_bins=choose.random() < 0.5,
        meta_features=choose.choice([(), ("labels",)]),
        pack_alignment_struct=choose.choice([None, {"tokens": 4, "labels": 2}]),
        padding_struct=choose.choice([None, {"tokens": -1, "labels": None}]),
        max_sequences_per_bin=choose.choice([None, 2]),
    )


def random_prefetch(seed):
    """A pipeline, its ``MultiprocessingOptions``, and ``sequential_slice``."""
    choose = random.Random(seed)
    kind = choose.choice(["one", "one", "mixed early", "mixed late", "files"])
    sequential = kind in ("one", "mixed late") and choose.random() < 0.3
    dataset = _iterated(choose, kind, sequential)
    for step in choose.sample(range(5), choose.randrange(3)):
        if step == 0:
            dataset = dataset.random_map(noisy, seed=seed)
        elif step == 1:
            dataset = dataset.filter(functools.partial(kept, 3))
        elif step == 2:
            dataset = experimental.LimitIterDataset(dataset, 11)
        elif step == 3:
            dataset = experimental.FlatMapIterDataset(dataset, Twice())
        else:
            dataset = experimental.ThreadPrefetchIterDataset(dataset, prefetch_buffer_size=2)
    dataset = _packed(choose, dataset) if choose.random() < 0.6 else dataset.map(cropped)
    if choose.random() < 0.6:
        dataset = dataset.batch(choose.randint(1, 3), drop_remainder=choose.random() < 0.5)
    return dataset, grain.MultiprocessingOptions(1 + seed % 3, choose.randint(1, 2)), sequential


class Mortal:
    """A map that kills its process at its n-th element, as long as a file is left in ``folder`` to pay for that."""

    def __init__(self, folder, nth, deaths):
        self.folder, self.left, self.trainer = folder, nth, os.getpid()
        for number in range(deaths):
            (folder / str(number)).touch()

    def __call__(self, element):
        self.left -= 1
        for path in self.folder.iterdir() if not self.left and os.getpid() != self.trainer else ():
            try:
                path.unlink()
            except FileNotFoundError:
                continue
            os.kill(os.getpid(), signal.SIGKILL)
        return element


class Logged:
    """A source that notes each read in a file, whichever process makes it."""

    def __init__(self, length, path):
        self.length, self.path = length, path

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        with self.path.open("a") as file:
            file.write(f"{key}\n")
        return key

    def forget(self):
        self.path.write_text("")

    def reads(self):
        return list(map(int, self.path.read_text().split()))
