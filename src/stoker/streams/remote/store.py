"""Shards in object stores: listed, and fetched by range through the cache."""

from __future__ import annotations

import asyncio
import json
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from stoker.errors import FetchError, require
from stoker.streams.remote import clients
from stoker.streams.remote.cache import Cache
from stoker.streams.remote.clients.base import Client, Entry, Url
from stoker.streams.remote.download import PIECES_AT_ONCE, Download
from stoker.streams.remote.failures import Patience, Trouble
from stoker.streams.remote.search import Search
from stoker.streams.shards import Part, Shard
from stoker.system import shm

T = TypeVar("T")


class _Address(NamedTuple):
    """``Shard.address`` is this, as JSON."""

    url: Sequence[str]
    scope: str
    has_ranges: bool


@dataclass
class _Flight:
    """One fetch, and the threads that wait for it."""

    fd: Future[int] = field(default_factory=Future)
    threads: int = 0


class RemoteStore:
    def __init__(
        self, storage_options: Mapping[str, Any], cache_dir: str, cache_limit: int | None, say: Callable[[str], None]
    ) -> None:
        self._options, self._say, self._patience = storage_options, say, Patience.from_environment()
        self._cache = Cache(cache_dir, cache_limit, self._say_once)
        self._clients: dict[tuple[str, str, str], Client] = {}
        self._flights: dict[str, _Flight] = {}
        self._said: set[str] = set()
        self._lock, self._connecting = threading.Lock(), threading.Lock()
        self._turns = asyncio.Semaphore(PIECES_AT_ONCE)

    def find(self, patterns: Sequence[str], wanted: Callable[[str], bool]) -> list[list[Shard]]:
        """The shards of each pattern, which has no braces. ``wanted`` chooses among the objects of a folder."""
        urls = [Url.parse(pattern) for pattern in patterns]
        for url in urls:
            clients.check(url)
        groups: defaultdict[Client, list[Url]] = defaultdict(list)
        for url in dict.fromkeys(urls):
            groups[self._client(url)].append(url)
        found: dict[Url, list[Entry]] = {}
        for client, group in groups.items():
            found.update(zip(group, _run(Search(client, self._patience, wanted).run(group)), strict=True))
        self._check_versions([entry for entries in found.values() for entry in entries])
        return [[_shard(entry) for entry in found[url]] for url in urls]

    def open(self, shard: Shard, start: int, stop: int) -> Part:
        if start >= min(stop, shard.size):
            return Part(shm.create("range"), 0)
        address = _Address(*json.loads(shard.address))
        span = range(start, min(stop, shard.size)) if address.has_ranges else range(shard.size)
        key = json.dumps([shard.name, address.scope, shard.version, shard.size, span.start, span.stop])

        def fill(fd: int) -> None:
            url = Url(*address.url)
            download = Download(self._client(url), url, shard, span, fd, has_ranges=address.has_ranges)
            try:
                _run(download.run(self._patience, self._turns))
            except Trouble as trouble:
                raise trouble.about(shard.name) from None

        return Part(self._once(key, lambda: self._cache.open(key, len(span), fill)), start - span.start)

    def _once(self, key: str, open_file: Callable[[], int]) -> int:
        """Threads that ask together share the outcome, also one that the cache cannot keep."""
        with self._lock:
            is_first = key not in self._flights
            flight = self._flights.setdefault(key, _Flight())
            flight.threads += 1
        if is_first:
            try:
                flight.fd.set_result(open_file())
            except BaseException as error:
                flight.fd.set_exception(error)
            with self._lock:
                del self._flights[key]
        fd = flight.fd.result()
        with self._lock:
            flight.threads -= 1
            return os.dup(fd) if flight.threads else fd

    def _client(self, url: Url) -> Client:
        key = url.scheme, url.userinfo, url.host
        with self._connecting:
            try:
                if key not in self._clients:
                    self._clients[key] = clients.connect(url, self._options, self._patience.stall)
            except Trouble as trouble:
                raise trouble.about(url.name) from None
            return self._clients[key]

    def _check_versions(self, entries: Sequence[Entry]) -> None:
        if unversioned := next((entry for entry in entries if entry.size and not entry.version), None):
            self._say_once(
                f"The server of {unversioned.url.name} sends neither an ETag nor a date, so a change that keeps a "
                "shard's size goes unnoticed, and each stream fetches its shards anew. Have it send one of them."
            )
        scopes: dict[tuple[str, int | None, str], Entry] = {}
        for entry in entries:
            other = scopes.setdefault((entry.url.name, entry.size, entry.version), entry)
            if other.url.query != entry.url.query and other.scope != entry.scope:
                raise FetchError(
                    f"Two URLs of {entry.url.name} differ only in their query, and their objects have the same size "
                    "and version, so they cannot be told apart. Give each shard a path or an ETag of its own."
                )

    def _say_once(self, message: str) -> None:
        with self._lock:
            is_new = message not in self._said
            self._said.add(message)
        if is_new:
            self._say(message)


def _shard(entry: Entry) -> Shard:
    assert entry.size is not None
    address = _Address(entry.source or entry.url, entry.scope, entry.has_ranges)
    return Shard(entry.url.name, entry.size, entry.version, json.dumps(address))


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    return asyncio.run_coroutine_threadsafe(coroutine, require("fsspec.asyn", "remote").get_loop()).result()
