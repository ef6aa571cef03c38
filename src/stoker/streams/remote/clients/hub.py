"""hf://: the Hugging Face Hub's file system lists one commit, and the bytes come over plain HTTP."""

from __future__ import annotations

import asyncio
import os
import threading
from typing import Any
from urllib.parse import quote

from stoker.errors import require
from stoker.streams.remote.clients.base import Client, Entry, Url, Write
from stoker.streams.remote.clients.web import Web
from stoker.streams.remote.failures import Kind, Trouble
from stoker.streams.shards import Shard


def connect(url: Url, options: dict[str, Any], stall: float) -> Client:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # It would ask the public Hub for a list, whatever the endpoint.
    return Hub(require("huggingface_hub", "remote"), options, Web({}, stall))


class Hub(Client):
    """A shard's version is its Git blob, so that a commit to other files keeps the cache and saved states valid."""

    def __init__(self, hub: Any, options: dict[str, Any], web: Web) -> None:
        self.fs, self._web = hub.HfFileSystem(**{**options, "skip_instance_cache": True}), web
        self._api = hub.HfApi(endpoint=self.fs.endpoint, token=self.fs.token)
        self._headers = require("huggingface_hub.utils", "remote").build_hf_headers(token=self.fs.token)
        self._commits: dict[tuple[str, str, str], str] = {}
        self._lock = threading.Lock()

    async def info(self, url: Url) -> Entry:
        def info() -> Entry:
            return self.entry(url, self.fs.info(self.native(url)))

        return await asyncio.to_thread(info)

    async def children(self, url: Url, prefix: str) -> list[Entry]:
        return await asyncio.to_thread(lambda: self.entries(url, self.fs.ls(self.native(url), detail=True)))

    async def files_below(self, url: Url) -> list[Entry]:
        return await asyncio.to_thread(lambda: self.entries(url, self.fs.find(self.native(url), detail=True).values()))

    async def read(self, url: Url, shard: Shard, start: int, stop: int, write: Write) -> None:
        repository, _, rest = url.path.partition("@")
        address = f"{self.fs.endpoint}/{repository}/resolve/{quote(rest)}"
        await self._web.copy(address, self._headers, shard, start, stop, write, is_pinned=True)

    def native(self, url: Url) -> str:
        """With the commit that the revision stood for when it was first asked about."""
        with self._lock:
            path = self.fs.resolve_path(url.path)
            if not hasattr(path, "revision"):
                raise Trouble(Kind.REFUSED, "a bucket of the Hub has no commits, and only repositories are read")
            if (key := (path.repo_type, path.repo_id, path.revision)) not in self._commits:
                self._commits[key] = self._api.repo_info(path.repo_id, revision=key[2], repo_type=key[0]).sha
        kind = "" if path.repo_type == "model" else f"{path.repo_type}s/"
        return f"{kind}{path.repo_id}@{self._commits[key]}/{path.path_in_repo}".rstrip("/")

    def version(self, info: dict[str, Any]) -> str:
        return str(info["blob_id"])

    def entry(self, url: Url, info: dict[str, Any]) -> Entry:
        return super().entry(url, info)._replace(source=url.at(info["name"]))
