"""The loaders that the demo compares, one for each row of its table."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.cli.demo.data import DATABASE, LABELS, SIDE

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


def _photographs(plan: Plan) -> Any:
    from stoker.cli.demo.dataset import Photographs

    return Photographs(plan.folder)


def _arguments(plan: Plan, dataset: Any) -> dict[str, Any]:
    import torch

    return {
        "dataset": dataset,
        "batch_size": plan.batch_size,
        "shuffle": True,
        "generator": torch.Generator().manual_seed(plan.seed),
        "num_workers": plan.workers,
        "persistent_workers": True,
    }


def _torch(plan: Plan) -> Batches:
    from torch.utils.data import DataLoader

    return nullcontext(DataLoader(**_arguments(plan, _photographs(plan))))


def _stoker(plan: Plan) -> Batches:
    from stoker.torch import DataLoader

    loader: Batches = DataLoader(**_arguments(plan, _photographs(plan)))
    return loader


def _images(plan: Plan) -> Batches:
    """The same crops in the same order, with the hand-written dataset replaced too."""
    from stoker.sources import Images
    from stoker.torch import DataLoader

    folder = Path(plan.folder)
    images = Images(folder / DATABASE, folder / LABELS, SIDE, "center", flip=False, normalize=(0.5, 0.5))
    images.prepare()  # Like the other rows' imports, loading its code comes before the clock starts.
    loader: Batches = DataLoader(**_arguments(plan, images))
    return loader


# Each row imports its own loader, so that none is charged for another's modules.
ROWS: dict[str, Callable[[Plan], Batches]] = {"torch": _torch, "stoker": _stoker, "stoker + Images": _images}
