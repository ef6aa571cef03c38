"""Read what the release wrote into ``artefacts``, and put today's values into the same form."""

import functools
import io
import json
import pickle
import random
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch

ARTEFACTS = Path(__file__).parent / "artefacts"
HERE = "/proc/self/cwd"
"""Pickles and hashes hold absolute paths. This one is the same on every machine, and ``chdir`` points it anywhere."""
_LONGEST_TEXT = 90


@functools.cache
def recorded(name):
    return json.loads((ARTEFACTS / f"{name}.json").read_text())


class _Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            if module.partition(".")[0] in ("stoker", "tests"):
                raise
            pytest.skip(f"the pickle names {module}.{name}, which this version of that package lacks")


def unpickled(name):
    with zipfile.ZipFile(ARTEFACTS / "pickles.zip") as archive:
        return _Unpickler(io.BytesIO(archive.read(name))).load()


def seed_globals(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def text_of(batch):
    """Containers, types and values. A long text is cut, and ends in a checksum of the whole."""
    text = _text(batch)
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 40]}... {zlib.crc32(text.encode()):08x}"


def _text(value):
    if isinstance(value, (np.ndarray, np.generic, torch.Tensor)):
        return f"{value.dtype}:{value.tolist()}".replace(" ", "")
    if isinstance(value, (list, tuple)):
        return ("[{}]" if isinstance(value, list) else "({})").format(" ".join(map(_text, value)))
    if isinstance(value, Mapping):
        return "{" + " ".join(f"{key}={_text(part)}" for key, part in value.items()) + "}"
    if hasattr(value, "to_pyg"):
        fields = ("src_nodes", "dst_nodes", "indptr", "indices", "edge_ids", "srcdata", "dstdata", "edata")
        return _text([getattr(value, name) for name in fields])
    if hasattr(value, "is_block"):
        return _text([*value.edges(), *(value.srcdata["_ID"], value.dstdata["_ID"], value.edata["_ID"])])
    if hasattr(value, "n_id"):
        return _text([value.n_id, value.e_id, value.edge_index, value.input_id, value.x])
    assert value is None or isinstance(value, (int, float, str)), type(value)
    return repr(value)


def leaves(value, path=""):
    """Nested JSON data as one flat dict, so that a comparison can let additions pass."""
    if not isinstance(value, (dict, list, tuple)) or not value:
        return {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, part in parts for name, leaf in leaves(part, f"{path}/{key}").items()}
