"""Coroutines that run side by side, and fail together."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


async def map_concurrently(function: Callable[[T], Awaitable[R]], items: Sequence[T], most: int) -> list[R]:
    """They are begun in order. After a failure the others are cancelled, and have ended when this raises."""
    results: dict[int, R] = {}
    left = enumerate(items)

    async def work() -> None:
        for index, item in left:
            results[index] = await function(item)

    workers = [asyncio.ensure_future(work()) for _ in range(min(most, len(items)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
    return [results[index] for index in range(len(items))]
