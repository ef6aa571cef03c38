"""A trainer that meets one fault with one library's defaults, and logs what it sees.

Usage: python -m benchmarks.reliability.probe LIBRARY FAULT FOLDER
"""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np

BATCH_SIZE = 4
WORKERS = 2
BAD_SAMPLE = 13
LOCK = threading.Lock()


def shape_of(fault: str) -> tuple[int, int]:
    """How many batches there are, and how many bytes each sample has."""
    return {"descriptors": (600, 1 << 16), "shm": (8, 20 << 20), "signal": (10_000, 1 << 16)}.get(fault, (16, 1 << 16))


class Source:
    def __init__(self, fault: str, folder: str) -> None:
        self.fault, self.folder = fault, Path(folder)

    def __len__(self) -> int:
        return BATCH_SIZE * shape_of(self.fault)[0]

    def __getitem__(self, index: int) -> np.ndarray:
        if self.fault == "lock":
            from benchmarks.reliability import probe  # Not __main__'s copy, which would travel by value.

            (self.folder / "fault").touch()
            with probe.LOCK:
                pass
        elif index == BAD_SAMPLE and self.fault not in ("descriptors", "shm", "signal"):
            self.misbehave()
        return np.full(shape_of(self.fault)[1] // 8, index, np.int64)

    def misbehave(self) -> None:
        first = not (self.folder / "fault").exists()
        (self.folder / "fault").touch()
        if self.fault == "kill" and first:
            os.kill(os.getpid(), signal.SIGKILL)
        elif self.fault == "segfault":
            ctypes.string_at(0)
        elif self.fault == "exit":
            os._exit(1)
        elif self.fault == "hang":
            ctypes.PyDLL(None).sleep(600)
        elif self.fault == "raise":
            raise ValueError("a bad sample")


def loader_of(library: str, source: Source) -> Iterable:
    if library == "torch":
        from torch.utils.data import DataLoader

        return DataLoader(source, BATCH_SIZE, num_workers=WORKERS)
    if library == "Grain":
        import grain
        from absl import flags

        flags.FLAGS.mark_as_parsed()
        return grain.DataLoader(
            data_source=source,
            sampler=grain.samplers.IndexSampler(len(source), grain.sharding.NoSharding(), num_epochs=1),
            operations=[grain.transforms.Batch(BATCH_SIZE)],
            worker_count=WORKERS,
        )
    import stoker

    return stoker.Loader(source, BATCH_SIZE, workers=WORKERS)


def hold_the_lock() -> None:
    from benchmarks.reliability import probe

    threading.Thread(target=lambda: (probe.LOCK.acquire(), time.sleep(600)), daemon=True).start()
    while not probe.LOCK.locked():
        time.sleep(0.01)


def main(library: str, fault: str, folder: str) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell has background jobs ignore it.
    loader, kept, seen = loader_of(library, Source(fault, folder)), [], []
    if fault == "lock":
        hold_the_lock()
    try:
        for batch in loader:
            seen += np.asarray(batch)[:, 0].tolist()
            print("batch", flush=True)
            if fault == "descriptors":
                kept.append(batch)
            elif fault == "signal":
                time.sleep(0.05)
    except Exception as error:
        print("error", type(error).__name__, *str(error).split(), flush=True)
        raise
    print("end", sorted(seen) == list(range(BATCH_SIZE * shape_of(fault)[0])), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
