"""As much of Google Cloud Storage, Azure Blob Storage and the Hugging Face Hub as their clients need to read.

Each serves the folders in its ``folder`` as buckets, containers or datasets. None checks a signature.
"""

import base64
import hashlib
import json
import re
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.streams.servers import SECRET, Reply, Server


def _parts(request):
    url = urlsplit(request.path)
    return unquote(url.path), dict(parse_qsl(url.query))


def _listing(bucket, prefix="", delimiter=""):
    """The names of the objects, and the prefixes that stand for folders."""
    names = sorted(str(path.relative_to(bucket)) for path in bucket.rglob("*") if path.is_file())
    rests = [name[len(prefix) :] for name in names if name.startswith(prefix)]
    folders = sorted({prefix + rest.partition("/")[0] + "/" for rest in rests if delimiter and "/" in rest})
    return [prefix + rest for rest in rests if not (delimiter and "/" in rest)], folders


def _json(value):
    return Reply(200, {"Content-Type": "application/json"}, json.dumps(value).encode())


class Gcs(Server):
    prefix = "gs://"

    @property
    def storage_options(self):
        return {"endpoint_url": self.url, "token": SECRET}

    def answer(self, request):
        path, query = _parts(request)
        download, name, has_objects, key = re.fullmatch(r"(/download)?/storage/v1/b/([^/]+)(/o)?/?(.*)", path).groups()
        bucket = self.folder / name

        def describe(key):
            status = (bucket / key).stat()
            return {"bucket": name, "name": key, "size": str(status.st_size), "generation": str(status.st_mtime_ns)}

        if not ((bucket / key).is_file() if key else bucket.is_dir()):
            return Reply(404, {})
        if download:
            is_same = query.get("ifGenerationMatch") in (None, describe(key)["generation"])
            return self.answer_with_file(bucket / key, request.headers) if is_same else Reply(412, {})
        if key or not has_objects:
            return _json(describe(key) if key else {"name": name})
        keys, folders = _listing(bucket, query.get("prefix", ""), query.get("delimiter"))
        return _json({"kind": "storage#objects", "items": [describe(key) for key in keys], "prefixes": folders})


class Azure(Server):
    prefix = "az://"

    @property
    def storage_options(self):
        key = base64.b64encode(SECRET.encode()).decode()
        return {"connection_string": f"AccountName=me;AccountKey={key};BlobEndpoint={self.url}/me"}

    def answer(self, request):
        path, query = _parts(request)
        name, _, key = path.removeprefix("/me/").partition("/")
        container = self.folder / name
        if not ((container / key).is_file() if key else container.is_dir()):
            return Reply(404, {"x-ms-error-code": "BlobNotFound" if key else "ContainerNotFound"})
        if key:
            reply = self.answer_with_file(container / key, {"Range": request.headers.get("x-ms-range", "")})
            return reply._replace(headers={**reply.headers, "x-ms-blob-type": "BlockBlob"})
        if query.get("comp") != "list":
            return Reply(200, {})

        def describe(key):
            headers = self.answer_with_file(container / key, {}).headers
            return (
                f"<Blob><Name>{escape(key)}</Name><Properties><Etag>{headers['ETag'][1:-1]}</Etag><Content-Length>"
                f"{headers['Content-Length']}</Content-Length><BlobType>BlockBlob</BlobType></Properties></Blob>"
            )

        keys, folders = _listing(container, prefix := query.get("prefix", ""), delimiter := query.get("delimiter", ""))
        blobs = [*map(describe, keys), *(f"<BlobPrefix><Name>{escape(each)}</Name></BlobPrefix>" for each in folders)]
        page = (
            f'<?xml version="1.0" encoding="utf-8"?><EnumerationResults ServiceEndpoint="{self.url}/me/" '
            f'ContainerName="{name}"><Prefix>{escape(prefix)}</Prefix><Delimiter>{delimiter}</Delimiter>'
            f"<Blobs>{''.join(blobs)}</Blobs><NextMarker/></EnumerationResults>"
        )
        return Reply(200, {"Content-Type": "application/xml"}, page.encode())


class Hub(Server):
    """A dataset's ``main`` is its folder as it is now. Each commit that was ever named is kept in ``commits``."""

    prefix = "hf://datasets/me/"

    def __init__(self, folder, commits):
        super().__init__(folder)
        self.commits = commits

    @property
    def storage_options(self):
        return {"endpoint": self.url, "token": SECRET}

    def answer(self, request):
        path, query = _parts(request)
        match = re.fullmatch(r"(?:/api)?/datasets/me/([^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not match or not (self.folder / match[1]).is_dir():
            return Reply(404, {"X-Error-Code": "RepoNotFound"})
        name, action, revision, key = match.groups()
        commit = self._commit(self.folder / name) if revision in (None, "main") else self.commits / revision
        if action in (None, "revision"):
            return _json({"id": f"me/{name}", "sha": commit.name})
        if not ((commit / key).is_dir() if action == "tree" else (commit / key).is_file()):
            return Reply(404, {"X-Error-Code": "EntryNotFound"})
        if action == "resolve":
            return self.answer_with_file(commit / key, request.headers)

        def describe(path):
            kind, data = ("file", path.read_bytes()) if path.is_file() else ("directory", b"")
            oid = hashlib.sha1(data).hexdigest()
            return {"type": kind, "path": str(path.relative_to(commit)), "size": len(data), "oid": oid}

        is_recursive = query.get("recursive", "").lower() == "true"
        return _json([describe(path) for path in sorted((commit / key).glob("**/*" if is_recursive else "*"))])

    def _commit(self, folder):
        files = {key: (folder / key).read_bytes() for key in _listing(folder)[0]}
        commit = self.commits / hashlib.sha1(repr(files).encode()).hexdigest()
        with self._lock:
            for key, data in files.items():
                if not (commit / key).exists():
                    (commit / key).parent.mkdir(parents=True, exist_ok=True)
                    (commit / key).write_bytes(data)
        return commit
