"""The share of time that the GPU waits while it trains ResNet-50 in bf16 from JPEGs."""

import itertools
import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, models, transforms

from benchmarks.gpu.events import busy_seconds, mark
from benchmarks.gpu.loaders import batches
from benchmarks.harness import Remote, cached, cores, interleave
from benchmarks.loaders.workloads import ENDLESS

IMAGES = 256
TARGET = 2
NORMALIZE = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
RESIDENT = "one batch that stays on the GPU"


def write_jpegs(folder: Path) -> None:
    """Noise at every scale, which takes 120 kB, about as much as an ImageNet photograph."""
    rng = np.random.default_rng(0)
    for number in range(IMAGES):
        layers = (rng.integers(256, size=(side, side, 3), dtype="u1") for side in (4, 32, 210))
        pixels = sum(np.asarray(Image.fromarray(each).resize((500, 375))) // 3 for each in layers)
        (folder / str(number % 10)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / str(number % 10) / f"{number}.jpg", quality=95)


class Trainer:
    def __init__(self, library: str, folder: Path, device: str) -> None:
        self.device = device
        self.batch_size, side, self.steps = (256, 224, min(48, 2 * cores())) if device == "cuda" else (2, 32, 2)
        self.model = models.resnet50().to(device, memory_format=torch.channels_last)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.001, momentum=0.9)
        labels = torch.zeros(self.batch_size, dtype=torch.int64, device=device)
        self.batches = itertools.repeat((torch.randn(self.batch_size, 3, side, side, device=device), labels))
        self.train(2)  # Before there are workers, which would fill their queues meanwhile.
        if library != RESIDENT:
            steps = [transforms.RandomResizedCrop(side), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
            dataset = datasets.ImageFolder(folder, transforms.Compose([*steps, NORMALIZE]))
            sampler = torch.utils.data.RandomSampler(dataset, num_samples=ENDLESS)
            self.batches = batches(library, device, dataset, self.batch_size, sampler=sampler, num_workers=cores())

    def train(self, steps: int = 0) -> tuple[float, float]:
        """Images a second, and the percentage of the GPU's time that lies between steps."""
        spans = []
        for images, labels in itertools.islice(self.batches, (steps or self.steps) + 1):
            start = mark(self.device)
            with torch.autocast(self.device, torch.bfloat16):
                scores = self.model(images.contiguous(memory_format=torch.channels_last))
                loss = torch.nn.functional.cross_entropy(scores, labels)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            spans.append((start, mark(self.device)))
        # The first step only gives the GPU something to do while the second is queued.
        busy, whole = busy_seconds(spans[1:]), spans[0][1].elapsed_time(spans[-1][1]) / 1000
        return (len(spans) - 1) * self.batch_size / whole, 100 * (1 - busy / whole)

    def close(self) -> None:
        self.batches = None


def main(device: str) -> None:
    folder, names = cached(f"noise-jpegs-{IMAGES}", write_jpegs), ("torch", "stoker", RESIDENT)
    with ExitStack() as cleanup, ThreadPoolExecutor() as pool:
        remotes = pool.map(
            lambda name: cleanup.enter_context(Remote(f"{__name__}:Trainer", name, folder, device)), names
        )
        turns = {
            name: partial(remote.call, "train", 4 if name == RESIDENT else 0)
            for name, remote in zip(names, list(remotes), strict=True)
        }
        interleave(turns, 1)
        samples = interleave(turns, 5)
    print(
        f"| ResNet-50 in bf16, fed by | images/s | the GPU waits | worst turn | under {TARGET}% |\n" + "|---" * 5 + "|"
    )
    for name in names:
        rates, waits = zip(*samples[name], strict=True)
        rate, wait = statistics.median(rates), statistics.median(waits)
        met = "-" if name != "stoker" else "yes" if wait < TARGET else "**no**"
        print(f"| {name} | {rate:,.0f} | {wait:.2f}% | {max(waits):.2f}% | {met} |")
    kilobytes = statistics.mean(path.stat().st_size for path in folder.rglob("*.jpg")) / 1000
    print(f"\n{cores()} workers, JPEGs of {kilobytes:.0f} kB.")
    if not find_spec("simplejpeg"):
        print("simplejpeg is missing, so stoker replaced none of the transforms.")
