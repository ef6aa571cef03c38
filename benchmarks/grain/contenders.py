"""The pipelines, and the object that runs one of them at a setting in a process of its own."""

import time

import grain
import numpy as np
from absl import flags

from benchmarks.harness import rate, read

RECORDS = 1_000_000
SEQUENCE = 2048
DEFAULT_READ_AHEAD = 500


class Rows:
    """Records that are views of a table in memory, so that the loader is all that is measured."""

    def __init__(self, rows: int, shape: tuple[int, ...], dtype: str) -> None:
        self.table = np.random.default_rng(0).integers(0, 255, (rows, *shape), np.uint8).astype(dtype)

    def __len__(self) -> int:
        return RECORDS

    def __getitem__(self, key: int) -> np.ndarray:
        return self.table[key % len(self.table)]


class Shift(grain.transforms.Map):
    def map(self, row: np.ndarray) -> dict[str, np.ndarray]:
        return {"inputs": row[:-1], "targets": row[1:]}


class Name(grain.transforms.Map):
    def map(self, image: np.ndarray) -> dict[str, np.ndarray]:
        return {"image": image}


def pipeline(case: str) -> dict[str, object]:
    if case == "large":
        source, operations = Rows(256, (224, 224, 3), "u1"), [Name(), grain.transforms.Batch(256)]
    else:
        source, operations = Rows(4096, (129,), "i4"), [Shift(), *[grain.transforms.Batch(32)] * (case == "batches")]
    sampler = grain.samplers.IndexSampler(RECORDS, shuffle=True, seed=0)
    return {"data_source": source, "sampler": sampler, "operations": operations}


class Documents:
    """Views of a table of tokens. Lengths are log-normal, with a mean of about 400."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self.tokens = rng.integers(0, 50_000, 1 << 20, np.int32)
        self.lengths = rng.lognormal(5.5, 1.0, 4096).astype(int).clip(8, SEQUENCE).tolist()

    def __len__(self) -> int:
        return RECORDS

    def __getitem__(self, key: int) -> np.ndarray:
        return self.tokens[key : key + self.lengths[key % 4096] + 1]


def dataset(case: str, reading: grain.ReadOptions) -> grain.IterDataset:
    if case in ("prefetch-large", "batch-first"):
        images = grain.MapDataset.source(Rows(256, (224, 224, 3), "u1")).shuffle(0).repeat().map(Name())
        if case == "batch-first":
            return images.batch(256).to_iter_dataset(reading)
        return images.to_iter_dataset(reading).batch(256)
    documents = grain.MapDataset.source(Documents()).shuffle(0).repeat().map(Shift()).to_iter_dataset(reading)
    lengths = {"inputs": SEQUENCE, "targets": SEQUENCE}
    if case == "prefetch-split":
        return grain.experimental.ConcatThenSplitIterDataset(documents, length_struct=lengths).batch(8)
    return grain.experimental.FirstFitPackIterDataset(documents, length_struct=lengths, num_packing_bins=32).batch(8)


class Contender:
    def __init__(self, library: str) -> None:
        flags.FLAGS.mark_as_parsed()  # Grain reads its flags as it starts workers.
        if library == "stoker":
            from stoker.grain import DataLoader, mp_prefetch
        else:
            DataLoader, mp_prefetch = grain.DataLoader, grain.IterDataset.mp_prefetch
        self._kind, self._prefetch = DataLoader, mp_prefetch
        self._iterator = None

    def begin(self, case: str, workers: int | str, threads: int) -> None:
        """Replace the loader, and run the new one until every worker has delivered and the tuner has settled."""
        self._iterator = None
        ahead = 2 * threads if case == "batch-first" else DEFAULT_READ_AHEAD * bool(threads)
        reading = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=ahead)
        if case == "batch-first":
            loader = dataset(case, reading)
        elif case.startswith("prefetch"):
            loader = self._prefetch(dataset(case, reading), grain.MultiprocessingOptions(workers, 2))
        else:
            loader = self._kind(**pipeline(case), worker_count=workers, worker_buffer_size=2, read_options=reading)
        self._iterator, self._stride = iter(loader), max(1, workers) if isinstance(workers, int) else 1
        if case == "batch-first":
            self._stride = max(1, ahead)  # Or a turn would be over before what was made ahead had run out.
        for _ in range(2 * self._stride):
            self._step()
        settled = time.perf_counter() + (1.0 if workers == "auto" or case.startswith("prefetch") else 0.1)
        while time.perf_counter() < settled:
            self._step()

    def _step(self) -> None:
        read(next(self._iterator))

    def rate(self, seconds: float) -> float:
        return rate(self._step, seconds, self._stride)

    def close(self) -> None:
        self._iterator = None
