"""az://, through adlfs."""

from __future__ import annotations

from typing import Any

from stoker.errors import require
from stoker.streams.remote.clients.base import UNCACHED, Client, Url, Write
from stoker.streams.remote.failures import Kind, Trouble
from stoker.streams.shards import Shard


def connect(url: Url, options: dict[str, Any], stall: float) -> Client:
    system = require("adlfs", "remote").AzureBlobFileSystem
    fs = system(**{**system._get_kwargs_from_urls(url.name), **options, **UNCACHED})
    fs.service_client._config.retry_policy.total_retries = 0  # Its own pauses begin at 15 s.
    return Azure(fs, stall)


class Azure(Client):
    def __init__(self, fs: Any, stall: float) -> None:
        self.fs = fs
        self._options = {"connection_timeout": stall, "read_timeout": stall, "decompress": False}

    async def read(self, url: Url, shard: Shard, start: int, stop: int, write: Write) -> None:
        container, _, blob = self.native(url).partition("/")
        client = self.fs.service_client.get_blob_client(container, blob)
        download = await client.download_blob(start, stop - start, **self._options)
        if download.properties.etag.strip('"') != shard.version:
            raise Trouble(Kind.CHANGED)
        async for chunk in download.chunks():  # Any further request is conditional on the first one's ETag.
            write(chunk)

    def native(self, url: Url) -> str:
        """The host may be container@account."""
        return url.host.partition("@")[0] + url.path[len(url.host) :]

    def version(self, info: dict[str, Any]) -> str:
        return str(info["etag"]).strip('"')
