"""An S3 server on loopback that is as slow to answer as a real one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tests.streams.servers import Reply, Request, Server, rclone, s3_server

LATENCY = 0.05


class _Store(Server):
    def answer(self, request: Request) -> Reply:
        # rclone only lists. Passing objects through it would take yet more of the contenders' cores.
        path = Path(self.folder, unquote(urlsplit(request.path).path).lstrip("/"))
        if ".." not in path.parts and path.is_file():
            return self.answer_with_file(path, request.headers)
        return super().answer(request)


@contextmanager
def store(folder: Path) -> Iterator[Server]:
    """Each folder in ``folder`` is a bucket."""
    if rclone() is None:
        raise SystemExit("This case needs rclone on the PATH.")
    with s3_server(folder, etags=False) as s3, _Store(folder, upstream=s3.url, latency=LATENCY) as server:
        yield server
