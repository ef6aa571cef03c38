"""Time loaders with and without the sampling of their stacks."""

import contextlib
import functools
import io
import time
from unittest import mock

import torch
from PIL import Image
from torchvision.transforms import v2

import stoker
from benchmarks.harness import Figure, Row, Target, interleave
from stoker.workers.sampler import Sampler

BATCH = 32
LEAD_IN_SECONDS, TURN_SECONDS = 0.5, 1.0


class Endless:
    def __len__(self):
        return 1 << 30


class Pictures(Endless):
    def __init__(self):
        self.jpeg = io.BytesIO()
        Image.effect_noise((500, 375), 20).convert("RGB").save(self.jpeg, "JPEG")
        self.transform = v2.Compose([v2.RandomResizedCrop(224), v2.RandAugment(), v2.PILToTensor()])

    def __getitem__(self, index):
        return self.transform(Image.open(io.BytesIO(self.jpeg.getvalue())).convert("RGB"))


class Python(Endless):
    def __getitem__(self, index):
        return sum(len(str(each)) for each in range(2000))


class HeldGil(Endless):
    def __getitem__(self, index):
        return sum(range(100_000))


class Tiny(Endless):
    def __getitem__(self, index):
        return index


def microseconds(dataset, workers, *, sampled):
    """For a sample. Forked workers inherit the patch."""
    off = contextlib.nullcontext() if sampled else mock.patch.object(Sampler, "is_due", lambda self, now: False)
    with off, stoker.torch.DataLoader(dataset, BATCH, num_workers=workers) as loader:
        batches = iter(loader)
        for seconds in (LEAD_IN_SECONDS, TURN_SECONDS):
            began, count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - began) < seconds:
                next(batches)
                count += BATCH
    return 1e6 * elapsed / count


def measure(name, kind, workers, args):
    torch.set_num_threads(1)
    turn = functools.partial(microseconds, kind(), workers)
    turns = {"off": functools.partial(turn, sampled=False), "on": functools.partial(turn, sampled=True)}
    samples = interleave(turns, args.repeats)
    off, on = Figure("off", "", samples["off"]), Figure("on", "", samples["on"])
    return [Row(name, "µs a sample", Target("off", at_most=1.02), [off], [on])]


CASES = {
    name: functools.partial(measure, name, kind, workers)
    for name, kind, workers in [
        ("pictures", Pictures, 2),
        ("python", Python, 2),
        ("held-gil", HeldGil, 2),
        ("tiny-inline", Tiny, 0),
    ]
}
