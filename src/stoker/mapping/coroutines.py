"""Run an ``async def`` function many times at once, and keep the order."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import sys
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

AT_ONCE = 1000
"""For each worker, as in ``datasets``."""

T = TypeVar("T")


class EventLoop:
    """A worker keeps one for life, since semaphores and clients bind to the loop that first uses them."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()

    def run(self, awaitable: Any) -> Any:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:  # In a notebook this thread has a loop running already.
            with ThreadPoolExecutor(1, "StokerLoop") as thread:
                return thread.submit(self._loop.run_until_complete, awaitable).result()
        return self._loop.run_until_complete(awaitable)

    def each(
        self, function: Callable[[T], Coroutine[Any, Any, Any]], items: Iterable[T]
    ) -> Iterator[tuple[T, asyncio.Task[Any]]]:
        """Each item with its task, once that has ended."""
        starting = ((item, self._loop.create_task(function(item))) for item in items)
        running: deque[tuple[T, asyncio.Task[Any]]] = deque()
        try:
            running += itertools.islice(starting, AT_ONCE)
            while running:
                if not (task := running[0][1]).done():
                    with contextlib.suppress(Exception):  # The task keeps it for the caller.
                        self.run(task)
                yield running.popleft()
                running += itertools.islice(starting, 1)
        finally:
            tasks = [task for _, task in running]
            for task in tasks:
                task.cancel()
            if tasks:
                self.run(asyncio.gather(*tasks, return_exceptions=True))

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing() and self._pid == os.getpid() and not self._loop.is_running():
            self._loop.close()
