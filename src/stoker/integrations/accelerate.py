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


def unsharded(dataset: Any) -> Any:
    """The iterable inside the one that Accelerate puts around it to keep a rank's part."""
    return dataset.dataset if _is_a(dataset, "IterableDatasetShard") else dataset


def rank_for(loader: Any) -> tuple[int, int] | None:
    """The rank and world size that a loader of an iterable is to read for. None if it is not Accelerate's."""
    if _is_a(loader.dataset, "IterableDatasetShard"):  # Ranks that share a model's tensors count as one here.
        return loader.dataset.process_index, loader.dataset.num_processes
    return None if wrapper_of(loader) is None else (0, 1)


def wrapper_of(loader: Any) -> Any:
    """The wrapper that is calling the loader, if any. In ``len()`` only the call stack tells."""
    frame: Any = sys._getframe() if "accelerate.data_loader" in sys.modules else None
    while frame is not None:
        is_accelerate = frame.f_globals.get("__name__") == "accelerate.data_loader"
        if is_accelerate and (caller := frame.f_locals.get("self")) is not loader and unwrapped(caller) is loader:
            return caller
        frame = frame.f_back
    return None


def ranks_served(wrapper: Any) -> int:
    """Under ``dispatch_batches`` the main process reads for all."""
    return int(wrapper.state.num_processes) if _is_a(wrapper, "DataLoaderDispatcher") else 1


def batches_per_step(wrapper: Any) -> int:
    """How many the wrapper takes from the loader for each one that it gives."""
    served = ranks_served(wrapper)
    return 1 if served == 1 or wrapper.split_batches or wrapper.submesh_tp else served


def _is_a(value: Any, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("accelerate.data_loader"), name, ()))
