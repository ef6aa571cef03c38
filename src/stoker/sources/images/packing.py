"""Write a collection of images as one LMDB that ``Images`` opens with no label file."""

from __future__ import annotations

import io
import os
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stoker.common.files import replacing
from stoker.errors import require, warn
from stoker.sources.images import database
from stoker.sources.images.collection import Collection
from stoker.sources.images.decode import MAX_PIXELS, ORIENTATION_TAG, Image, Picture
from stoker.sources.images.render import painter

_COMMIT_BYTES = 64 << 20
_ROOM_FOR_A_RECORD = 64 << 10
_AHEAD_FOR_A_THREAD = 8


@dataclass(frozen=True)
class Packing:
    max_side: int | None = None
    quality: int = 95
    threads: int = 1
    max_pixels: int = MAX_PIXELS


def pack(images: Collection, target: str, how: Packing, report: Callable[[Exception | None], None]) -> int:
    """Returns the count. ``report`` gets None or an error for each image; unless it raises, a bad one is left out."""
    labels: list[int] = []
    keys: list[bytes] = []
    _check_target(target)
    with (
        replacing(target) as folder,
        _create(folder) as environment,
        closing(_in_order(images, how)) as results,
    ):
        pending: list[tuple[bytes, bytes]] = []
        size = 0
        for label, result in zip(images.index.values.tolist(), results, strict=True):
            try:
                key, data = result.result()
            except (ValueError, KeyError, OSError) as error:
                report(error)
                continue
            keys.append(key)
            labels.append(label)
            pending.append((key, data))
            if (size := size + len(data)) >= _COMMIT_BYTES:
                _commit(environment, pending)
                pending, size = [], 0
            report(None)
        if not keys:
            raise ValueError(f"No image of {images.path} can be used.")
        _commit(environment, pending + database.index_records(keys, labels, images.index.classes))
        environment.sync(True)
    return len(keys)


def _check_target(target: str) -> None:
    if os.path.lexists(target) and (os.path.islink(target) or not os.path.isdir(target) or os.listdir(target)):
        raise FileExistsError(f"{target} exists already. Remove it, or choose another name.")
    if os.path.ismount(target):  # The rename would fail, after all the work.
        raise FileExistsError(f"{target} is a mount point. Name a new folder inside it.")


def _create(folder: Path) -> Any:
    lmdb = require("lmdb", "images")
    folder.mkdir(0o755, parents=True)  # lmdb would too, but its failure is no OSError.
    return lmdb.open(str(folder), lock=False, sync=False)


def _commit(environment: Any, records: list[tuple[bytes, bytes]]) -> None:
    used = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    environment.set_mapsize(used + sum(len(data) + _ROOM_FOR_A_RECORD for _, data in records) + _COMMIT_BYTES)
    with environment.begin(write=True) as writing:
        for key, data in records:
            writing.put(key, data)


def _in_order(images: Collection, how: Packing) -> Generator[Future[tuple[bytes, bytes]], None, None]:
    pool = ThreadPoolExecutor(how.threads, "StokerPack")
    ahead: deque[Future[tuple[bytes, bytes]]] = deque()
    try:
        for row in range(len(images.index.keys)):
            ahead.append(pool.submit(_record, images, row, how))
            if len(ahead) >= _AHEAD_FOR_A_THREAD * how.threads:
                yield ahead.popleft()
        yield from ahead
    finally:
        pool.shutdown(cancel_futures=True)


def _record(images: Collection, row: int, how: Packing) -> tuple[bytes, bytes]:
    key = database.encoded(images.index.keys[row])
    with images.reader() as read:
        data = read(row)
    try:
        if len(key) > database.MAX_KEY_BYTES or b"\0" in key:
            raise ValueError(f"its name is longer than LMDB's {database.MAX_KEY_BYTES} bytes, or holds a NUL")
        picture = Picture(data, how.max_pixels)
        if how.max_side and max(picture.width, picture.height) > how.max_side:
            if not picture.is_deep:
                return key, _shrunk(picture, how.max_side, how.quality)
            warn("Images of more than 8 bits a channel are not shrunk, since a JPEG would lose their depth.")
        picture.decode(reduction=8)  # A fault is better found now than in the middle of training.
    except ValueError as error:
        raise ValueError(f"The image {images.describe(row)} cannot be used: {error}.") from None
    return key, data


def _shrunk(picture: Picture, side: int, quality: int) -> bytes:
    longest = max(picture.width, picture.height)
    height, width = (max(1, round(each * side / longest)) for each in (picture.height, picture.width))
    rgb = np.empty((height, width, 3), np.uint8)
    painter().paint(picture, (0.0, 0.0, float(picture.width), float(picture.height)), 1, rgb)
    tags = Image.Exif()
    if (orientation := picture.orientation()) != 1:
        tags[ORIENTATION_TAG] = orientation
    file = io.BytesIO()
    Image.fromarray(rgb).save(file, "JPEG", quality=quality, exif=tags.tobytes() if tags else b"")
    return file.getvalue()
