"""How each library is set up for a workload, and which settings its sweep tries."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.harness import cores, spdl_batches
from benchmarks.loaders.workloads import ENDLESS, Workload


@dataclass(frozen=True)
class Setting:
    """``prefetch`` is in batches for each worker; ``None`` leaves it to the library."""

    workers: int | str
    threads: bool = False
    prefetch: int | None = None

    @property
    def count(self) -> int:
        return self.workers if isinstance(self.workers, int) else cores()

    def __str__(self) -> str:
        if self.workers == "auto":
            return "auto"
        text = f"{self.workers} {'thread' if self.threads else 'worker'}{'' if self.workers == 1 else 's'}"
        return f"{text}, prefetch {self.prefetch}" if self.prefetch else text


def counts() -> list[int]:
    return sorted({0, 1, 2, cores() // 2, cores(), 2 * cores()})


def settings(library: str, fixed: int | None, prefetch: Sequence[int | None]) -> list[Setting]:
    """What the sweep tries. stoker's prefetch always stays at its default."""
    every = counts() if fixed is None else [fixed]
    # Each count costs seconds where workers start by spawn, and so few could not be the fastest.
    wide = sorted({max(2, cores() // 2), cores()}) if fixed is None else [fixed]
    if library == "stoker":
        return [Setting(count) for count in every]
    if library == "torch":
        return [Setting(count, prefetch=depth) for count in every for depth in (prefetch if count else [None])]
    if library == "bare":
        return [Setting(count) for count in (cores(), 2 * cores())]
    threads = [count for count in every if count or library == "grain"]
    return [
        *(Setting(count, threads=True, prefetch=prefetch[-1]) for count in threads),
        *(Setting(count, prefetch=prefetch[-1]) for count in wide),
    ]


def loader_class(library: str) -> Any:
    if library == "stoker":
        from stoker.torch import DataLoader
    else:
        from torch.utils.data import DataLoader
    return DataLoader


@contextmanager
def drop_in(library: str, workload: Workload, dataset: Any, setting: Setting) -> Iterator[Iterable[Any]]:
    """torch's loader or stoker's, from the same arguments."""
    from torch.utils.data import BatchSampler, RandomSampler

    sampler = RandomSampler(dataset, num_samples=ENDLESS) if workload.folder else None
    options: dict[str, Any] = {"batch_size": workload.batch_size, "sampler": sampler}
    if workload.self_batching:
        batches = BatchSampler(sampler, workload.batch_size, drop_last=True)
        options = {"batch_size": None, "sampler": batches, "collate_fn": lambda batch: batch}
    if setting.workers:
        options["persistent_workers"] = True
    if setting.prefetch:
        options["prefetch_factor"] = setting.prefetch
    loader = loader_class(library)(dataset, num_workers=setting.workers, **options)
    try:
        yield loader
    finally:
        if library == "stoker":
            loader.close()


def stack(samples: Sequence[Any]) -> Any:
    """Collate for SPDL, which leaves that to its user. On arrays NumPy is faster than torch's collate."""
    first = samples[0]
    if isinstance(first, dict):
        return {key: stack([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple):
        return tuple(stack(column) for column in zip(*samples, strict=True))
    if isinstance(first, (np.ndarray, int)):
        return np.array(samples)
    import torch

    return torch.stack(samples)


# Forked pool workers find the dataset here, as in SPDL's own loader, so that it is not pickled for each task.
_fetch: Callable[[list[int]], Any]


def _fetch_in_worker(indices: list[int]) -> Any:
    return _fetch(indices)


@contextmanager
def spdl(library: str, workload: Workload, dataset: Any, setting: Setting) -> Iterator[Iterable[Any]]:
    """One ordered stage that fetches and collates a whole batch, on threads or on a process pool."""
    import torch

    global _fetch
    _fetch = dataset.__getitem__ if workload.self_batching else lambda ids: stack([dataset[i] for i in ids])
    torch.set_num_threads(max(1, cores() // setting.count) if setting.threads else 1)
    depth = setting.count * (setting.prefetch or 2)
    with ExitStack() as cleanup:
        pool = None
        if not setting.threads:
            pool = ProcessPoolExecutor(setting.count, multiprocessing.get_context("fork"))
            cleanup.callback(pool.shutdown, cancel_futures=True)
            pool.submit(int).result()  # Forks now, before the pipeline has threads.
        indices = workload.batches(len(dataset))
        yield cleanup.enter_context(spdl_batches(_fetch_in_worker, indices, setting.count, depth, pool))


class GrainSource:
    """Grain spawns its workers, and an open LMDB cannot be pickled, so each worker opens the dataset anew."""

    def __init__(self, workload: Workload, dataset: Any = None) -> None:
        self.workload = workload
        if dataset is None:
            dataset = workload.dataset()
            if workload.folder:
                import torch

                torch.set_num_threads(1)
        self.dataset = dataset

    def __reduce__(self) -> tuple[Any, ...]:
        return GrainSource, (self.workload,)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def random_rows(self, number: int) -> Any:
        """A whole batch, as arrays, which are what Grain moves through shared memory."""
        rows = np.random.default_rng(number).choice(len(self), self.workload.batch_size, replace=False)
        return self.dataset[rows.tolist()].numpy()


@contextmanager
def grain(library: str, workload: Workload, dataset: Any, setting: Setting) -> Iterator[Iterable[Any]]:
    """Batch first, so that a thread or a worker makes a whole batch at a time."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    if workload.folder:
        import torch

        torch.set_num_threads(max(1, cores() // max(1, setting.count)))
    source = GrainSource(workload, dataset)
    if workload.self_batching:
        batches = grain.MapDataset.range(ENDLESS).map(source.random_rows)
    else:
        samples = grain.MapDataset.source(source)
        batches = (samples.shuffle(seed=0).repeat() if workload.folder else samples).batch(workload.batch_size)
    depth = setting.prefetch or 2
    threads = setting.count if setting.threads else 0
    stream = batches.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=threads * depth))
    if not setting.threads:
        stream = stream.mp_prefetch(grain.MultiprocessingOptions(setting.count, depth))
    with closing(iter(stream)) as iterator:
        yield iterator


LOADERS = {"torch": drop_in, "stoker": drop_in, "spdl": spdl, "grain": grain}
