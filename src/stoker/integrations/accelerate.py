"""What stoker needs to know when Accelerate, and so ``transformers.Trainer``, iterates a loader."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple


class Prepared(NamedTuple):
    epoch: int
    """As given to ``set_epoch``."""
    skipped: int
    """Batches that a resume has left out, and that count towards a batch's number."""


def prepared(loader: Any, samplers: Iterable[Any]) -> Prepared | None:
    """Accelerate's wrapper enters itself in ``GradientState`` just before it iterates the loader inside."""
    if (module := sys.modules.get("accelerate.data_loader")) is None:
        return None
    for wrapper in reversed(module.GradientState().dataloader_references):
        if wrapper is not None and vars(wrapper).get("base_dataloader") is loader:
            skips = {id(each): each.skip_batches for each in samplers if isinstance(each, module.SkipBatchSampler)}
            return Prepared(int(vars(wrapper).get("iteration", 0)), sum(skips.values()))
    return None


def unwrapped(loader: Any) -> Any:
    """The loader inside Accelerate's wrapper. Anything else comes back as it is."""
    return getattr(loader, "__dict__", {}).get("base_dataloader", loader)
