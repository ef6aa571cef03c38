"""Read a node-prediction dataset of the Open Graph Benchmark as it is downloaded, without the ``ogb`` package."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from stoker.common import exact, text_tables
from stoker.common.text import short
from stoker.common.text_tables import PADDING, SEPARATORS
from stoker.graph import arrays, peers
from stoker.graph.arrays import Array

_STORED_ONE_WAY = ("products", "proteins")
"""These are undirected, and their files list each edge once."""
_TABLE = re.compile(r"(.+?)(\.csv|\.csv\.gz|\.npz)")
_NUMBER = re.compile(r"\s*([-+]?(\d|\.\d)|nan\b|[-+]?inf(inity)?\b)", re.IGNORECASE)
_MISSING = re.compile(r"\s*(<?n/?a>?|null|none|missing|\?|-+|#n/a|#[\w/]+[!?])\s*", re.IGNORECASE)
_BLANK = PADDING + '"'
_CURE = "Fix that line, or download the dataset again."


def read(folder: Path, undirected: bool | None) -> tuple[Array, Array, int, dict[str, Array], dict[str, Array]]:
    """The arguments of ``Graph.from_edges``."""
    raw = (folder / "raw" if (folder / "raw").is_dir() else folder).resolve()
    files = _tables(raw)
    if "triplet-type-list" in files or "edge_index_dict" in files or (raw / "relations").is_dir():
        raise peers.refusal(f"reading a heterogeneous dataset ({raw})", "OGB's loader and Graph.from_dgl or from_pyg")
    if "edge" not in files and "data" not in files:
        raise FileNotFoundError(f"{raw} has no edge.csv.gz or data.npz. Pass the folder of a downloaded OGB dataset.")
    found = _read_all(files)
    edges, num_nodes = _edges(found, raw)
    node_data, edge_data = _named(found, "node"), _named(found, "edge")
    node_data.update(_masks(raw.parent / "split", num_nodes))
    if undirected is None:
        undirected = any(name in (raw.parent if raw.name == "raw" else raw).name.lower() for name in _STORED_ONE_WAY)
    if undirected:  # Each edge is followed by its reverse, as in OGB's numbering.
        edge_data = {name: np.repeat(values, 2, axis=0) for name, values in edge_data.items()}
        return edges.reshape(-1), edges[:, ::-1].reshape(-1), num_nodes, node_data, edge_data
    return edges[:, 0], edges[:, 1], num_nodes, node_data, edge_data


def _tables(folder: Path) -> dict[str, Path]:
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return {match[1]: path for path in paths if (match := _TABLE.fullmatch(path.name.lower()))}


def _read_all(files: dict[str, Path]) -> dict[str, Array]:
    """By names with underscores, which the binary form uses."""
    found: dict[str, Array] = {}
    for stem, path in files.items():
        name = stem.replace("-", "_")
        if path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as archive:
                found.update(archive)
        elif name == "edge" or name.startswith("num_"):
            found[name] = _read_ids(path)
        elif name.endswith("_feat"):
            found[name] = _read_table(path, np.float32)
        elif name.startswith(("node_", "edge_")):
            found[name] = _read_values(path)
    return found


def _read_values(path: Path) -> Array:
    """int64 if all are whole, and otherwise float32, unless that would round a whole number."""
    values = _read_table(path, np.float64)
    whole = values[np.isfinite(values) & (values == np.round(values))]
    if whole.size < values.size:
        return values.astype(np.float32) if exact.holds(np.dtype(np.float32), whole) else values
    return values.astype(np.int64) if (abs(whole) < 2**53).all() else _read_table(path, np.int64)


def _edges(found: dict[str, Array], raw: Path) -> tuple[Array, int]:
    edges = found.pop("edge_index").T if "edge_index" in found else found.get("edge")
    nodes = found.get("num_node_list", found.get("num_nodes_list"))
    listed = found.get("num_edge_list", found.get("num_edges_list"))
    if edges is None or nodes is None or not nodes.size:
        raise FileNotFoundError(f"{raw} lacks the edges or the node count (num-node-list.csv.gz). Download it again.")
    if nodes.size != 1:
        raise ValueError(f"{raw} holds {nodes.size} graphs. from_ogb reads the datasets that are one graph (ogbn-...).")
    if edges.size and edges.shape[1:] != (2,):
        raise ValueError(f"Each row of the edges in {raw} must hold two node ids, but holds {edges.shape[1]} values.")
    if listed is not None and listed.sum() != len(edges):
        raise ValueError(f"{raw} should have {listed.sum()} edges, but has {len(edges)}. Download it again.")
    return edges.reshape(-1, 2), int(nodes.item())


def _named(found: dict[str, Array], kind: str) -> dict[str, Array]:
    own = {name.removeprefix(f"{kind}_"): values for name, values in found.items() if name.startswith(f"{kind}_")}
    return {name: each[:, 0] if name != "feat" and each.shape[1:] == (1,) else each for name, each in own.items()}


def _masks(splits: Path, num_nodes: int) -> dict[str, Array]:
    schemes = sorted(path for path in splits.iterdir() if path.is_dir()) if splits.is_dir() else []
    masks = {}
    for scheme in schemes:
        for name, path in _tables(scheme).items():
            if name in ("train", "valid", "test") and path.suffix.lower() != ".npz":
                mask = np.zeros(num_nodes, bool)
                mask[arrays.in_range(_read_ids(path).reshape(-1), num_nodes, str(path), np.int64)] = True
                masks[f"{name}_mask" if len(schemes) == 1 else f"{scheme.name}_{name}_mask"] = mask
    return masks


def _read_ids(path: Path) -> Array:
    """As floats: ``np.savetxt`` writes even integers as ``1.000e+00``, and some NumPy releases would cut 1.5 to 1."""
    values = _read_table(path, np.float64)
    if (wrong := (values != np.round(values)) | ~(abs(values) < 2**53)).any():
        with text_tables.open_text(path, numbers=True) as file:
            lines = _lines(file, _start(file, path)[1])
            number, _ = next(itertools.islice(lines, int(wrong.any(axis=1).argmax()), None))
        raise ValueError(f"{path} holds {values[wrong][0]} on line {number}, which is no id or count. {_CURE}")
    return values.astype(np.int64)


def _read_table(path: Path, dtype: Any) -> Array:
    with text_tables.open_text(path, numbers=True) as file:
        separator, first = _start(file, path)
        if not first:
            return np.empty((0, 1), dtype)
        # NumPy takes one line at a time, so the last one that it took is at fault.
        taken = first, ""
        lines = ((taken := each)[1] for each in _lines(file, first))
        try:
            return np.loadtxt(
                lines, dtype, comments="#", delimiter=separator.strip(" ") or None, quotechar='"', ndmin=2
            )
        except ValueError as error:
            cause = str(error).partition(" at row")[0]
            raise ValueError(f"{path} is not a table of numbers: on line {taken[0]}, {cause}. {_CURE}") from None


def _start(file: TextIO, path: Path) -> tuple[str, int]:
    """The separator, and the first line of data, or 0. Rows above the first that starts with a number are headings."""

    def rows(separator: str) -> Iterator[text_tables.Row]:
        return text_tables.rows(file, separator, path, _is_comment)

    sample = next((line.strip() for line in file if _NUMBER.match(line.lstrip(_BLANK))), ",")
    separator = next((each for each in SEPARATORS if each in sample), " ")
    first, data = next((row for row in rows(separator) if _NUMBER.match(separator.join(row[1]))), (0, []))
    width = len(list(filter(None, data)))
    for at, (number, cells) in enumerate(itertools.takewhile(lambda row: row[0] != first, rows(separator))):
        as_wide = not data or len(list(filter(None, cells))) <= width <= len(cells)
        if _MISSING.fullmatch(cells[0]) or (as_wide and any(map(_NUMBER.match, cells))) or (not data and at):
            raise ValueError(
                f"{path} is not a table of numbers: line {number}, {short(separator.join(cells))}, is neither a "
                f"heading nor a row of numbers. {_CURE}"
            )
        if data and len(cells) == len(data) > 1 and cells[0] in ("", "Unnamed: 0") and separator != " ":
            raise ValueError(f"{path} begins with pandas' row numbers, by its line {number}. Save it with index=False.")
    return separator, first


def _is_comment(line: str) -> bool:
    """Excel's ``#N/A`` is none."""
    return not _MISSING.fullmatch(re.split(f"[{SEPARATORS}]", line)[0])


def _lines(file: TextIO, first: int) -> Iterator[tuple[int, str]]:
    file.seek(0)
    for number, line in itertools.islice(enumerate(file, 1), first - 1, None):
        if line[0] in "0123456789-":
            yield number, line.rstrip(PADDING)
        elif (bare := line.strip(_BLANK)) and not (bare[0] == "#" and _is_comment(bare)):
            yield number, line.rstrip(PADDING).lstrip("\ufeff\t #")  # NumPy would skip a line that starts `#N/A`.
