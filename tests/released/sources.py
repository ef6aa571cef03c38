"""Each variant of the built-in sources, and the files that they read."""

import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from pyarrow import feather
from tensordict import TensorDict

import stoker
from stoker.sources import Images, Mix, SharedList, Table, TokenShards, write_tokens
from tests.released import user_code
from tests.released.stored import ARTEFACTS, HERE, seed_globals, text_of
from tests.sources.images import pictures

BOS = 99
PICTURES = [f"{'cat' if number < 4 else 'dog'}/{number}.png" for number in range(7)]


def columns():
    return {"id": np.arange(11), "group": {"x": np.arange(22, dtype=np.float32).reshape(11, 2)}}


def tensors():
    return TensorDict({"id": torch.arange(11), "group": {"x": torch.arange(22.0).view(11, 2)}}, [11])


def write_shards():
    for shard in range(2):
        documents = [[BOS, *range(shard + at, shard + at + at * 5 % 9)] for at in range(12)]
        write_tokens(f"shards/{shard}.bin", documents)


def write_pictures():
    """Two flat halves, so that a flip or a crop shows."""
    halves = (np.repeat([[10 * at, 255 - at]], [5, 7], 1).repeat(9, 0).astype(np.uint8) for at in range(len(PICTURES)))
    files = {name: pictures.encoded(Image.fromarray(each), "PNG") for name, each in zip(PICTURES, halves, strict=True)}
    pictures.write(Path("pictures"), files)
    return files


def write_inputs():
    """Fill the current folder."""
    Path("npy/group").mkdir(parents=True)
    np.save("npy/id.npy", columns()["id"])
    np.save("npy/group/x.npy", columns()["group"]["x"])
    ragged = [list(range(row % 3 + 1)) for row in range(11)]
    feather.write_feather(pa.table({"id": range(11), "name": list("abcdefghijk"), "ragged": ragged}), "table.arrow")
    tensors().memmap_("tensordict")
    write_shards()
    np.arange(60, dtype=np.uint16).tofile("bare.bin")
    files = write_pictures()
    pictures.write_lmdb("pictures.lmdb", files)
    Path("labels.txt").write_text("".join(f"{name} {at % 3}\n" for at, name in enumerate(reversed(PICTURES))))
    with zipfile.ZipFile("pictures.zip", "w") as zipped, tarfile.open("pictures.tar", "w") as tarred:
        for name, data in files.items():  # Pickles hold offsets, so no member's size may depend on Pillow's version.
            zipped.writestr(name, padded := data.ljust(400, b"\0"))
            member = tarfile.TarInfo(name)
            member.size = len(padded)
            tarred.addfile(member, io.BytesIO(padded))
    shutil.copytree(ARTEFACTS / "pack", "pack")


def tokens(packing, paths="shards", **options):
    return TokenShards(f"{HERE}/{paths}", 7, packing, BOS, **{"cache_dir": f"{HERE}/indexes", **options})


def images(path, labels=None, **options):
    return Images(f"{HERE}/{path}", labels and f"{HERE}/{labels}", **{**pictures.WHOLE, "flip": True, **options})


SOURCES = {
    "table-npy": lambda: Table(f"{HERE}/npy"),
    "table-columns": lambda: Table(f"{HERE}/npy", ["group.x"]),
    "table-blocks": lambda: Table(f"{HERE}/npy", shuffle_block=2, shuffle_window=2),
    "table-arrow": lambda: Table(f"{HERE}/table.arrow"),
    "table-tensordict": lambda: Table(f"{HERE}/tensordict", tensordict=True),
    "table-arrays": lambda: Table({**columns(), "name": list("abcdefghijk")}),
    "table-tensors": lambda: Table(tensors()),
    "tokens-bos": lambda: tokens("bos"),
    "tokens-stream": lambda: tokens("stream"),
    "tokens-best-fit": lambda: tokens("best_fit", segment_ids=True, positions=True),
    "tokens-bare": lambda: tokens("stream", "bare.bin", file_dtype="uint16", dtype="int64"),
    "images-folder": lambda: images("pictures"),
    "images-labels": lambda: images("pictures", "labels.txt"),
    "images-zip": lambda: images("pictures.zip"),
    "images-tar": lambda: images("pictures.tar"),
    "images-lmdb": lambda: images("pictures.lmdb", "labels.txt"),
    "images-pack": lambda: images("pack"),
    "images-cropped": lambda: images("pictures", crop="random", size=3, channels_last=False),
    "images-transformed": lambda: images("pictures", transform=user_code.invert),
    "mix-built-in": lambda: Mix([tokens("bos"), tokens("stream"), tokens("best_fit")], [3, 2, 1], seed=4, length=14),
    "mix-plain": lambda: Mix([user_code.Draws(), [np.full(4, -1)] * 2], [3, 1]),
    "list-strings": lambda: SharedList(PICTURES),
    "list-objects": lambda: SharedList([{"id": row, "box": (row, 0.5)} for row in range(7)]),
}


def contents(source):
    """The repr comes first: Grain's checkpoints hold it, and are refused under another."""
    seed_globals(0)
    with stoker.Loader(source, 4, shuffle=True, workers=0) as loader:
        return [repr(source), len(source), text_of(source[1]), *map(text_of, loader)]
