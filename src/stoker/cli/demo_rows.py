"""The loaders that the demo compares, one for each row of its table."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

Batches = AbstractContextManager[Iterable[Any]]


@dataclass(frozen=True)
class Plan:
    """The work, which is the same for every row."""

    folder: str
    images: int
    epochs: int
    batch_size: int
    workers: int
    trainer_threads: int
    seed: int


def _arguments(plan: Plan) -> dict[str, Any]:
    import torch

    from stoker.cli.demo_dataset import Photographs

    return {
        "dataset": Photographs(plan.folder),
        "batch_size": plan.batch_size,
        "shuffle": True,
        "generator": torch.Generator().manual_seed(plan.seed),
        "num_workers": plan.workers,
        "persistent_workers": True,
    }


def _torch(plan: Plan) -> Batches:
    from torch.utils.data import DataLoader

    return nullcontext(DataLoader(**_arguments(plan)))


def _stoker(plan: Plan) -> Batches:
    from stoker.torch import DataLoader

    loader: Batches = DataLoader(**_arguments(plan))
    return loader


# Each row imports its own loader, so that none is charged for another's modules.
ROWS: dict[str, Callable[[Plan], Batches]] = {"torch": _torch, "stoker": _stoker}
