"""A user's script that imports JAX. It prints the seconds to its first batch, and waits to have its memory read."""

import sys
import time

import grain
import jax
import numpy as np
from absl import flags

WORKERS = 4


class Tokens:
    def __len__(self):
        return 100_000

    def __getitem__(self, key):
        return np.arange(key, key + 1025, dtype=np.int32)


class Shift(grain.transforms.Map):
    def map(self, row):
        return {"inputs": row[:-1], "targets": row[1:]}


def report(value):
    print(value, flush=True)
    sys.stdin.readline()


def main(library, backend, door):
    flags.FLAGS.mark_as_parsed()
    if backend == "running":
        jax.numpy.ones(8).block_until_ready()
    report(0)
    began = time.perf_counter()
    if library == "stoker":
        from stoker.grain import DataLoader, mp_prefetch
    else:
        DataLoader, mp_prefetch = grain.DataLoader, grain.IterDataset.mp_prefetch
    reading = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    if door == "mp_prefetch":
        dataset = grain.MapDataset.source(Tokens()).map(Shift()).to_iter_dataset(reading).batch(32)
        loader = mp_prefetch(dataset, grain.MultiprocessingOptions(WORKERS))
    else:
        loader = DataLoader(
            data_source=Tokens(),
            sampler=grain.samplers.SequentialSampler(100_000),
            operations=[Shift(), grain.transforms.Batch(32)],
            worker_count=WORKERS,
            read_options=reading,
        )
    batches = iter(loader)
    next(batches)["inputs"].sum()
    seconds = time.perf_counter() - began
    for _ in range(5 * WORKERS):
        next(batches)["inputs"].sum()
    report(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
