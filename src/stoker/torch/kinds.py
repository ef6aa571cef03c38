"""Recognise the torch loaders that need special treatment, without importing the code that serves them."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from stoker.integrations import accelerate
from stoker.streams import is_stream

if TYPE_CHECKING:
    from stoker.streams.description import Stream


def asks_for_threads(loader: object) -> bool:
    """True if its ``multiprocessing_context`` makes threads that pose as processes, as MONAI's does."""
    worker = getattr(getattr(loader, "multiprocessing_context", None), "Process", None)
    return isinstance(worker, type) and issubclass(worker, threading.Thread)


def stream_of(loader: Any) -> Stream | None:
    """The ``stoker.stream`` that it reads. Only then is ``stoker.torch.streaming`` imported, which takes a while."""
    dataset = accelerate.unsharded(getattr(loader, "dataset", None))
    return dataset if is_stream(dataset) else None
