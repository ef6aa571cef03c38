"""stoker alone: the long chaos run, and the time that a death, a resume and a deadlock take."""

import contextlib
import os
import queue
import random
import signal
import statistics
import threading
import time
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator

import numpy as np
import psutil

import stoker
from benchmarks.harness import tree_memory
from stoker.errors import StokerWarning

LOCK = threading.Lock()


def rows(title: str, figures: dict[str, object]) -> str:
    return "\n".join([f"| {title} | |", "|---|---|", *(f"| {name} | {value} |" for name, value in figures.items())])


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def workers() -> list[psutil.Process]:
    return [worker for template in psutil.Process().children() for worker in template.children()]


def noisy(index: int) -> dict[str, object]:
    """An array for the arena; now and then, text that takes more than one write to the socket."""
    text = str(random.random()) * (120_000 if index % 200 == 0 else 1)
    return {"index": index, "image": np.full(20_000, np.random.rand(), np.float32), "text": text}


def digest(batch: dict) -> int:
    return zlib.crc32(batch["text"][0].encode(), zlib.crc32(batch["image"]))


class Saboteur(threading.Thread):
    """Kills a random worker at a random moment after each order, every tenth time stopping it first."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.killed: set[psutil.Process] = set()
        self._rng = random.Random(0)

    def run(self) -> None:
        while self.orders.get():
            time.sleep(self._rng.random() * 0.003)
            while not self._strike():
                time.sleep(0.001)

    def _strike(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            victim = self._rng.choice([worker for worker in workers() if worker not in self.killed])
            if self._rng.random() < 0.1:
                victim.suspend()
                time.sleep(0.005)
            victim.kill()
            self.killed.add(victim)
            return True
        return False


def footprint() -> tuple[float, int]:
    """Megabytes and descriptors of the consumer and all below it."""
    descriptors = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            descriptors += process.num_fds()
    with contextlib.suppress(PermissionError):  # A process that is just dying hides its descriptors.
        memory = tree_memory(os.getpid())
        return (memory.anonymous + memory.shared) / 1e6, descriptors
    return footprint()


def chaos(small: bool) -> str:
    count, kills = (3000, 30) if small else (100_000, 1000)
    warnings.simplefilter("ignore", StokerWarning)
    # Random kills do hit one task thrice now and then, which by default would be blamed on its sample.
    options = {"shuffle": True, "transform": noisy, "workers": 3, "retries": 10, "persistent_workers": True}
    expected, received = np.zeros((count, 2), np.int64), np.full((2 * count, 2), -1)
    with stoker.Loader(range(count), **options) as loader:
        for number, batch in enumerate(loader):
            expected[number] = batch["index"][0], digest(batch)
    orders = set(random.Random(0).sample(range(count * 98 // 100), kills))
    saboteur, footprints = Saboteur(), []
    with stoker.Loader(range(count), **options) as loader:
        batches = iter(loader)
        saboteur.start()
        for number, batch in enumerate(batches):
            received[number] = batch["index"][0], digest(batch)
            if number in orders:
                saboteur.orders.put(True)
            if number % (count // 50) == 0:
                footprints.append(footprint())
        saboteur.orders.put(False)
        saboteur.join(10)
        deaths = loader.report().deaths
    received = received[: number + 1]
    times, truth = Counter(received[:, 0].tolist()), dict(expected.tolist())
    early, late = np.median(footprints[5:15], axis=0), np.median(footprints[-10:], axis=0)
    return rows(
        "chaos",
        {
            "batches": f"{len(received):,}",
            "kills": f"{len(saboteur.killed):,} ({deaths:,} deaths in the report)",
            "lost": len(truth.keys() - times.keys()),
            "repeated": len(received) - len(times),
            "changed": sum(truth[index] != checksum for index, checksum in received.tolist()),
            "in the undisturbed order": "yes" if np.array_equal(received[:, 0], expected[:, 0]) else "**no**",
            "memory of all processes, early and late": f"{early[0]:.0f} MB, {late[0]:.0f} MB",
            "descriptors of all processes, early and late": f"{early[1]:.0f}, {late[1]:.0f}",
        },
    )


def death(small: bool) -> str:
    """With one worker nothing hides the gap: from the kill to the first batch that its replacement made."""
    import torch

    from stoker.torch import DataLoader

    class Images(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return 1_000_000

        def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
            return torch.full((3, 64, 64), index), os.getpid()

    def next_pid(batches: Iterator) -> int:
        return int(next(batches)[1][0])

    warnings.simplefilter("ignore", StokerWarning)
    gaps = []
    with DataLoader(Images(), batch_size=32, num_workers=1) as loader:
        batches = iter(loader)
        for _ in range(5 if small else 100):
            victim = [next_pid(batches) for _ in range(10)][-1]
            began = time.perf_counter()
            os.kill(victim, signal.SIGKILL)
            while next_pid(batches) == victim:
                pass
            gaps.append(1000 * (time.perf_counter() - began))
    median = statistics.median(gaps)
    return rows(
        "from a worker's death to its replacement's first batch, with torch loaded",
        {
            f"median of {len(gaps)}": f"{median:.0f} ms",
            "slowest": f"{max(gaps):.0f} ms",
            "target: a median under 100 ms": verdict(median < 100),
        },
    )


def state_after(source: range, batches: int) -> tuple[dict, int]:
    """A state, and the sample that follows it. As one of many ranks, a loader gets far in few steps."""
    world = min(batches, 1000)
    with stoker.Loader(source, shuffle=True, shard=(0, world), workers=0) as loader:
        steps = iter(loader)
        for _ in range(batches // world):
            next(steps)
        return loader.state_dict(), int(next(steps)[0])


def resume(small: bool) -> str:
    far = 1_000_000
    source = range(2 * far)
    states = {number: state_after(source, number) for number in (1, far)}
    times: dict[int, list[float]] = {number: [] for number in states}
    for _ in range(3 if small else 25):
        for number, (state, expected) in states.items():
            began = time.perf_counter()
            with stoker.Loader(source, shuffle=True, workers=2) as loader:
                loader.load_state_dict(state)
                batches = iter(loader)
                first = next(batches)
                times[number].append(1000 * (time.perf_counter() - began))
            if first[0] != expected:
                raise AssertionError(f"The resume at batch {number} gave sample {first[0]}, not {expected}.")
    medians = {number: statistics.median(each) for number, each in times.items()}
    return rows(
        "from a new stoker.Loader with 2 workers to its first resumed batch",
        {
            **{f"at batch {number:,}": f"{median:.1f} ms" for number, median in medians.items()},
            "ratio": f"{medians[far] / medians[1]:.2f}x",
        },
    )


def heal(_small: bool) -> str:
    def locking(index: int) -> int:
        from benchmarks.reliability import costs  # The worker's own copy of the lock.

        with costs.LOCK:
            return index

    holder = threading.Thread(target=lambda: (LOCK.acquire(), time.sleep(600)), daemon=True)
    holder.start()
    while not LOCK.locked():
        time.sleep(0.01)
    warnings.simplefilter("ignore", StokerWarning)
    with stoker.Loader(range(64), 4, transform=locking, workers=2, timeout=60) as loader:
        began = time.perf_counter()
        next(iter(loader))
        seconds = time.perf_counter() - began
    return rows(
        "a fork that inherited a held lock",
        {"first batch after": f"{seconds:.1f} s", "target: within 15 s": verdict(seconds < 15)},
    )
