"""Writers of small shards. Each makes its folder, compresses by the name's suffix, and returns the path."""

import bz2
import gzip
import io
import json
import lzma
import os
import tarfile
from pathlib import Path

from stoker.streams.shards import Shard


def compress(data, name):
    suffix = Path(name).suffix.lower()
    if suffix in (".zst", ".zstd"):
        import zstandard

        return zstandard.compress(data)
    if suffix in (".gz", ".tgz"):
        return gzip.compress(data, 1, mtime=0)
    return {".bz2": bz2.compress, ".xz": lzma.compress}.get(suffix, bytes)(data)


def write_bytes(path, data):
    """As they are, whatever the name."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def write_parquet(path, rows, **options):
    """``rows`` is a list of dicts or a table. ``options``, such as ``row_group_size``, go to ``write_table``."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    file = io.BytesIO()
    pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(list(rows)), file, **options)
    return write_bytes(path, file.getvalue())


def write_jsonl(path, rows):
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return write_bytes(path, compress(lines.encode(), path))


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    """``members`` are pairs of a name and bytes."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def write_tar(path, samples, format=tarfile.PAX_FORMAT):
    """A sample is a dict of ``__key__`` and fields. Bytes and text are stored as they are, other values as JSON."""
    members = [
        (f"{sample['__key__']}.{field}", _encode(value))
        for sample in samples
        for field, value in sample.items()
        if not field.startswith("__")
    ]
    return write_bytes(path, compress(tar_bytes(members, format), path))


def _encode(value):
    return value if isinstance(value, bytes) else (value if isinstance(value, str) else json.dumps(value)).encode()


def local_shard(path):
    status = os.stat(path)
    return Shard(os.path.abspath(path), status.st_size, str(status.st_mtime_ns))
