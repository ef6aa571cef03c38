"""A range of an object into a file: in pieces side by side, each of which goes on where its answer broke off."""

from __future__ import annotations

import asyncio
import os

from stoker.streams.remote.clients.base import Client, Url
from stoker.streams.remote.failures import Kind, Patience, Trouble
from stoker.streams.remote.tasks import map_concurrently
from stoker.streams.shards import Shard

PIECE_BYTES = 8 << 20
PIECES_AT_ONCE = 32
"""Of all large ranges together. They take turns in order, so that the range that was asked for first is whole first."""


class Download:
    def __init__(self, client: Client, url: Url, shard: Shard, span: range, fd: int, *, has_ranges: bool) -> None:
        self._client, self._url, self._shard, self._span, self._fd = client, url, shard, span, fd
        self._has_ranges = has_ranges
        self._unwritten: OSError | None = None

    async def run(self, patience: Patience, turns: asyncio.Semaphore) -> None:
        """Raises ``Trouble`` if the store is at fault, and ``OSError`` if the file is."""
        span = self._span

        async def in_turn(start: int) -> None:
            async with turns:
                await self._piece(start, min(start + PIECE_BYTES, span.stop), patience)

        try:
            if len(span) <= PIECE_BYTES or not self._has_ranges:
                await self._piece(span.start, span.stop, patience)
            else:
                await map_concurrently(in_turn, span[::PIECE_BYTES], PIECES_AT_ONCE)
        except Trouble:
            if self._unwritten is None:
                raise
        if self._unwritten is not None:
            raise self._unwritten

    async def _piece(self, start: int, stop: int, patience: Patience) -> None:
        at = furthest = start

        def write(chunk: bytes) -> None:
            nonlocal at, furthest
            if at + len(chunk) > stop:
                raise Trouble(Kind.REFUSED, "its server sends more bytes than were asked for")
            self._write(chunk, at)
            at += len(chunk)
            furthest = max(furthest, at)

        async def attempt() -> None:
            nonlocal at
            at = at if self._has_ranges else start
            if at < stop:
                await self._client.read(self._url, self._shard, at, stop, write)
            if at < stop:
                raise Trouble(Kind.TRANSIENT, "it hangs up")

        await patience.retry(attempt, lambda: furthest)

    def _write(self, chunk: bytes, at: int) -> None:
        view, offset = memoryview(chunk), at - self._span.start
        try:
            while view:
                written = os.pwrite(self._fd, view, offset)
                view, offset = view[written:], offset + written
        except OSError as error:
            self._unwritten = error
            raise Trouble(Kind.REFUSED) from None
