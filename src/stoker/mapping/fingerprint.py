"""Hash a function with all that it can reach, the same in every process, without copying any weights.

Pickle will not do: it names an imported function where its code matters, and its bytes depend on object identities.

The hash has two stages. The first names the map's folder, so what it covers is a stored format and must not change.
Whatever else the walk meets is put off to the second, which goes on from the first.

Installed packages count by name and version. The user's own modules count by their text and by the values that the
function can read from them (``lookups``). Besides the stated limits, neither stage sees what an ``lru_cache`` has
stored, annotations, dataclass metadata, ``__subclasses__()``, a tensor's ``grad``, unreadable objects that
``__getstate__`` leaves out, or the ``@name`` of a pandas query whose text is computed.

It errs towards redoing. A call starts again once a module of the user's that the function imports has been loaded, or
a ``threading.local`` has been filled. A pydantic model holds addresses, so it hashes differently in each process.
"""

from __future__ import annotations

import contextlib
import copyreg
import dataclasses
import hashlib
import io
import logging
import marshal
import os
import pickle
import secrets
import sys
import threading
import types
import weakref
from collections import ChainMap, deque
from collections.abc import Iterable, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from stoker.common.objects import slots_of
from stoker.engine.objects import code
from stoker.engine.objects.states import ATOMS
from stoker.errors import warn
from stoker.mapping import folders, leftovers, lookups
from stoker.mapping.lookups import Found, Unknown
from stoker.sources import identity
from stoker.system import files, shm

LARGE_FILE = 256 << 20
"""Beyond this, a file is known by its size, its times and a few samples."""
_SAMPLES, _SAMPLE_BYTES = 4, 16 << 10
_BYTES_AT_ONCE = 1 << 20
_STATELESS = (
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Condition,
    logging.Logger,
    type(os.environ),
)
_STATELESS_MODULES = ("asyncio.locks", "multiprocessing.synchronize", "tqdm", "rich.")


@dataclasses.dataclass(frozen=True)
class Key:
    name: str
    """The first stage."""
    contents: str
    """Both stages, without the times at which large files last changed in any way."""
    whole: str
    """Both stages. It equals ``name`` if the second had nothing to add."""
    settings: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    """The user's own values that only the second stage covers."""
    changed_ns: int = dataclasses.field(default=0, compare=False)
    newest: str = dataclasses.field(default="", compare=False)
    """Of the files that only the second stage covers, the one that changed last, at ``changed_ns``."""

    @classmethod
    def of(cls, name: str) -> Key:
        return cls(name, name, name)

    @classmethod
    def random(cls) -> Key:
        """For a call that is to match no other."""
        return cls.of(secrets.token_hex(16))


class _Unread(NamedTuple):
    """The user's own object, which the first stage took for a progress bar by the name of its module."""

    value: Any


class Hasher:
    def __init__(self, seen: MutableMapping[int, tuple[int, Any]] | None = None, count: int = 0) -> None:
        try:
            import xxhash

            self._state: Any = xxhash.xxh3_128()
        except ImportError:
            self._state = hashlib.sha256()
        self.opaque: list[str] = []
        """What could not be read, each as a clause."""
        self._later: deque[Found] = deque()
        self._large_files: list[str] = []
        self._code: list[Any] = []
        """The functions and classes that were met, and what each dataset says about itself."""
        self._seen = {} if seen is None else seen
        self._count = count

    def hexdigest(self) -> str:
        return str(self._state.hexdigest()[:32])

    def write(self, data: Any) -> None:
        self._state.update(data)

    def add(self, *values: Any) -> None:
        for value in values:
            kind = type(value)
            if kind is bytes:
                self.write(b"b%d:" % len(value))
                self.write(value)
            elif kind in ATOMS:
                self.write(marshal.dumps(value, 2))  # Later versions mark shared and interned objects.
            elif kind is tuple:
                self._add_items("tuple", value)
            else:
                if kind is code.Mentioned:
                    value, kind = value.module, type(value.module)
                elif issubclass(kind, types.ModuleType):
                    self._later.append(Found(f"the module {value.__name__}", value))
                if id(value) in self._seen:
                    self.add("again", self._seen[id(value)][0])
                else:
                    self._count += 1
                    self._seen[id(value)] = (self._count, value)
                    self._add_object(value, kind)

    def finish(self) -> Key:
        """Run the second stage."""
        name, settings, times, opened = self.hexdigest(), [], [(0, "")], set()
        while self._later:
            label, value, is_setting = self._later.popleft()
            known = len(self.opaque)
            if issubclass(type(value), (identity.Files, identity.Version)):
                version = value.version() if isinstance(value, identity.Files) else value
                times.append((version.changed_ns, label))
                self.add(version.digest)
            elif issubclass(type(value), types.ModuleType):
                self.add(label, code.Mentioned(value))
                if id(value) not in opened:
                    opened.add(id(value))
                    self._later += lookups.namespace_of(value)
            else:
                settings += [label] * is_setting
                self.add(label)
                self._add_reduced(value.value, type(value.value)) if type(value) is _Unread else self.add(value)
            self.opaque[known:] = [f"{clause} (through {label})" for clause in self.opaque[known:]]
        self.add(*lookups.members_read(self._code))
        contents = self.hexdigest()
        for path in self._large_files:
            times.append((os.stat(path).st_ctime_ns, path))
            self.add(times[-1][0])
        return Key(name, contents, self.hexdigest(), tuple(settings), *max(times))

    def _put_off(self, findings: Iterable[Found | Unknown]) -> None:
        for each in findings:
            if isinstance(each, Unknown):
                self.opaque.append(each.label)
            else:
                self._later.append(each)

    def _add_file(self, path: str, *, whole: bool) -> None:
        status = os.stat(path)
        self.add(status.st_size)
        with open(path, "rb", buffering=0) as file:
            if whole:
                while block := file.read(_BYTES_AT_ONCE):
                    self.write(block)
                return
            if not folders.is_result(path):  # Those are never rewritten, but are linked and unlinked.
                self._large_files.append(path)
            self.add(status.st_mtime_ns)  # Files out of one archive or image may all have the same.
            for number in range(_SAMPLES):
                self.write(os.pread(file.fileno(), _SAMPLE_BYTES, status.st_size * number // _SAMPLES))

    def _add_items(self, tag: str, items: Any) -> None:
        self.add(tag, len(items))
        for start in range(0, len(items), 4096):
            some = items[start : start + 4096]
            if len(some) > 8 and set(map(type, some)) <= ATOMS:
                self.write(marshal.dumps(some, 2))
            else:
                self.add(*some)

    def _add_set(self, items: Any) -> None:
        if set(map(type, items)) <= ATOMS:
            self._add_items("set", sorted(marshal.dumps(item, 2) for item in items))
            return
        digests, unfinished = [], []
        for item in items:
            own = Hasher(ChainMap({}, self._seen), self._count)
            own.add(item)
            digests.append(own.hexdigest())
            self.opaque += own.opaque
            if own._later or own._large_files or own._code:
                unfinished.append(own)
        self._add_items("set", sorted(digests))
        for own in sorted(unfinished, key=Hasher.hexdigest):
            self._later += own._later
            self._code += own._code
            self._large_files += own._large_files

    def _add_object(self, value: Any, kind: type) -> None:
        torch, datasets = sys.modules.get("torch"), sys.modules.get("datasets")
        if kind is list:
            self._add_items("list", value)
        elif kind in (dict, types.MappingProxyType):
            if isinstance(value.get("_stoker_files"), identity.Files):
                self._later.append(Found("a source's file", value["_stoker_files"]))
                value = {name: each for name, each in value.items() if name not in identity.UNHASHED}
            self._add_items("keys", list(value))
            self._add_items("values", list(value.values()))
        elif kind in (set, frozenset):
            self._add_set(value)
        elif hasattr(kind, "__stoker_fingerprint__"):
            self.add(value.__stoker_fingerprint__())
        elif (parts := code.parts_of(value)) is not None:
            self.add(*parts)
            if value is eval or value is exec:
                self.opaque.append(f"it holds {value.__name__}")
            if kind is types.FunctionType or issubclass(kind, type):
                self._code.append(value)
                self._put_off(lookups.made_by(value))
        elif kind in (np.ndarray, np.memmap):
            self._add_array(value)
        elif kind in (bytearray, memoryview, pickle.PickleBuffer):
            self._add_array(np.asarray(memoryview(value)))
        elif torch is not None and issubclass(kind, torch.Tensor) and _is_dense(value, torch):
            self.add(kind, str(value.dtype), tuple(value.shape), value.device.type, vars(value))
            self._add_tensor(value.detach())
        elif datasets is not None and issubclass(kind, datasets.Dataset):
            self._add_dataset(value)
            if code.is_own(kind):
                self._later.append(Found(f"the class {kind.__qualname__}", kind))
        elif issubclass(kind, threading.local):
            self.add(kind)
            self._later.append(Found("the values of a threading.local", (dict(vars(value)), slots_of(value))))
        elif issubclass(kind, _STATELESS) or str(kind.__module__).startswith(_STATELESS_MODULES):
            self.add(kind)
            if not issubclass(kind, _STATELESS) and code.is_own(kind):
                self._later.append(Found(f"a {kind.__qualname__}", _Unread(value)))
        elif issubclass(kind, weakref.ref):
            self.add("weak", value())
        elif issubclass(kind, (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.FileIO)):
            self._add_open_file(value)
        else:
            self._add_reduced(value, kind)

    def _add_array(self, array: Any) -> None:
        self.add("array", str(array.dtype), array.shape)
        if array.dtype.hasobject:
            self._add_items("objects", array.ravel().tolist())
        elif array.nbytes > LARGE_FILE and (found := _read_only_file(array)):
            self.add(found[0].offset + found[1], array.strides)
            self._add_file(found[0].path, whole=False)
        elif array.flags.c_contiguous:
            self.write(array.reshape(-1).view(np.uint8))
        else:
            step = max(1, _BYTES_AT_ONCE // array.itemsize)
            for start in range(0, array.size, step):
                self.write(array.flat[start : start + step].view(np.uint8))

    def _add_tensor(self, tensor: Any) -> None:
        """A part at a time, so that neither a GPU's tensor nor a transposed one is copied whole."""
        if tensor.is_meta or not tensor.numel():
            return
        if tensor.nbytes <= _BYTES_AT_ONCE:
            flat = tensor.cpu().resolve_conj().resolve_neg().contiguous().view(-1)
            self.write(np.asarray(shm.RawMemory(flat.data_ptr(), flat.nbytes, flat)))
        elif len(tensor) == 1:
            self._add_tensor(tensor[0])
        else:
            for some in tensor.split(max(1, len(tensor) * _BYTES_AT_ONCE // tensor.nbytes)):
                self._add_tensor(some)

    def _add_dataset(self, dataset: Any) -> None:
        """By its contents: its own fingerprint misses a change in an imported function that made it."""
        from stoker.mapping import hf, media

        self.add(*hf.settings_of(dataset))
        self._code.append(hf.notes_of(dataset))
        self._later += (Found(f"a dataset's attribute {name}", each) for name, each in hf.added_to(dataset))
        tables = hf.tables_of(dataset)
        for column, named in media.paths_in(*(each.table for each in tables)):
            self._later.append(Found(f"a file of the column {column!r}", identity.version_of(named)))
        mapped = files.MappedFiles()
        for table in tables:
            blocks = hf.blocks_of(table)
            paths = [hf.file_of(block, mapped) for block in blocks]
            small = sum(map(os.path.getsize, filter(None, paths))) <= LARGE_FILE
            self.add([len(row) for row in getattr(table, "blocks", ())])
            for block, path in zip(blocks, paths, strict=True):
                self.add(block.num_rows, block.column_names)
                if path is None:
                    hf.serialize(block, self.write)
                else:
                    self.add([replay for replay in block.replays if replay[0] != "replace_schema_metadata"])
                    self._add_file(path, whole=small)

    def _add_open_file(self, file: Any) -> None:
        name = getattr(file, "name", None)
        if isinstance(name, str) and getattr(file, "mode", "") in ("r", "rb") and os.path.isfile(name):
            self._add_file(name, whole=os.path.getsize(name) <= LARGE_FILE)
            self._put_off(leftovers.of_open_file(file, name))
        else:
            self.add("file", name if isinstance(name, str) else None)
            self._put_off(leftovers.of_open_file(file, None))

    def _add_reduced(self, value: Any, kind: type) -> None:
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(5)
            if not isinstance(reduced, str):
                reduced = (*reduced[:3], *(None if items is None else list(items) for items in reduced[3:5]))
        except Exception:
            self.add(kind)
            self.opaque.append(f"it holds a {kind.__module__}.{kind.__qualname__}")
            with contextlib.suppress(TypeError):
                self.add(vars(value))
        else:
            self.add(kind, reduced)
            if chooses := code.chooses_its_state(kind):
                # A forked worker uses what pickle would drop, such as a model. Unreadable parts of it are no fault.
                known = len(self.opaque)
                self.add(getattr(value, "__dict__", None))
                del self.opaque[known:]
            self._put_off(leftovers.of_instance(value, reduced, chooses_its_state=chooses))


def _read_only_file(array: Any) -> tuple[files.FileRange, int] | None:
    """Only if the mapping is read-only: a write through one need not change the file's modification time."""
    found = files.MappedFiles().find(shm.address_of(array), 1)
    return None if found is None or found[0].writable else found


def _is_dense(tensor: Any, torch: Any) -> bool:
    own_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or own_dispatch)


def of(*values: Any) -> tuple[Key, list[str]]:
    """The hash, and what it could not read."""
    hasher = Hasher()
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 4000))  # Each level of a model takes a dozen frames.
    try:
        hasher.add(*values)
        key = hasher.finish()
    except RecursionError:
        hasher.opaque.append("it holds a structure that nests too deeply")
        key = Key.of(hasher.hexdigest())
    finally:
        sys.setrecursionlimit(limit)
    return key, hasher.opaque


def key_of(*values: Any, trusted: bool, warns: bool = True) -> Key | None:
    """None if the hash cannot tell whether an earlier call was the same. ``trusted`` means ``new_fingerprint=``."""
    key, opaque = of(*values)
    if trusted or not opaque:
        return key
    if warns:
        warn(
            f"The function cannot be hashed, since {opaque[0]}. So this call reuses nothing, and can neither be "
            "resumed nor shared by ranks. Pass new_fingerprint=, and change it whenever what that gives changes."
        )
    return None
