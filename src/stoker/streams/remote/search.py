"""The objects that URLs stand for, by the rules of local paths and in few requests."""

from __future__ import annotations

import asyncio
import glob
import os
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from stoker.errors import FetchError
from stoker.streams import listing
from stoker.streams.listing import matches_name
from stoker.streams.remote.clients.base import CONNECTIONS, Client, Entry, Url
from stoker.streams.remote.failures import Kind, Patience, Trouble
from stoker.streams.remote.tasks import map_concurrently

T = TypeVar("T")

_MANY = 32
"""From this many names in one folder on, listing the folder is quicker than asking for each."""


class Search:
    def __init__(self, client: Client, patience: Patience, wanted: Callable[[str], bool]) -> None:
        self._client, self._patience, self._wanted = client, patience, wanted
        self._known: dict[Url, Entry] = {}
        self._turns = asyncio.Semaphore(CONNECTIONS)

    async def run(self, urls: Sequence[Url]) -> list[list[Entry]]:
        folders: defaultdict[Url, list[str]] = defaultdict(list)
        for url in urls:
            folder, _, name = url.path.rpartition("/")
            if folder and self._client.lists_sizes and not glob.has_magic(url.path):
                folders[url.at(folder)].append(name)
        await map_concurrently(self._learn, [each for each in folders.items() if len(each[1]) >= _MANY], CONNECTIONS)
        return await map_concurrently(self._files, urls, CONNECTIONS)

    async def _learn(self, group: tuple[Url, list[str]]) -> None:
        folder, names = group
        prefix = os.path.commonprefix(names)  # noqa: RUF071
        try:
            entries = await self._ask(lambda: self._client.children(folder, prefix))
        except Trouble as trouble:
            if trouble.kind in (Kind.DENIED, Kind.MISSING):  # One may be allowed to read objects but not to list them.
                return
            raise trouble.about(folder.name) from None
        self._known.update((entry.url, entry) for entry in entries if not entry.is_folder)

    async def _files(self, url: Url) -> list[Entry]:
        if url in self._known:
            return [self._known[url]]
        try:
            found = await self._find(url.at(url.path.rstrip("/")), is_folder=url.path.endswith("/"))
        except Trouble as trouble:
            raise trouble.about(url.name) from None
        in_order = sorted({entry.url.path: entry for entry in found}.items())
        return await map_concurrently(self._complete, [entry for _, entry in in_order], CONNECTIONS)

    async def _find(self, url: Url, is_folder: bool) -> list[Entry]:
        path = url.path[len(url.host) + 1 :]  # An IPv6 address has brackets.
        if "*" not in path:
            try:
                entry = Entry(url, True) if is_folder else await self._ask(lambda: self._client.info(url))
                if found := await self._expand(entry):
                    return found
                if not glob.has_magic(path):
                    raise FetchError(listing.no_shards_in(url.name))
            except Trouble as trouble:
                if not glob.has_magic(path) or trouble.kind not in (Kind.MISSING, Kind.DENIED):
                    raise
        if found := await self._match(url.at(url.host), path.split("/")):
            return found
        raise FetchError(listing.nothing_matches(url.name))

    async def _expand(self, entry: Entry) -> list[Entry]:
        if not entry.is_folder:
            return [entry]
        return [each for each, names in await self._below(entry.url) if self._is_shard(each, names)]

    async def _match(self, folder: Url, parts: list[str]) -> list[Entry]:
        while len(parts) > 1 and not glob.has_magic(parts[0]):
            folder, parts = folder.at(f"{folder.path}/{parts[0]}"), parts[1:]
        try:
            if parts[0] == "**":
                return [each for each, names in await self._below(folder) if self._fits(each, names, parts)]
            children = await self._ask(lambda: self._client.children(folder, re.split(r"[*?\[]", parts[0])[0]))
        except Trouble as trouble:
            if trouble.kind is Kind.MISSING:
                return []
            raise

        async def descend(entry: Entry) -> list[Entry]:
            return await self._match(entry.url, parts[1:]) if parts[1:] else await self._expand(entry)

        matches = [each for each in children if matches_name(each.url.path.rpartition("/")[2], parts[0])]
        found = await map_concurrently(descend, [each for each in matches if each.is_folder or not parts[1:]], _MANY)
        return [entry for entries in found for entry in entries]

    def _fits(self, entry: Entry, names: list[str], parts: list[str]) -> bool:
        """Whether the pattern matches the file, or a folder of which it is a shard."""
        if not parts or not names:
            return not parts and (not names or self._is_shard(entry, names))
        if parts[0] != "**":
            return matches_name(names[0], parts[0]) and self._fits(entry, names[1:], parts[1:])
        rest = parts[1:] or ["*"]
        return self._fits(entry, names, rest) or (matches_name(names[0], "*") and self._fits(entry, names[1:], parts))

    def _is_shard(self, entry: Entry, names: list[str]) -> bool:
        hidden = next((name for name in names if name.startswith(listing.HIDDEN)), None)
        if hidden == listing.DELTA_LOG:
            raise listing.delta_table(entry.url.name.rpartition(f"/{hidden}")[0])
        return hidden is None and self._wanted(entry.url.name)

    async def _below(self, folder: Url) -> list[tuple[Entry, list[str]]]:
        """Each file, with the names that lead to it."""
        entries = await self._ask(lambda: self._client.files_below(folder))
        return [(each, each.url.path[len(folder.path) + 1 :].split("/")) for each in entries if not each.is_folder]

    async def _complete(self, entry: Entry) -> Entry:
        try:
            full = entry if entry.size is not None else await self._ask(lambda: self._client.info(entry.url))
        except Trouble as trouble:
            raise trouble.about(entry.url.name) from None
        if full.is_folder:
            raise FetchError(f"{entry.url.name} is a web page and not a shard. Leave it out with a narrower pattern.")
        return full

    async def _ask(self, request: Callable[[], Awaitable[T]]) -> T:
        async with self._turns:
            return await self._patience.ask(request)
