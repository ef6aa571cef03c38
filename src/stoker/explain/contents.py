"""Faults that show in what a dataset holds and in the names that its code uses. None of that code is run."""

from __future__ import annotations

import contextlib
import io
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker.common.objects import attributes_of, container_type, items_of
from stoker.engine.objects.loading_code import LoadingCode, is_the_users, names_in, package_of
from stoker.engine.random import generators
from stoker.explain.subject import Subject

_ITEMS_WEIGHED = 128
_LEAST_ITEMS = 1000
_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)
_HANDLES: dict[str, tuple[str, Callable[[Any], object]]] = {
    "sqlite3.Connection": ("an SQLite connection", lambda each: each.total_changes >= 0),  # It raises once closed.
    "socket.socket": ("a socket", lambda each: each.fileno() >= 0),
    "h5py.File": ("an open HDF5 file", bool),
    "h5py.Dataset": ("a dataset of an open HDF5 file", bool),
    "psycopg2.connection": ("a PostgreSQL connection", bool),
    "psycopg.Connection": ("a PostgreSQL connection", bool),
    "grpc.Channel": ("a gRPC channel", bool),
    "cv2.VideoCapture": ("an open video", lambda each: each.isOpened()),
    "decord.VideoReader": ("an open video", bool),
    "subprocess.Popen": ("a child process", lambda each: each.returncode is None),
    "threading.Thread": ("a thread", lambda each: each.is_alive()),
}
"""By package and class: what it is called in a finding, and whether one is open."""


@dataclass
class Contents:
    """Each map is by attribute path."""

    copied: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Containers of many Python objects: their length, and an estimate of the bytes that reading them writes to."""
    arrays: dict[str, int] = field(default_factory=dict)
    caches: list[str] = field(default_factory=list)
    """Empty containers, which workers may be filling."""
    on_gpu: dict[str, tuple[str, int]] = field(default_factory=dict)
    handles: dict[str, str] = field(default_factory=dict)
    read_only_files: list[str] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    """The names that the loading code uses."""
    unread: set[str] = field(default_factory=set)
    """The handles and containers that the loading code never names."""
    init_names: set[str] = field(default_factory=set)
    certain: list[str] = field(default_factory=list)
    """Pipelines of albumentations that draw numbers and give the same result whatever those are."""
    tokens: dict[int, tuple[int, int]] = field(default_factory=dict)
    """By the identity of each source of tokens: how many it drops, and how many it has."""

    @property
    def dropped_fraction(self) -> float | None:
        counts = self.tokens.values()
        return sum(dropped for dropped, _ in counts) / sum(total for _, total in counts) if counts else None


def inspect(subject: Subject) -> Contents:
    found, code = Contents(), LoadingCode()
    values = dict(generators.reachable(subject.objects, is_leaf=lambda kind: _is_leaf(kind, subject)))
    for path, value in values.items():
        with contextlib.suppress(Exception):  # A closed handle or a proxy may refuse any question.
            code.add(value)
            _note_data(found, path, value)
            _note_handle(found, path, value)
            _note_tokens(found, value)
            if type(value).__name__ == "Compose" and _is_certain(value):
                found.certain.append(path)
    found.names = code.names
    named = code.names | code.inherited_names
    found.unread = {path for path in (*found.handles, *found.copied) if not _is_read(path, values, named)}
    for _, value in generators.reachable({"init": subject.init}):
        if type(value) is types.FunctionType:
            found.init_names |= names_in(value.__code__)
    return found


def _note_tokens(found: Contents, source: Any) -> None:
    if any(package_of(base) == "stoker" for base in type(source).__mro__):
        if hasattr(type(source), "dropped_tokens"):
            found.tokens[id(source)] = (source.dropped_tokens, source.total_tokens)
        for each in attributes_of(source).get("_used", ()):  # Those of a mixture.
            _note_tokens(found, each)


def _is_certain(step: Any) -> bool:
    kind = type(step)
    if not any(package_of(base) == "albumentations" for base in kind.__mro__) or vars(step).get("p") not in (0, 1):
        return False
    if "transforms" in vars(step):
        return kind.__name__ in ("Compose", "Sequential") and all(map(_is_certain, step.transforms))
    own = (each for base in kind.__mro__ if ".core." not in base.__module__ for each in vars(base).values())
    names = (names_in(each.__code__) for each in own if type(each) is types.FunctionType)
    return not any({"py_random", "random_generator"} & each for each in names)


def _is_read(path: str, values: dict[str, Any], names: set[str]) -> bool:
    """Whether the code names each attribute on the way that is of a class of the user's, or an alias of it."""
    while (above := path.rpartition(".")[0]) in values:
        fields = attributes_of(values[above]) if is_the_users(type(values[above])) else {}
        aliases = {name for name, part in list(fields.items()) if part is values[path]}
        if aliases and not aliases & names:
            return False
        path = above
    return True


def _is_leaf(kind: type, subject: Subject) -> bool:
    """stoker and multiprocessing look after what they hold, and a model that may use a GPU belongs on one."""
    torch = sys.modules.get("torch")
    is_model = torch is not None and issubclass(kind, torch.nn.Module)
    return package_of(kind) in ("stoker", "multiprocessing") or (is_model and (subject.threaded or subject.worker_gpus))


def _note_data(found: Contents, path: str, value: Any) -> None:
    kind, torch, jax, pandas = type(value), *map(sys.modules.get, ("torch", "jax", "pandas"))
    if torch is not None and issubclass(kind, torch.Tensor):
        # A collate function may be a method of the model.
        if value.device.type not in ("cpu", "meta") and not path.startswith(("collate.self.", "collate_fn.self.")):
            found.on_gpu[path] = (str(value.device), value.numel() * value.element_size())
    elif jax is not None and package_of(kind) == "jaxlib" and isinstance(value, jax.Array):
        if (device := next(iter(value.devices()))).platform != "cpu":
            found.on_gpu[path] = (str(device), value.nbytes)
    elif kind is np.ndarray and value.dtype != object:
        found.arrays[path] = value.nbytes
    elif pandas is not None and kind is pandas.DataFrame:
        boxed = [each == np.dtype(object) or getattr(each, "storage", "") == "python" for each in value.dtypes]
        rows = value.iloc[:: max(1, len(value) // _ITEMS_WEIGHED), boxed]
        _note_objects(found, path, len(value), rows.to_numpy().ravel().tolist(), len(rows))
    elif kind is np.ndarray or kind in (list, tuple):
        items = value.flat if kind is np.ndarray else value
        sample = list(items[:: max(1, len(items) // _ITEMS_WEIGHED)])
        _note_objects(found, path, len(items), sample, len(sample))
    elif issubclass(kind, dict):
        pairs = items_of(value, _ITEMS_WEIGHED)
        _note_objects(found, path, dict.__len__(value), [part for pair in pairs for part in pair], len(pairs))
    if kind in (list, dict) and not value and path.count(".") == 1:
        found.caches.append(path)


def _note_objects(found: Contents, path: str, length: int, sample: list[Any], sampled: int) -> None:
    if length >= _LEAST_ITEMS:
        seen: set[int] = set()
        found.copied[path] = (length, sum(_weight(each, seen) for each in sample) * length // sampled)


def _weight(value: Any, seen: set[int], depth: int = 4) -> int:
    """Reading an object writes its reference count, and so copies the page that it begins on."""
    if id(value) in seen:
        return 0
    seen.add(id(value))
    kind = type(value)
    size = min(4096, sys.getsizeof(value)) if kind.__module__ == "builtins" else kind.__basicsize__
    if not depth or kind in (str, bytes, int, float):
        return size
    if (base := container_type(value)) and (parts := items_of(value, 16)):
        return size + sum(_weight(part, seen, depth - 1) for _, part in parts) * int(base.__len__(value)) // len(parts)
    return size + (_weight(fields, seen, depth - 1) if (fields := attributes_of(value)) else 0)


def _note_handle(found: Contents, path: str, value: Any) -> None:
    kind = type(value)
    if kind in _FILES:
        if value.readable() and value.seekable() and value.fileno() > 2:
            found.handles[path] = "an open file, whose offset the workers share"
            found.read_only_files += [] if value.writable() else [path]
    elif kind.__name__ == "Environment" and hasattr(kind, "reader_check"):
        if value.flags()["lock"]:
            found.handles[path] = "an LMDB environment that was opened without lock=False"
    else:
        for what, is_open in filter(
            None, (_HANDLES.get(f"{package_of(base)}.{base.__name__}") for base in kind.__mro__)
        ):
            if is_open(value):
                found.handles[path] = what
