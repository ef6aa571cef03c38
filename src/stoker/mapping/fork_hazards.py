"""Tell whether a function that has run in this process now depends on something that a fork would lose or share."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from typing import Any

from stoker.system import files, proc
from stoker.workers import gpus


class ForkHazards:
    """Make it just before the function first runs."""

    def __init__(self) -> None:
        self._descriptors = set(proc.descriptors())
        self._threads = set(threading.enumerate())
        self._thread_count = proc.thread_count()
        self._runtime = gpus.live_runtime()

    def found(self, held: Iterable[tuple[str, Any]]) -> str | None:
        """What the function does, as the end of a sentence. An earlier map may have made what it holds."""
        for name, value in held:
            with contextlib.suppress(Exception):  # A subclass may refuse in any way.
                if what := _unforkable(value):
                    return f"holds {what} in {name}"
        if (runtime := gpus.live_runtime()) != self._runtime:
            return f"starts {runtime}"
        if any(map(_is_needed, set(threading.enumerate()) - self._threads)):
            return "starts a thread"
        if "polars" in sys.modules and proc.thread_count() > self._thread_count:
            return "starts the threads of Polars"
        harmless = {file.fd for file in files.read_only_files()}  # Each worker gets an offset of its own in those.
        opened = [path for fd, path in set(proc.descriptors()) - self._descriptors if fd not in harmless]
        if any(path.startswith(files.GPU_DEVICES) for path in opened):
            return "uses a GPU"
        # Arenas and the like are stoker's own, and a source of random bytes can be shared.
        opened = [path for path in opened if not path.startswith(("/memfd:", "/proc/", "/dev/urandom", "/dev/null"))]
        return f"leaves {min(opened)} open" if opened else None


def _is_needed(thread: threading.Thread) -> bool:
    """A progress bar does without its thread, and each worker's event loop starts its own."""
    return thread.is_alive() and not (type(thread).__module__.startswith("tqdm") or thread.name.startswith("asyncio_"))


def _unforkable(value: Any) -> str | None:
    kind, torch = type(value), sys.modules.get("torch")
    if torch is not None and issubclass(kind, torch.Tensor):
        return None if value.device.type in ("cpu", "meta") else "a tensor on a GPU"
    if issubclass(kind, socket.socket):
        return "a connection" if value.fileno() >= 0 else None
    if issubclass(kind, threading.Thread):
        return "a thread" if value is not threading.current_thread() and _is_needed(value) else None
    if issubclass(kind, subprocess.Popen):
        return "a subprocess" if value.returncode is None else None
    # It belongs to the event loop that first waits on it, and its limit is meant for the whole map.
    return f"an asyncio.{kind.__name__}" if kind.__module__ in ("asyncio.locks", "asyncio.queues") else None
