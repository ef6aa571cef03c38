"""Faults that show in what a dataset holds and in the names that its code uses. None of that code is run."""

from __future__ import annotations

import contextlib
import io
import itertools
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker.engine import generators
from stoker.explain.subject import Subject

_ITEMS_WEIGHED = 128
_LEAST_ITEMS = 1000
_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch", "PIL", "stoker"}
_HANDLES = {
    ("sqlite3", "Connection"): "an SQLite connection",
    ("socket", "socket"): "a socket",
    ("h5py", "File"): "an open HDF5 file",
    ("h5py", "Dataset"): "a dataset of an open HDF5 file",
    ("psycopg2", "connection"): "a PostgreSQL connection",
    ("psycopg", "Connection"): "a PostgreSQL connection",
    ("grpc", "Channel"): "a gRPC channel",
    ("cv2", "VideoCapture"): "an open video",
    ("decord", "VideoReader"): "an open video",
    ("subprocess", "Popen"): "a child process",
    ("threading", "Thread"): "a thread",
}


@dataclass
class Holdings:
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
    """Those that the loading code uses."""
    functions: set[types.FunctionType] = field(default_factory=set)
    init_names: set[str] = field(default_factory=set)
    pillow: str = ""
    """The function that opens images with Pillow."""


def inspect(subject: Subject) -> Holdings:
    found, classes = Holdings(), set()
    for path, value in generators.reachable(subject.objects, is_leaf=lambda kind: _is_leaf(kind, subject)):
        with contextlib.suppress(Exception):  # A closed handle or a proxy may refuse any question.
            _note_data(found, path, value)
            _note_handle(found, path, value)
        if type(value) is types.FunctionType:
            _note_code(found, value)
        elif type(value) not in classes:
            classes.add(type(value))
            if "datapipes" in str(type(value).__module__):  # torch splits those among the workers from outside.
                found.names.add("get_worker_info")
            for method in _methods(type(value)):
                _note_code(found, method)
    for _, value in generators.reachable({"init": subject.init}):
        if type(value) is types.FunctionType:
            found.init_names |= _names(value.__code__)
    return found


def _package(value: Any) -> str:
    return str(value.__module__).partition(".")[0]


def _is_leaf(kind: type, subject: Subject) -> bool:
    """stoker's own objects look after what they hold, and a model that may use a GPU belongs on one."""
    torch = sys.modules.get("torch")
    is_model = torch is not None and issubclass(kind, torch.nn.Module)
    return _package(kind) == "stoker" or (is_model and (subject.threaded or subject.worker_gpus))


def _note_data(found: Holdings, path: str, value: Any) -> None:
    kind, torch, jax, pandas = type(value), *map(sys.modules.get, ("torch", "jax", "pandas"))
    if torch is not None and issubclass(kind, torch.Tensor):
        if value.device.type not in ("cpu", "meta"):
            found.on_gpu[path] = (str(value.device), value.numel() * value.element_size())
    elif jax is not None and _package(kind) == "jaxlib" and isinstance(value, jax.Array):
        if (device := next(iter(value.devices()))).platform != "cpu":
            found.on_gpu[path] = (str(device), value.nbytes)
    elif kind is np.ndarray and value.dtype != object:
        found.arrays[path] = value.nbytes
    elif pandas is not None and issubclass(kind, pandas.DataFrame):
        rows = value.iloc[:: max(1, len(value) // _ITEMS_WEIGHED)].select_dtypes(object)
        _note_objects(found, path, len(value), rows.to_numpy().ravel().tolist(), len(rows))
    elif kind is np.ndarray or kind in (list, tuple):
        items = value.flat if kind is np.ndarray else value
        sample = list(items[:: max(1, len(items) // _ITEMS_WEIGHED)])
        _note_objects(found, path, len(items), sample, len(sample))
    elif issubclass(kind, dict):
        pairs = list(itertools.islice(dict.items(value), _ITEMS_WEIGHED))
        _note_objects(found, path, dict.__len__(value), [part for pair in pairs for part in pair], len(pairs))
    if kind in (list, dict) and not value and path.count(".") == 1:
        found.caches.append(path)


def _note_objects(found: Holdings, path: str, length: int, sample: list[Any], sampled: int) -> None:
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
    members = dict.values(value) if kind is dict else value if issubclass(kind, (list, tuple)) else ()
    with contextlib.suppress(AttributeError):
        members = members or [object.__getattribute__(value, "__dict__")]
    weighed = list(itertools.islice(members, 16))
    return size + sum(_weight(each, seen, depth - 1) for each in weighed) * len(members) // max(1, len(weighed))


def _note_handle(found: Holdings, path: str, value: Any) -> None:
    kind = type(value)
    if kind in _FILES:
        if value.readable() and value.seekable() and value.fileno() > 2:
            found.handles[path] = "an open file, whose offset the workers share"
            found.read_only_files += [] if value.writable() else [path]
    elif kind.__name__ == "Environment" and hasattr(kind, "reader_check"):
        if value.flags()["lock"]:
            found.handles[path] = "an LMDB environment that was opened without lock=False"
    else:
        kinds = (_HANDLES.get((_package(base), base.__name__)) for base in kind.__mro__)
        if (what := next(filter(None, kinds), None)) and _is_open(value, what):
            found.handles[path] = what


def _is_open(value: Any, what: str) -> bool:
    if what == "an SQLite connection":
        return bool(value.total_changes >= 0)  # It raises once closed.
    if what == "a thread":
        return bool(value.is_alive())
    return bool(value.fileno() >= 0 if what == "a socket" else value)


def _methods(kind: type) -> Iterator[types.FunctionType]:
    for base in kind.__mro__:
        for name, member in () if _package(base) in _LIBRARIES else list(vars(base).items()):
            function = member.__func__ if type(member) in (staticmethod, classmethod) else member
            if type(function) is types.FunctionType and name != "__init__":
                yield function


def _note_code(found: Holdings, function: types.FunctionType, depth: int = 2) -> None:
    """Of a function and of the helpers that it calls by name."""
    if _package(function) in _LIBRARIES or function in found.functions:
        return
    found.functions.add(function)
    names = _names(function.__code__)
    found.names |= names
    scope = [function.__globals__.get(name) for name in names]
    modules = [each for each in scope if type(each) is types.ModuleType]
    uses_pillow = any(each.__name__ in ("PIL", "PIL.Image") for each in modules)
    if ("open" in names and (uses_pillow or names & {"PIL", "PIL.Image"})) or "pil_loader" in names:
        found.pillow = found.pillow or function.__qualname__
    for each in [*scope, *(vars(module).get(name) for module in modules for name in names)] if depth else ():
        if type(each) is types.FunctionType:
            _note_code(found, each, depth - 1)


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if type(inner) is types.CodeType))
