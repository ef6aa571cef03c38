"""gs://: gcsfs lists and signs, and the bytes come over plain HTTP."""

from __future__ import annotations

import asyncio
import logging
import os
from typing import Any
from urllib.parse import urlencode

from stoker.errors import require
from stoker.streams.remote.clients.base import UNCACHED, Client, Entry, Url, Write
from stoker.streams.remote.clients.web import Web, timeouts
from stoker.streams.shards import Shard


def connect(url: Url, options: dict[str, Any], stall: float) -> Client:
    os.environ["GCSFS_NO_TELEMETRY"] = "1"  # Its constructor would probe the cloud's metadata server.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # It would load gRPC, which is not used here.
    logging.getLogger("gcsfs").disabled = True  # It prints a traceback for each request that fails.
    if options.get("anon"):
        options = {**options, "token": "anon"}
    fs = require("gcsfs.core", "remote").GCSFileSystem(**{"requests_timeout": timeouts(stall), **options, **UNCACHED})
    return Gcs(fs, Web({"client_kwargs": options.get("session_kwargs")}, stall))


class Gcs(Client):
    def __init__(self, fs: Any, web: Web) -> None:
        self.fs, self._web = fs, web

    async def children(self, url: Url, prefix: str) -> list[Entry]:
        return self.entries(url, await self.fs._ls(url.path, detail=True, prefix=prefix))

    async def read(self, url: Url, shard: Shard, start: int, stop: int, write: Write) -> None:
        headers = {"Accept-Encoding": "gzip"}  # Otherwise an object that is stored compressed comes whole and unpacked.
        await asyncio.to_thread(self.fs.credentials.apply, headers)
        address = f"{self.fs.url(url.path)}&{urlencode(self.fs._get_params({'ifGenerationMatch': shard.version}))}"
        await self._web.copy(address, headers, shard, start, stop, write, is_pinned=True)

    def version(self, info: dict[str, Any]) -> str:
        return str(info["generation"])
