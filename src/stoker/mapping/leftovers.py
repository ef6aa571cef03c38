"""For the second stage of a map's hash: what an object has beyond the name or pickle that the first takes."""

from __future__ import annotations

import enum
import os
import stat
import sys
from collections.abc import Iterator
from typing import Any

from stoker.common.objects import attributes_of, slots_of
from stoker.engine.objects import code
from stoker.mapping.lookups import Found, Unknown
from stoker.sources import identity
from stoker.system import files


def of_open_file(file: Any, hashed: str | None) -> Iterator[Found | Unknown]:
    """Its position and, unless the path that was ``hashed`` leads to it, its contents. A log has neither."""
    if file.closed or file is sys.stdout or file is sys.stderr:
        return
    if not file.readable() or not str(getattr(file, "mode", "r")).startswith("r"):
        return
    label = f"the open file {getattr(file, 'name', '')!r}"
    try:
        status, position = os.fstat(file.fileno()), file.tell()
    except (OSError, ValueError):
        yield Unknown(f"it cannot be told where {label} goes on")
        return
    if not stat.S_ISREG(status.st_mode):
        yield Unknown(f"{label} is no regular file")
    elif hashed is None or not os.path.samestat(status, os.stat(hashed)):
        yield Found(label, identity.version_of([files.path_to_descriptor(file.fileno())]))
    if position:
        yield Found(label, position, is_setting=False)


def of_instance(value: Any, reduced: Any, *, chooses_its_state: bool) -> Iterator[Found]:
    """For the user's own class, the attributes that pickle has dropped, as it does in a subclass of an array."""
    kind, attributes = type(value), attributes_of(value)
    arguments, state = (*reduced[1:3], None)[:2] if type(reduced) is tuple else ((), None)
    if state is attributes or not (attributes or chooses_its_state):
        return
    parts = [*arguments, *(state if type(state) in (tuple, list) else [state])]  # type: ignore[misc]
    kept = {id(each) for part in parts for each in (part, *(part.values() if type(part) is dict else ()))}
    if chooses_its_state:  # Its ``__dict__`` is in the first stage.
        named = slots_of(value)
    else:
        # An installed base that picks among the attributes drops private ones that follow from the others.
        private = "_" if type(state) is dict or issubclass(kind, enum.Enum) else "__"
        named = [each for each in attributes.items() if id(attributes) not in kept and not each[0].startswith(private)]
    for name, each in named:
        if id(each) not in kept and code.is_own(kind):
            yield Found(f"{kind.__qualname__}.{name}", each, is_setting=not issubclass(kind, enum.Enum))
