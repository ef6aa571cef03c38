"""Every private name of torch's data loading that stoker uses."""

from __future__ import annotations

import importlib
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, dataloader

_worker: Any = importlib.import_module("torch.utils.data._utils.worker")
_collate: Any = importlib.import_module("torch.utils.data._utils.collate")
_pin: Any = importlib.import_module("torch.utils.data._utils.pin_memory")

collate_map: dict[Any, Callable[..., Any]] = _collate.default_collate_fn_map
collate_with_map: Callable[..., Any] = _collate.collate
stock_tensor_collate: Callable[..., Any] = _collate.collate_tensor_fn
stock_array_collate: Callable[..., Any] = _collate.collate_numpy_array_fn
stock_int_collate: Callable[..., Any] = _collate.collate_int_fn

ITERATOR_CONSTRUCTORS = (
    (dataloader._SingleProcessDataLoaderIter, "__init__"),
    (dataloader._MultiProcessingDataLoaderIter, "__init__"),
)
ITERATOR_RESTART = (dataloader._MultiProcessingDataLoaderIter, "_reset")
ITERATOR_ADVANCE = (dataloader._BaseDataLoaderIter, "__next__")


def worker_pids(iterator: Any) -> list[int]:
    """Of the workers that one of torch's own iterators has running."""
    return [] if getattr(iterator, "_shutdown", False) else [each.pid for each in getattr(iterator, "_workers", ())]


def wrap_own_fetcher(iterator: Any, wrap: Callable[[Any], Any]) -> None:
    iterator._dataset_fetcher = wrap(iterator._dataset_fetcher)


def wrap_new_fetchers(wrap: Callable[[Any], Any]) -> None:
    kinds: Any = dataloader._DatasetKind
    create = kinds.create_fetcher
    kinds.create_fetcher = staticmethod(lambda *arguments: wrap(create(*arguments)))


def pin_memory(batch: Any, device: str) -> Any:
    return _pin.pin_memory(batch, device)


def seed_like_a_worker(base_seed: int, worker: int) -> None:
    random.seed(base_seed + worker)
    torch.default_generator.manual_seed(base_seed + worker)
    np.random.seed(_worker._generate_state(base_seed, worker))


def set_worker_info(worker: int, workers: int, seed: int, dataset: Any) -> None:
    _worker._worker_info = _worker.WorkerInfo(id=worker, num_workers=workers, seed=seed, dataset=dataset)


def draw_shared_seed(generator: Any, group: Any) -> int:
    return int(dataloader._share_dist_seed(generator, group))  # type: ignore[no-untyped-call]


def index_sampler(loader: DataLoader[Any]) -> Any:
    return loader._index_sampler


def kept_iterator(loader: DataLoader[Any]) -> Any:
    """Where torch keeps persistent workers. Lightning clears it to end them."""
    return loader._iterator


def keep_iterator(loader: DataLoader[Any], iterator: Any) -> None:
    loader._iterator = iterator


def iterator_factory(owner: Any) -> Callable[..., Any]:
    factory: Callable[..., Any] = owner._get_iterator
    return factory


def replace_iterator_factory(factory: Any) -> None:
    DataLoader._get_iterator = factory  # type: ignore[method-assign]


def has_own_iterator(loader: DataLoader[Any]) -> bool:
    return type(loader)._get_iterator is not DataLoader._get_iterator
