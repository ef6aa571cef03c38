"""Tell whether a function has changed what it holds: a counter, a set of seen rows, an array.

The objects are found once, with a shallow state of each, so a check costs little however large a model is. A
fingerprint will not do: it reads every weight, names no culprit, and counts a tokenizer's settings as a change.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import re
import sys
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from stoker.common.objects import fields_of
from stoker.common.torch_internals import COMPILER
from stoker.engine.objects import code, states
from stoker.engine.objects.states import ATOMS, per_class

_MOST_OBJECTS = 5_000
_MOST_CHILDREN = 1_000
"""Of one container, so that a large table leaves room for what lies beside it."""

_NEVER_OPENED = ("logging", "loguru", "structlog", "tqdm", "rich", "stoker", "multiprocessing", "typing", "enum")
_OWN_BUSINESS = (
    *("transformers", "tokenizers", "sentence_transformers", "tiktoken", "sentencepiece", "spacy", "thinc", "nltk"),
    *("albumentations", "datasets", "pyarrow", "pandas", "PIL", "h5py", "numba", "jax", COMPILER, "regex"),
    *("requests", "urllib3", "http", "httpx", "httpx2", "aiohttp", "openai", "anthropic", "botocore", "fsspec"),
    *("asyncio", "concurrent", "threading", "selectors", "socket", "ssl", "pathlib", "zipfile", "tarfile", "os"),
)
"""Packages whose objects keep settings, caches and connections, on which no later result depends."""
_CACHED = type(functools.cache(len))
_MODEL_BOOKKEEPING = re.compile(r"training|_flat_weight.*|_.*_hook.*")
"""What ``eval()`` and ``to()`` set at each call, and a dozen tables in each layer that would use up the search."""
_UNSET = object()
_PLAIN = frozenset({dict, list, tuple, set, OrderedDict})
_is_own = per_class(code.is_own)


class Holdings:
    """What ``holders`` reach, as it is now. With ``everything``, ``objects`` also has what is not compared."""

    def __init__(self, holders: dict[str, Any], *, everything: bool, most: int = _MOST_OBJECTS) -> None:
        self.objects: list[tuple[str, Any]] = []
        self._states: list[tuple[str, Any, int, dict[str, Any], tuple[Any, ...]]] = []
        # Reading an item in a worker copies its page, so there less is read.
        budget = states.Budget(most * (200 if everything else 25))
        compared, others, seen = deque(holders.items()), deque[tuple[str, Any]](), set[int]()
        while (compared or (others and everything)) and len(seen) < most:
            pending = compared or others
            name, value = pending.popleft()
            with contextlib.suppress(Exception):  # A proxy may refuse, and another thread may be changing a dict.
                if id(value) in seen or _is_closed(kind := type(value)):
                    continue
                seen.add(id(value))
                self.objects.append((name, value))
                variables = _variables(value)
                if (pending is compared or _is_own(kind)) and not _minds_own_business(kind):
                    pending, extent = compared, budget.grant(value)
                    with contextlib.suppress(Exception):
                        self._states.append((name, value, extent, variables, states.contents_of(value, extent)))
                else:
                    pending = others
                if kind is _CACHED:
                    compared.append((name, value.__wrapped__))
                if len(pending) < 4 * most:
                    pending += (each for each in _children(name, value, variables) if type(each[1]) not in ATOMS)

    def changed(self) -> str | None:
        """The name of the nearest thing that is no longer as it was."""
        for name, value, extent, variables, contents in self._states:
            with contextlib.suppress(Exception):
                if not states.same(contents, states.contents_of(value, extent)):
                    return name
                now = _variables(value)
                for variable in {**now, **variables}:
                    before, after = variables.get(variable, _UNSET), now.get(variable, _UNSET)
                    is_import = type(after) is types.ModuleType
                    if not (before is after or is_import or states.same(before, after)):
                        return _name_of(variable, name, value)
        return None


def _is_from(kind: type, packages: tuple[str, ...]) -> bool:
    module = str(kind.__module__)
    return module.partition(".")[0] in packages or ".".join(module.split(".", 2)[:2]) in packages


@per_class
def _is_closed(kind: type) -> bool:
    """Generators are seeded for each batch, and so carry nothing from one to the next."""
    generators = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
    is_library = _is_from(kind, _NEVER_OPENED) and not issubclass(kind, type)
    return kind in ATOMS or issubclass(kind, generators) or is_library


@per_class
def _minds_own_business(kind: type) -> bool:
    return kind is _CACHED or (_is_from(kind, _OWN_BUSINESS) and not states.is_frame(kind))


def _name_of(variable: str, name: str, owner: Any) -> str:
    if type(owner) is types.FunctionType:
        return variable
    return f"{owner.__name__ if issubclass(type(owner), (type, types.ModuleType)) else name}.{variable}"


def _variables(value: Any) -> dict[str, Any]:
    """What can be assigned: attributes, and for a function its globals and closure cells."""
    kind = type(value)
    if kind in _PLAIN:
        found = {}
    elif kind is types.FunctionType:
        found = {**vars(value), **dict(code.variables_of(value))}
    elif issubclass(kind, (type, types.ModuleType)):
        members = vars(value).items() if code.is_own(value) else ()
        found = {name: each for name, each in members if name[:2] != "__" or type(each) is types.FunctionType}
    elif states.is_frame(kind):
        found = {}
    else:
        found = fields_of(value)
        if issubclass(kind, threading.local):  # It has a dict for each thread, which only its own lookup finds.
            found.update(vars(value))
        for name in _harmless_attributes(kind, tuple(found)):
            del found[name]
    return found


@per_class
def _harmless_attributes(kind: type, names: tuple[str, ...]) -> list[str]:
    """A library's caches, and the bookkeeping of a torch model."""
    torch = sys.modules.get("torch")
    is_model = torch is not None and issubclass(kind, torch.nn.Module)
    harmless = [name for name in names if is_model and _MODEL_BOOKKEEPING.fullmatch(name)]
    if not code.is_own(kind) and kind.__module__ not in ("types", "argparse", "_thread"):
        lazy = (name for name in names if isinstance(getattr(kind, name, None), functools.cached_property))
        harmless += [*lazy, *(name for name in names if "cache" in name)]
    return [name for name in names if name in harmless]


def _children(name: str, value: Any, variables: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    yield from ((_name_of(key, name, value), each) for key, each in variables.items() if type(each) not in ATOMS)
    if kind is types.FunctionType:
        positional = value.__code__.co_varnames[: value.__code__.co_argcount]
        yield from zip(reversed(positional), reversed(value.__defaults__ or ()), strict=False)
        yield from (value.__kwdefaults__ or {}).items()
        yield from code.imported_by(value)
    elif kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
        yield name, value.__self__
        yield name, getattr(value, "__func__", None)
    elif kind is functools.partial:
        yield name, value.func
        yield from value.keywords.items()
        yield from (("an argument of its partial", each) for each in value.args)
    elif issubclass(kind, type):
        yield from ((name, base) for base in value.__bases__ if code.is_own(base))
    else:
        yield from zip(itertools.repeat(name), itertools.islice(states.members_of(value), _MOST_CHILDREN))
        if _is_own(kind):
            yield name, kind
