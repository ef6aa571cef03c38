"""The programs that are measured. Each lives in a process of its own."""

import contextlib
import multiprocessing
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
import psutil
from datasets import Dataset

import stoker
from benchmarks.harness import cached
from stoker.system.pages import FilePages

EMBED = None


def embed_by_global(batch: dict) -> dict:
    return EMBED(batch)


class Workload:
    dataset: Dataset
    arguments: dict

    def __init__(self) -> None:
        datasets.disable_caching()
        datasets.disable_progress_bars()

    def mapped(self, contender: str, options: dict) -> Dataset:
        run = stoker.map if contender == "stoker" else Dataset.map
        return run(self.dataset, **self.arguments, **options)

    def seconds(self, contender: str, options: dict) -> float:
        """Until the result has been read."""
        began = time.perf_counter()
        self.read(self.mapped(contender, options))
        return time.perf_counter() - began

    def read(self, result: Dataset) -> None:
        raise NotImplementedError

    def run(self, contender: str, options: dict) -> None:
        self.result = self.mapped(contender, options)


class Embedding(Workload):
    def __init__(self, rows: int, holder: str, warm: bool) -> None:
        global EMBED
        import torch

        from examples.embed_sentences import embed as example

        super().__init__()
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # Loading must not start OpenMP's pool either.
        self.dataset, EMBED = example.sentences(rows), example.embedder(example.MODEL)
        self._keys = {"tokens": example.token_counter(example.MODEL), "text": "text"}
        torch.set_num_threads(threads)
        if warm:
            EMBED(self.dataset[:2])
        function = EMBED if holder == "closure" else embed_by_global
        self.arguments = {"function": function, "batched": True, "batch_size": 32}

    def mapped(self, contender: str, options: dict) -> Dataset:
        if "sort_by" in options:
            options = {**options, "sort_by": self._keys[options["sort_by"]]}
        if contender == "datasets, sorted by hand":
            order = np.argsort([self._keys["tokens"](row) for row in self.dataset])
            return self.dataset.select(order).map(**self.arguments, **options).select(np.argsort(order))
        if contender != "loop":
            return super().mapped(contender, options)
        embeddings = [EMBED(batch)["embedding"].numpy() for batch in self.dataset.iter(32)]
        return Dataset.from_dict({"embedding": np.concatenate(embeddings)})

    def read(self, result: Dataset) -> None:
        self._embeddings = result.with_format("numpy")[:]["embedding"]

    def embeddings(self) -> np.ndarray:
        return self._embeddings


def spin(row: dict) -> dict:
    began = time.perf_counter()
    total = sum(range(row["cost"]))
    return {"total": total, "seconds": time.perf_counter() - began}


class Skewed(Workload):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.dataset = Dataset.from_dict({"cost": [600_000 if row < rows // 4 else 1000 for row in range(rows)]})
        self.arguments = {"function": spin}

    def read(self, result: Dataset) -> None:
        self._worked = sum(result[:]["seconds"])

    def worked(self) -> float:
        return self._worked

    def in_tasks(self) -> float:
        """The function, and reading and writing its rows."""
        return sum(stoker.map.report().seconds[stage] for stage in ("fetch", "collate", "transport"))


def numbers(rows: int) -> Path:
    return cached(f"map-numbers-{rows}", lambda folder: Dataset.from_dict({"x": np.arange(rows)}).save_to_disk(folder))


class Cheap(Workload):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.dataset = Dataset.load_from_disk(numbers(rows))
        self.arguments = {"function": lambda batch: {"y": [x + 1 for x in batch["x"]]}, "batched": True}

    def let_go_of_pages(self) -> None:
        """``load_from_disk`` has touched the whole input, which would be the peak before any map began."""
        FilePages([self.dataset.data["x"].chunk(0).buffers()[1].address]).release()

    def read(self, result: Dataset) -> None:
        rows = len(self.dataset)
        assert sum(int(chunk.to_numpy().sum()) for chunk in result.data["y"].chunks) == rows * (rows + 1) // 2


class Killed:
    """A cached map, so that both contenders may keep what they can."""

    def __init__(self, rows: int) -> None:
        datasets.disable_progress_bars()
        self._rows = rows

    def share_left(self, contender: str) -> float:
        """The percentage of the rows that the second call maps."""
        with tempfile.TemporaryDirectory() as folder:
            Dataset.from_dict({"cost": [100_000] * self._rows}).save_to_disk(folder)
            log = Path(folder, "log")
            log.touch()
            first = multiprocessing.get_context("fork").Process(target=_logged_map, args=(contender, folder))
            first.start()
            while log.stat().st_size < 0.9 * self._rows and first.is_alive():
                time.sleep(0.002)
            tree = [psutil.Process(first.pid), *psutil.Process(first.pid).children(recursive=True)]
            for process in tree:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            first.join()
            psutil.wait_procs(tree[1:], timeout=0.1)
            before = log.stat().st_size
            assert len(_logged_map(contender, folder)) == self._rows
            return 100 * (log.stat().st_size - before) / self._rows


def _logged_map(contender: str, folder: str) -> Dataset:
    def logged(row: dict) -> dict:
        result = spin(row)
        with open(f"{folder}/log", "ab") as log:
            log.write(b".")
        return result

    run = stoker.map if contender == "stoker" else Dataset.map
    return run(Dataset.load_from_disk(folder), logged, num_proc=2)
