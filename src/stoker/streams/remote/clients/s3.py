"""s3://, through s3fs."""

from __future__ import annotations

from typing import Any
from urllib.parse import unquote

from stoker.errors import require
from stoker.streams.remote.clients.base import CONNECTIONS, UNCACHED, Client, Entry, Url, Write, check_range
from stoker.streams.remote.failures import Kind, Trouble
from stoker.streams.shards import Shard

_CHUNK, _DATED = 1 << 20, "modified "


def connect(url: Url, options: dict[str, Any], stall: float) -> Client:
    if url.userinfo:
        key, _, secret = url.userinfo.partition(":")
        options = {**options, "key": unquote(key), "secret": unquote(secret)}
    config = {
        "max_pool_connections": CONNECTIONS,
        "connect_timeout": stall,
        "read_timeout": stall,
        "retries": {"total_max_attempts": 1},
        **(options.get("config_kwargs") or {}),
    }
    fs = require("s3fs", "remote").S3FileSystem(**{**options, **UNCACHED, "config_kwargs": config})
    fs.retries = 1
    return S3(fs)


class S3(Client):
    def __init__(self, fs: Any) -> None:
        self.fs = fs

    async def info(self, url: Url) -> Entry:
        return await super().info(url) if "/" in url.path else Entry(url, is_folder=True)

    async def children(self, url: Url, prefix: str) -> list[Entry]:
        return self.entries(url, await self.fs._lsdir(url.path, prefix=prefix))

    async def files_below(self, url: Url) -> list[Entry]:
        return self.entries(url, await self.fs._lsdir(url.path, delimiter=""))

    async def read(self, url: Url, shard: Shard, start: int, stop: int, write: Write) -> None:
        bucket, _, key = url.path.partition("/")
        answer = await self.fs._call_s3(
            "get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **self.fs.req_kw
        )
        body = answer["Body"]
        try:
            if shard.version not in (self.version(answer), _date(answer)):
                raise Trouble(Kind.CHANGED)
            check_range(answer.get("ContentRange"), answer.get("ContentLength"), shard, start, stop)
            while chunk := await body.read(_CHUNK):
                write(chunk)
        finally:
            body.close()

    def version(self, info: dict[str, Any]) -> str:
        return info.get("ETag", "").strip('"') or _date(info)

    def entry(self, url: Url, info: dict[str, Any]) -> Entry:
        entry = super().entry(url, info)
        return entry._replace(scope=self.fs._s3.meta.endpoint_url) if entry.version.startswith(_DATED) else entry


def _date(info: dict[str, Any]) -> str:
    """For a store that has no ETags. A header has only whole seconds."""
    return f"{_DATED}{int(info['LastModified'].timestamp())}" if info.get("LastModified") else ""
