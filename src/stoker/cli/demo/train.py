"""Train the demo's model with one row's loader, printing a line of JSON for each step.

This runs as a program, so that a row inherits neither the heap nor the warm caches of the one before it.
"""

from __future__ import annotations

import functools
import json
import sys

import torch
from torch import nn

from stoker.cli.demo.data import PHOTOGRAPHS
from stoker.cli.demo.loop import train
from stoker.cli.demo.rows import ROWS, Plan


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


def main(row: str, plan: Plan) -> None:
    torch.set_num_threads(plan.trainer_threads)
    with ROWS[row](plan) as loader:
        torch.manual_seed(plan.seed)
        model = small_cnn()
        train(loader, plan.epochs, functools.partial(_step, model, torch.optim.Adam(model.parameters(), lr=3e-3)))


if __name__ == "__main__":
    main(sys.argv[1], Plan(**json.loads(sys.argv[2])))
