"""The full demo's trainer: a small CNN on JPEGs. Its arguments are a row's name and the workload as JSON."""

from __future__ import annotations

import functools
import io
import json
import sys
from pathlib import Path
from typing import Any

import lmdb
import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

import stoker  # Its modules load on first use, so torch's row is not charged for them.
from stoker.cli.demo.data import DATABASE, LABELS, PHOTOGRAPHS, SIDE
from stoker.cli.demo.workload import Workload, train


class Photographs(Dataset[tuple[torch.Tensor, int]]):
    """Centre crops, read the way ImageNet in LMDB usually is.

    Nothing is random, so loaders that agree on the order reach the same loss.
    """

    def __init__(self, folder: str) -> None:
        self.environment = lmdb.open(str(Path(folder, DATABASE)), readonly=True, lock=False)
        self.transaction = self.environment.begin()
        self.lines = Path(folder, LABELS).read_text().splitlines()

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        key, label = self.lines[index].split()
        jpeg = self.transaction.get(key.encode())
        if jpeg is None:
            raise KeyError(key)
        image = Image.open(io.BytesIO(jpeg)).convert("RGB")
        side = min(image.size)
        left, top = (image.width - side) // 2, (image.height - side) // 2
        crop = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
        pixels = torch.from_numpy(np.array(crop)).permute(2, 0, 1).contiguous()
        return pixels.float().div_(127.5).sub_(1), int(label)


def _dataset(row: str, folder: str) -> Any:
    if row != "stoker + Images":
        return Photographs(folder)
    from stoker.sources import Images

    images = Images(Path(folder, DATABASE), Path(folder, LABELS), SIDE, "center", flip=False, normalize=(0.5, 0.5))
    images.prepare()  # Like the other rows' imports, loading its code comes before the clock starts.
    return images


def small_cnn() -> nn.Module:
    def block(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride), nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(
        block(3, 16, kernel=8, stride=8),
        block(16, 32, kernel=3, stride=2),
        block(32, 64, kernel=3, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, len(PHOTOGRAPHS)),
    )


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, images: torch.Tensor, labels: torch.Tensor) -> float:
    loss = nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()
    return loss.item() * len(labels)


def main(row: str, work: Workload) -> None:
    torch.set_num_threads(work.trainer_threads)
    loader = (DataLoader if row == "torch" else stoker.torch.DataLoader)(
        _dataset(row, work.folder),
        work.batch_size,
        shuffle=True,
        generator=torch.Generator().manual_seed(work.seed),
        num_workers=work.workers,
        persistent_workers=True,
    )
    torch.manual_seed(work.seed)
    model = small_cnn()
    train(loader, work.epochs, functools.partial(_step, model, torch.optim.Adam(model.parameters(), lr=3e-3)))


if __name__ == "__main__":
    main(sys.argv[1], Workload(**json.loads(sys.argv[2])))
