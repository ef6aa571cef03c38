"""A graph on disk: a folder with one ``.npy`` file for each array, and a manifest that names them.

Each save writes files of new names and then replaces the manifest, so a reader finds the old graph or the new one.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import re
import secrets
import tokenize
import types
from pathlib import Path
from typing import Any

import numpy as np

from stoker.common.files import create_synced, replacing
from stoker.errors import StokerError
from stoker.graph import adjacency, arrays
from stoker.graph.adjacency import Adjacency
from stoker.graph.arrays import Array
from stoker.system import limits

FORMAT_VERSION = 1
MANIFEST = "stoker-graph.json"
_VERSION_KEY = "stoker_graph"
_GROUPS = ("structure", "node_data", "edge_data")
_STRUCTURE = ("indptr", "indices", "edge_ids")
_FILE = re.compile(r"[0-9a-f]{8}-\d+\.npy")


def save(folder: Path, edges: Adjacency, node_data: dict[str, Array], edge_data: dict[str, Array]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    old = _files(_manifest(folder)) if (folder / MANIFEST).exists() else []
    groups = ({name: getattr(edges, name) for name in _STRUCTURE}, node_data, edge_data)
    manifest: dict[str, Any] = {_VERSION_KEY: FORMAT_VERSION, **{group: {} for group in _GROUPS}}
    prefix, written = secrets.token_hex(4), list[Path]()
    with replacing(folder / MANIFEST) as draft:
        try:
            for group, members in zip(_GROUPS, groups, strict=True):
                for name, array in members.items():
                    written.append(folder / f"{prefix}-{len(written)}.npy")
                    manifest[group][name] = {"file": written[-1].name, "dtype": array.dtype.name}
                    _write(written[-1], array.view(np.uint16) if array.dtype.name == "bfloat16" else array)
            _write(draft, json.dumps(manifest, indent=1).encode())
        except BaseException:
            for path in written:
                path.unlink(missing_ok=True)
            raise
    for name in old:
        (folder / name).unlink(missing_ok=True)


def _write(path: Path, content: Array | bytes) -> None:
    with create_synced(path) as file:
        if isinstance(content, bytes):
            file.write(content)
        else:
            # Given a real file, NumPy writes past Python, and its error does not say that the disk is full.
            np.lib.format.write_array(types.SimpleNamespace(write=file.write), content, allow_pickle=False)


def load(folder: Path) -> tuple[Adjacency, dict[str, Array], dict[str, Array]]:
    while True:
        manifest = _manifest(folder)
        try:
            return _open(folder, manifest)
        except ValueError:
            if _manifest(folder) == manifest:  # Otherwise a save has replaced the files meanwhile.
                raise


def _open(folder: Path, manifest: dict[str, Any]) -> tuple[Adjacency, dict[str, Array], dict[str, Array]]:
    structure, node_data, edge_data = (
        {name: _map(folder, entry) for name, entry in manifest[group].items()} for group in _GROUPS
    )
    found = [structure[name] for name in _STRUCTURE]
    if any(each.ndim != 1 or each.dtype not in (np.int32, np.int64) for each in found) or not found[0].size:
        raise _damaged(folder, "its edges are not lists of integers")
    try:
        return adjacency.of(*found), node_data, edge_data
    except ValueError:
        raise _damaged(folder, "its indptr does not match its edges") from None


def _manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise FileNotFoundError(f"{folder} has no {MANIFEST}. Pass the folder that Graph.save wrote.")
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        if manifest[_VERSION_KEY] > FORMAT_VERSION:
            raise StokerError(
                f"The graph in {folder} has format version {manifest[_VERSION_KEY]}, and this stoker reads up to "
                f"version {FORMAT_VERSION}. Upgrade stoker to use it."
            )
        if set(manifest["structure"]) == set(_STRUCTURE) and all(map(_FILE.fullmatch, _files(manifest))):
            return manifest
    raise _damaged(folder, f"{MANIFEST} cannot be read")


def _files(manifest: dict[str, Any]) -> list[str]:
    return [entry["file"] for group in _GROUPS for entry in manifest[group].values()]


def _map(folder: Path, entry: dict[str, str]) -> Array:
    path = folder / entry["file"]
    try:
        array: Any = np.lib.format.open_memmap(path, "r")
        size = path.stat().st_size
    except (FileNotFoundError, ValueError, EOFError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise _damaged(folder, f"{path.name} cannot be read ({error})") from None
    stored = "uint16" if entry.get("dtype") == "bfloat16" else entry.get("dtype")
    if array.offset + array.nbytes != size or array.dtype.name != stored:
        raise _damaged(folder, f"{path.name} does not hold what its header says")
    if isinstance(array.base, mmap.mmap) and array.nbytes > limits.memory_budget().available // 2:
        array.base.madvise(mmap.MADV_RANDOM)  # Reading ahead of each row would evict rows that are still of use.
    found: Array = array.view(arrays.bfloat16()) if entry.get("dtype") == "bfloat16" else array
    return found


def _damaged(folder: Path, problem: str) -> ValueError:
    return ValueError(f"The graph in {folder} is damaged: {problem}. Remove the folder and save the graph again.")
