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
from stoker.graph.schema import Schema
from stoker.system import limits

FORMAT_VERSION = 2
"""It adds ``types``, and starts the name of each array of data with its type's number and a slash. A graph without
types is written as version 1, which every release reads."""
MANIFEST = "stoker-graph.json"
_VERSION_KEY = "stoker_graph"
_GROUPS = ("structure", "node_data", "edge_data")
_STRUCTURE = ("indptr", "indices", "edge_ids")
Tables = list[dict[str, Array]]
"""The data of each type."""
_FILE = re.compile(r"[0-9a-f]{8}-\d+\.npy")


def save(folder: Path, edges: Adjacency, node_data: Tables, edge_data: Tables) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    old = _files(_manifest(folder)) if (folder / MANIFEST).exists() else []
    schema, groups = edges.schema, [{name: getattr(edges, name) for name in _STRUCTURE}]
    for tables in (node_data, edge_data):
        numbered = {f"{at}/{name}": array for at, table in enumerate(tables) for name, array in table.items()}
        groups.append(numbered if schema.is_typed else tables[0])
    manifest: dict[str, Any] = {_VERSION_KEY: 1, **{group: {} for group in _GROUPS}}
    if schema.is_typed:
        counts = {"nodes": list(schema.nodes.items()), "edges": list(schema.edges.items())}
        manifest.update({_VERSION_KEY: FORMAT_VERSION, "types": counts})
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


def load(folder: Path) -> tuple[Adjacency, Tables, Tables]:
    while True:
        manifest = _manifest(folder)
        try:
            return _open(folder, manifest)
        except ValueError:
            if _manifest(folder) == manifest:  # Otherwise a save has replaced the files meanwhile.
                raise


def _open(folder: Path, manifest: dict[str, Any]) -> tuple[Adjacency, Tables, Tables]:
    structure, node_data, edge_data = (
        {name: _map(folder, entry) for name, entry in manifest[group].items()} for group in _GROUPS
    )
    found = [structure[name] for name in _STRUCTURE]
    if any(each.ndim != 1 or each.dtype not in (np.int32, np.int64) for each in found) or not found[0].size:
        raise _damaged(folder, "its edges are not lists of integers")
    try:
        schema = _schema(manifest["types"]) if manifest[_VERSION_KEY] > 1 else None
        nodes = [node_data] if schema is None else _by_type(node_data, len(schema.nodes))
        edges = [edge_data] if schema is None else _by_type(edge_data, len(schema.edges))
    except (ValueError, KeyError, TypeError):
        raise _damaged(folder, f"the types in {MANIFEST} cannot be read") from None
    with contextlib.suppress(ValueError):
        graph = adjacency.of(found[0], found[1], found[2], schema)
        if [span.stop - span.start for span in graph.spans()] == graph.schema.edge_counts:
            return graph, nodes, edges
    raise _damaged(folder, "its indptr does not match its edges")


def _schema(counts: dict[str, Any]) -> Schema:
    schema = Schema(dict(counts["nodes"]), {tuple(name): count for name, count in counts["edges"]})
    is_sound = all(type(count) is int and count >= 0 for count in (*schema.node_counts, *schema.edge_counts))
    if not (is_sound and schema.is_typed and schema.nodes and len(schema.ends) == len(counts["edges"])):
        raise ValueError
    return schema


def _by_type(data: dict[str, Array], types: int) -> Tables:
    tables: dict[str, dict[str, Array]] = {str(at): {} for at in range(types)}
    for key, array in data.items():
        number, name = key.split("/", 1)
        tables[number][name] = array
    return list(tables.values())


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
