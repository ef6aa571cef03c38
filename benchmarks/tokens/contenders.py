"""The shards, and the objects that read them, each in a process of its own."""

import itertools
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import stoker
from benchmarks.harness import cached, rate, read
from stoker.sources import Mix, TokenShards, write_tokens

BOS = 50256
SEQ_LEN = 1024
BATCH = 32


def shard(tokens: int) -> Path:
    """Documents of web-like, log-normal lengths: a median of 400 tokens and a mean of 740."""

    def build(folder: Path) -> None:
        rng = np.random.default_rng(0)
        data = rng.integers(BOS, size=tokens, dtype=np.uint16)
        ends = np.cumsum(rng.lognormal(6, 1.1, tokens // 300).astype(int) + 2)
        data[0] = data[ends[ends < tokens]] = BOS
        write_tokens(folder / "0.bin", data)

    return cached(f"tokens-{tokens}", build) / "0.bin"


def many_shards(tokens: int, count: int) -> Path:
    """Hard links to one file, to spare the disk. Each name gets an index of its own."""

    def build(folder: Path) -> None:
        (folder / "0000.bin").write_bytes(shard(tokens).read_bytes())
        for number in range(1, count):
            os.link(folder / "0000.bin", folder / f"{number:04}.bin")

    return cached(f"tokens-{tokens}-{count}", build)


def open_shards(paths: Path, **options: Any) -> TokenShards:
    options.setdefault("packing", "bos")
    return TokenShards(paths, SEQ_LEN, cache_dir=cached("token-indexes", lambda _: None), **options)


def seconds_to_open(paths: Path) -> float:
    began = time.perf_counter()
    open_shards(paths)
    return time.perf_counter() - began


def seconds_to_index(path: Path, packing: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        began = time.perf_counter()
        TokenShards(path, SEQ_LEN, packing, cache_dir=empty)
        return time.perf_counter() - began


class Reader:
    def __init__(self, kind: str, path: Path, options: dict[str, Any]) -> None:
        self.batches = {"loop": _by_hand, "gather": _bare_gather, "stoker": _stoker}[kind](path, **options)

    def step(self) -> None:
        self.batch = next(self.batches)
        read(self.batch)

    def measure(self, seconds: float) -> float:
        return rate(self.step, seconds)


def _in_memory(path: Path) -> tuple[np.ndarray, np.ndarray]:
    tokens = np.fromfile(path, np.uint16, offset=1024)
    return tokens, np.flatnonzero(tokens == BOS)


def _by_hand(path: Path) -> Iterator[np.ndarray]:
    """Shuffled documents, sliced and joined. Positions are Python ints, and a whole batch is one join."""
    tokens, starts = _in_memory(path)
    order = np.random.default_rng(0).permutation(len(starts) - 1)
    documents = itertools.cycle(list(zip(starts[order].tolist(), starts[order + 1].tolist(), strict=True)))
    while True:
        pieces = []
        for _ in range(BATCH):
            room = SEQ_LEN + 1
            while room:
                start, end = next(documents)
                size = min(room, end - start)
                pieces.append(tokens[start : start + size])
                room -= size
        yield np.concatenate(pieces).astype(np.int32).reshape(BATCH, SEQ_LEN + 1)


def _bare_gather(path: Path) -> Iterator[np.ndarray]:
    tokens, starts = _in_memory(path)
    windows = np.lib.stride_tricks.sliding_window_view(tokens, SEQ_LEN + 1)
    starts = np.random.default_rng(0).permutation(starts[starts < len(windows)])
    for rows in itertools.cycle(starts[: len(starts) // BATCH * BATCH].reshape(-1, BATCH)):
        yield windows[rows].astype(np.int32)


def _stoker(path: Path, workers: Any = "auto", mixed: bool = False, **options: Any) -> Iterator[Any]:
    source = open_shards(path, **options)
    if mixed:
        source = Mix([source, open_shards(path, packing="stream")], [3, 1])
    with stoker.Loader(source, BATCH, shuffle=True, drop_last=True, workers=workers) as loader:
        while True:
            yield from loader
