"""What every store's client does, and the part of it that fsspec does alike for all."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from stoker.streams import listing
from stoker.streams.remote.failures import Kind, Trouble
from stoker.streams.shards import Shard

UNCACHED = {"skip_instance_cache": True, "use_listings_cache": False}
CONNECTIONS = 128

Write = Callable[[bytes], None]


class Url(NamedTuple):
    scheme: str
    userinfo: str
    path: str
    """It begins with the host or the bucket."""
    query: str

    @classmethod
    def parse(cls, text: str) -> Url:
        return cls(*listing.split_url(text))

    @property
    def name(self) -> str:
        return f"{self.scheme}://{self.path}"

    @property
    def host(self) -> str:
        return self.path.partition("/")[0]

    def at(self, path: str) -> Url:
        return self._replace(path=path)

    def __repr__(self) -> str:
        return self.name


class Entry(NamedTuple):
    url: Url
    is_folder: bool = False
    size: int | None = None
    """None if the listing does not tell."""
    version: str = ""
    scope: str = ""
    """What else tells this object from others of the same name and version."""
    has_ranges: bool = True
    source: Url | None = None
    """Where to fetch it, if not at ``url``."""


class Client:
    """Its coroutines run on fsspec's loop. They raise anything, and their caller tries again."""

    lists_sizes = True
    fs: Any

    async def info(self, url: Url) -> Entry:
        return self.entry(url, await self.fs._info(self.native(url)))

    async def children(self, url: Url, prefix: str) -> list[Entry]:
        """It may leave out those whose names do not begin with ``prefix``."""
        return self.entries(url, await self.fs._ls(self.native(url), detail=True))

    async def files_below(self, url: Url) -> list[Entry]:
        return self.entries(url, (await self.fs._find(self.native(url), detail=True)).values())

    async def read(self, url: Url, shard: Shard, start: int, stop: int, write: Write) -> None:
        """Pass on bytes as they come, and none unless they are of the shard's version."""
        raise NotImplementedError

    def native(self, url: Url) -> str:
        """Its path in the file system."""
        return url.path

    def version(self, info: dict[str, Any]) -> str:
        raise NotImplementedError

    def entry(self, url: Url, info: dict[str, Any]) -> Entry:
        # Consoles make a folder as an empty object whose name ends in a slash.
        if info["type"] == "directory" or info["name"].endswith("/"):
            return Entry(url, is_folder=True)
        return Entry(url, False, info["size"], self.version(info))

    def entries(self, folder: Url, infos: Iterable[dict[str, Any]]) -> list[Entry]:
        root = self.native(folder) + "/"
        below = ((info["name"][len(root) :].rstrip("/"), info) for info in infos if info["name"].startswith(root))
        return [self.entry(folder.at(f"{folder.path}/{name}"), info) for name, info in below if name]


def check_range(content_range: str | None, length: int | None, shard: Shard, start: int, stop: int) -> None:
    """An answer without a Content-Range has the whole object."""
    sent, _, size = (content_range or f"bytes 0-{shard.size - 1}/{length or '*'}").partition("/")
    if size not in (str(shard.size), "*"):
        raise Trouble(Kind.CHANGED)
    if sent != f"bytes {start}-{stop - 1}":
        raise Trouble(Kind.TRANSIENT, "it answers with other bytes than were asked for")
