"""The full demo's trainer: a small CNN on JPEGs. Its arguments are a row's name and the workload as JSON."""

from __future__ import annotations

import functools
import json
import sys
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import stoker  # Its modules load on first use, so torch's row is not charged for them.
from stoker.cli.demo.data import PHOTOGRAPHS
from stoker.cli.demo.workload import Workload, train

RESIZED, SIDE = 256, 224


def _dataset(row: str, folder: str) -> Any:
    """No step is random: stoker seeds each batch and torch each worker, so random crops would need an option."""
    if row != "stoker + Images":
        steps = [
            transforms.Resize(RESIZED),
            transforms.CenterCrop(SIDE),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
        return datasets.ImageFolder(folder, transforms.Compose(steps))
    from stoker.sources import Images

    images = Images(folder, size=SIDE, crop="center", flip=False, center_fraction=SIDE / RESIZED)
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
