"""Each library's way to put batches on a device."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from benchmarks.loaders.contenders import loader_class


def batches(library: str, device: str, dataset: Any, batch_size: int, **options: Any) -> Iterator[list[Any]]:
    """Closing the generator stops the workers."""
    if library == "stoker":
        with closing(loader_class(library)(dataset, batch_size, device=device, **options)) as loader:
            yield from loader
    else:
        for batch in loader_class(library)(dataset, batch_size, pin_memory=True, **options):
            yield [each.to(device, non_blocking=True) for each in batch]
