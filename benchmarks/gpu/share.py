"""How busy ``stoker.share`` keeps a model on the GPU, beside a loop that prepares, copies and calls in turn."""

import time
from functools import partial
from typing import Any

import numpy as np
import torch

import stoker
from benchmarks.gpu.events import busy_seconds, mark
from benchmarks.harness import Figure, Row, Target, cores, interleave, markdown

ROWS, FEATURES = 32, 512
PLAIN = "plain loop"


class Model(torch.nn.Module):
    """A few large kernels, so that the GPU is never idle between its two marks."""

    def __init__(self, device: str, width: int) -> None:
        super().__init__()
        self.place, self.spans = device, []
        linear = partial(torch.nn.Linear, out_features=width, device=device, dtype=torch.bfloat16)
        self.layers = torch.nn.Sequential(linear(FEATURES), *(linear(width) for _ in range(8)))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        start = mark(self.place)
        pooled = self.layers(rows.bfloat16()).mean(1, dtype=torch.float32)
        self.spans.append((start, mark(self.place)))
        return pooled


def embed(model: Any, tokens: int, index: int) -> torch.Tensor:
    return model(torch.from_numpy(np.random.default_rng(index).random((ROWS, tokens, FEATURES), np.float32)))


def main(device: str) -> None:
    width, tokens, seconds = (8192, 128, 1.0) if device == "cuda" else (16, 2, 0.05)
    real, workers = Model(device, width).requires_grad_(False), min(8, cores())

    def turn(model: Any, workers: int) -> tuple[float, float]:
        with stoker.Loader(range(1 << 30), None, transform=partial(embed, model, tokens), workers=workers) as loader:
            results = iter(loader)
            for _ in range(2 + 3 * workers):
                next(results)
            first, calls, began = len(real.spans), 0, time.perf_counter()
            while time.perf_counter() - began < seconds or len(real.spans) < first + 2:
                next(results)
                calls += 1
            spans, elapsed = real.spans[first:], time.perf_counter() - began
        busy = busy_seconds(spans[1:])
        return calls * ROWS / elapsed, 1e5 * busy / spans[0][1].elapsed_time(spans[-1][1])

    turns = {
        PLAIN: partial(turn, lambda rows: real(rows.to(device)).cpu(), 0),
        "queued": partial(turn, stoker.share(real), workers),
        "merged": partial(turn, stoker.share(real, independent_rows=True), workers),
    }
    samples, rows = interleave(turns, 5), []
    for column, unit in enumerate(("rows/s", "% of the time busy")):
        peer, *ours = ([each[column] for each in samples[name]] for name in turns)
        figures = [Figure("stoker", name, values) for name, values in zip(("queued", "merged"), ours, strict=True)]
        rows.append(Row(f"shared model, {workers} workers", unit, Target(PLAIN), [Figure(PLAIN, "", peer)], figures))
    print(markdown(rows))
