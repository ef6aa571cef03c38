"""One LMDB environment for each file and process, since lmdb refuses to open a file twice.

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
from contextlib import contextmanager
from types import FrameType
from typing import Any

from stoker.errors import require
from stoker.sources.images.free_pages import check_whole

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
        environment = _open.get(identity) or _open_or_borrow(path, identity)
        _readers[identity] += 1
    try:
        check_whole(environment, data_file(path))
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


def _is_open_on(environment: Any, identity: _Identity) -> bool:
    try:
        return environment is not None and _identity(environment.path()) == identity
    except (OSError, require("lmdb", "images").Error):  # Its path was relative, or it is closed.
        return False


def _open_or_borrow(path: str, identity: _Identity, collected: bool = False) -> Any:
    lmdb = require("lmdb", "images")
    try:
        # Without the lock file it works on read-only disks, and a killed worker leaves no reader slot behind.
        environment = _open[identity] = lmdb.open(path, subdir=os.path.isdir(path), readonly=True, lock=False)
        return environment
    except lmdb.Error as error:
        if "already open" not in str(error):
            raise ValueError(f"The LMDB {path} cannot be opened: {error}.") from None
    if not _is_open_on(environment := _borrowed.get(identity), identity):
        if not collected:  # The other handle may be garbage.
            gc.collect()
            return _open_or_borrow(path, identity, collected=True)
        environment = _borrowed[identity] = _users_own(lmdb.Environment, path, identity)
    return environment


def _roots() -> Iterator[list[Any]]:
    """Where to search for the user's handle: this thread's variables and all modules, then other threads' variables.

    Before Python 3.13, reading another thread's locals can crash if its function returns meanwhile. So ``Database``
    searches from the trainer's thread when it is made or prepared. Only a source that is read sample by sample on other
    threads, as by Grain, gets as far as those locals, where the alternative is an error.
    """
    yield [*_locals_in(sys._getframe()), sys.modules]
    me = threading.get_ident()
    yield [each for thread, frame in sys._current_frames().items() if thread != me for each in _locals_in(frame)]


def _locals_in(innermost: FrameType) -> list[dict[str, Any]]:
    return [dict(frame.f_locals) for frame, _ in traceback.walk_stack(innermost) if frame.f_globals is not globals()]


def _users_own(kind: type, path: str, identity: _Identity) -> Any:
    """lmdb says that the file is open, but not through which object. Those near a running function come first."""
    seen = set()
    for found in _roots():
        for holder in found:
            for part in gc.get_referents(holder):
                if type(part) is kind and _is_open_on(part, identity):
                    return part
                if (gc.is_tracked(part) or type(part) in (dict, tuple)) and id(part) not in seen:
                    seen.add(id(part))
                    found.append(part)
    raise ValueError(
        f"The LMDB {path} is open elsewhere in this process, and lmdb allows one handle. "
        "Close that one; or, so that it can be shared, open it by an absolute path and keep the environment "
        "in a variable, not only a transaction."
    )
