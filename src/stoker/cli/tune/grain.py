"""Rebuild a Grain loader at another setting."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

from stoker.engine.options import NAMES
from stoker.errors import StokerError


def is_data_loader(loader: object) -> bool:
    classes = type(loader).__mro__
    return any(cls.__name__ == "DataLoader" and "grain" in cls.__module__.split(".") for cls in classes)


def allow_unparsed_flags() -> None:
    """Grain reads absl's flags as it starts workers, which fails unless ``absl.app`` ran the program."""
    flags = sys.modules.get("absl.flags")
    if flags is not None and not flags.FLAGS.is_parsed():
        flags.FLAGS.mark_as_parsed()


def rebuild(loader: Any, workers: int | None, threads: int | None) -> Any:
    try:
        from stoker.grain import internals

        options, arguments = loader.multiprocessing_options, internals.arguments_of(loader)
    except (AttributeError, ImportError):
        raise StokerError(
            "cannot rebuild this Grain loader. Give the function a worker count as its argument, "
            "and leave out --threads."
        ) from None
    reading = arguments.pop("read_options")
    if hasattr(loader, "on_error"):  # The drop-in.
        arguments |= {name: getattr(loader, name) for name in NAMES if name != "workers"}
    return type(loader)(
        **arguments,
        worker_count=options.num_workers if workers is None else workers,
        worker_buffer_size=options.per_worker_buffer_size,
        read_options=reading if threads is None else dataclasses.replace(reading, num_threads=threads),
    )
