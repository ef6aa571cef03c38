"""http:// and https://, through the session of fsspec's HTTP file system."""

from __future__ import annotations

import asyncio
import contextlib
import html
import os
import re
from collections.abc import AsyncIterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, urljoin

from stoker.errors import require
from stoker.streams.remote.clients.base import CONNECTIONS, UNCACHED, Client, Entry, Url, Write, check_range
from stoker.streams.remote.failures import Kind, Trouble, of_status
from stoker.streams.shards import Shard

_PAGE_BYTES, _DEPTH = 64 << 20, 16
_LINK = re.compile(r"""<a\s(?:[^<>]*?\s)?href=["']([^"'<>?#]+)["']""", re.IGNORECASE)
_SIGNING = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid|sig|s[eprtv]|spr"
    r"|sk(oid|tid|[tesv]))=",
    re.IGNORECASE,
)
"""Parameters that differ each time a URL is signed. Any other may choose the object."""


def connect(url: Url, options: dict[str, Any], stall: float) -> Client:
    return Web(options, stall)


def timeouts(stall: float) -> Any:
    return require("aiohttp", "remote").ClientTimeout(sock_connect=stall, sock_read=stall)


class Web(Client):
    lists_sizes = False

    def __init__(self, options: dict[str, Any], stall: float) -> None:
        aiohttp = require("aiohttp", "remote")

        async def get_client(**given: Any) -> Any:
            connector = given.pop("connector", None) or aiohttp.TCPConnector(limit=CONNECTIONS)
            ours = {"timeout": timeouts(stall), "trust_env": True, "requote_redirect_url": False}
            return aiohttp.ClientSession(connector=connector, **{**ours, "read_bufsize": 1 << 20, **given})

        system = require("fsspec.implementations.http", "remote").HTTPFileSystem
        self.fs = system(**{"get_client": get_client, **options, **UNCACHED, "encoded": True})

    async def info(self, url: Url) -> Entry:
        """By a GET of one byte, since a signed URL allows no HEAD."""
        async with self._get(_address(url), {"Range": "bytes=0-0"}, allowed=416) as answer:
            is_page = answer.content_type == "text/html"
            if is_page and (answer.url.path.endswith("/") or "." not in answer.url.name):
                return Entry(url, is_folder=True)
            has_ranges = answer.status != 200 or "Content-Range" in answer.headers  # rclone sends a range as 200.
            size = answer.headers.get("Content-Range" if has_ranges else "Content-Length", "").rpartition("/")[2]
            if answer.status == 206:
                await answer.content.read(2)  # The connection can then be used again.
        if answer.status != 416 and not size.isdecimal():
            raise Trouble(Kind.REFUSED, "its server does not tell its size")
        version = _version(answer.headers)
        # Without a version, what an earlier run has cached cannot be trusted.
        scope = "&".join(each for each in url.query.split("&") if not _SIGNING.match(each))
        scope += "" if version else os.urandom(16).hex()
        return Entry(url, False, 0 if answer.status == 416 else int(size), version, scope, has_ranges)

    async def children(self, url: Url, prefix: str) -> list[Entry]:
        """The links on the folder's page."""
        page = bytearray()
        async with self._get(_address(url.at(url.path + "/")), {}) as answer:
            async for chunk in answer.content.iter_any():
                page += chunk
                if len(page) > _PAGE_BYTES:
                    raise Trouble(Kind.REFUSED, f"its page is larger than {_PAGE_BYTES >> 20} MiB")
        base = str(answer.url.with_query(None).with_user(None))
        links = {unquote(urljoin(base, html.unescape(each))) for each in _LINK.findall(page.decode(errors="replace"))}
        names = [link.removeprefix(unquote(base)) for link in links if link.startswith(unquote(base))]
        return [
            Entry(url.at(f"{url.path}/{re.sub('[%?#]', lambda c: quote(c[0]), name.rstrip('/'))}"), name.endswith("/"))
            for name in names
            if re.fullmatch("[^/]+/?", name)
        ]

    async def files_below(self, url: Url, depth: int = _DEPTH) -> list[Entry]:
        if not depth:
            raise Trouble(Kind.REFUSED, f"its folders are more than {_DEPTH} deep")
        entries = [each for each in await self.children(url, "") if "/." not in each.url.path[len(url.path) :]]
        below = await asyncio.gather(*(self.files_below(each.url, depth - 1) for each in entries if each.is_folder))
        return [each for some in (entries, *below) for each in some if not each.is_folder]

    async def read(self, url: Url, shard: Shard, start: int, stop: int, write: Write) -> None:
        await self.copy(_address(url), {}, shard, start, stop, write, is_pinned=False)

    async def copy(
        self,
        address: str,
        headers: dict[str, str],
        shard: Shard,
        start: int,
        stop: int,
        write: Write,
        *,
        is_pinned: bool,
    ) -> None:
        """``is_pinned`` says that the address itself names the version."""
        async with self._get(address, {**headers, "Range": f"bytes={start}-{stop - 1}"}) as answer:
            if not is_pinned and _version(answer.headers) != shard.version:
                raise Trouble(Kind.CHANGED)
            check_range(answer.headers.get("Content-Range"), answer.content_length, shard, start, stop)
            async for chunk in answer.content.iter_any():
                write(chunk)

    @contextlib.asynccontextmanager
    async def _get(self, address: str, headers: dict[str, str], allowed: int = 200) -> AsyncIterator[Any]:
        session, options = await self.fs.set_session(), dict(self.fs.kwargs)
        options["headers"] = {"Accept-Encoding": "identity", **(options.get("headers") or {}), **headers}
        async with session.get(self.fs.encode_url(address), **options, auto_decompress=False) as answer:
            if answer.status not in (200, 206, allowed):
                pause = answer.headers.get("Retry-After", "")
                raise of_status(answer.status, float(pause) if pause.isdecimal() else 0.0)
            yield answer


def _address(url: Url) -> str:
    """What is already escaped stays as it is, or a signature would no longer fit."""
    host, slash, path = url.path.partition("/")
    rest = quote(slash + path + (url.query and f"?{url.query}"), safe="%/:=&?~+!$,;'@()*")
    return f"{url.scheme}://{url.userinfo and quote(url.userinfo, safe='%:') + '@'}{host}{rest}"


def _version(headers: Mapping[str, str]) -> str:
    return headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified", "")
