"""One LMDB environment for each file and process, since lmdb refuses a second.

It is open only while somebody reads, which costs some 50 microseconds a batch and leaves the user free to open it.
"""

from __future__ import annotations

import gc
import os
import sys
import threading
import traceback
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stoker.errors import require

_Identity = tuple[int, int]

_lock = threading.RLock()
_open: dict[_Identity, Any] = {}
_readers: Counter[_Identity] = Counter()
_borrowed: weakref.WeakValueDictionary[_Identity, Any] = weakref.WeakValueDictionary()

os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def transaction(path: str) -> Iterator[Any]:
    identity = _identity(path)
    with _lock:
        environment = _open.get(identity) or _users_own(identity) or _open_or_borrow(path, identity)
        _readers[identity] += 1
    try:
        with environment.begin() as reading:
            yield reading
    finally:
        with _lock:
            _readers[identity] -= 1
            if not _readers[identity] and identity in _open:
                _open.pop(identity).close()


def data_file(path: str) -> str:
    return os.path.join(path, "data.mdb") if os.path.isdir(path) else path


def _identity(path: str) -> _Identity:
    status = os.stat(data_file(path))
    return status.st_dev, status.st_ino


def _users_own(identity: _Identity) -> Any:
    environment = _borrowed.get(identity)
    return environment if environment is not None and _path_of(environment) else None


def _path_of(environment: Any) -> str | None:
    try:
        return str(environment.path())
    except require("lmdb", "images").Error:  # It is closed.
        return None


def _open_or_borrow(path: str, identity: _Identity) -> Any:
    lmdb = require("lmdb", "images")
    try:
        # Without the lock file it works on read-only disks, and a killed worker leaves no reader slot behind.
        environment = lmdb.open(path, subdir=os.path.isdir(path), readonly=True, lock=False)
    except lmdb.Error as error:
        if "already open" not in str(error):
            raise ValueError(f"The LMDB {path} cannot be opened: {error}.") from None
        environment = _borrowed[identity] = _find(lmdb.Environment, path, identity)
        return environment
    size, needed = (
        os.path.getsize(data_file(path)),
        (environment.info()["last_pgno"] + 1) * environment.stat()["psize"],
    )
    if size < needed:  # Reading past its end would kill the process.
        environment.close()
        raise ValueError(f"The LMDB {path} is cut short: it has {size:,} bytes of {needed:,}. Copy it again.")
    _open[identity] = environment
    return environment


def _find(kind: type, path: str, identity: _Identity) -> Any:
    """lmdb says that the user has the file open, but not through which object."""
    for holders in (gc.get_objects, _local_variables, _frozen_objects):
        for environment in _held_by(holders(), kind):
            with suppress(OSError):
                if (other := _path_of(environment)) and _identity(other) == identity:
                    return environment
    raise ValueError(
        f"The LMDB {path} is open elsewhere in this process, and lmdb allows one handle. "
        "Close that one; or, so that it can be shared, open it by an absolute path and keep the environment "
        "in a variable, not only a transaction."
    )


def _local_variables() -> list[Any]:
    return [
        list(frame.f_locals.values())
        for innermost in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
        if frame.f_globals is not globals()
    ]


def _frozen_objects() -> list[Any]:
    """A template freezes its objects, which hides them from ``get_objects``."""
    if not gc.get_freeze_count():
        return []
    gc.unfreeze()
    try:
        return gc.get_objects()
    finally:
        gc.freeze()


def _held_by(holders: list[Any], kind: type) -> list[Any]:
    """The collector tracks neither environments nor a container that holds nothing else that it tracks."""
    found = []
    while holders:
        for part in gc.get_referents(holders.pop()):
            if type(part) is kind:
                found.append(part)
            elif (type(part) is dict or type(part) is tuple) and not gc.is_tracked(part):
                holders.append(part)
    return found
