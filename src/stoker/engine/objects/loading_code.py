"""The names that a dataset's code can use while it loads. The code is read, never run."""

from __future__ import annotations

import contextlib
import sys
import types
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from stoker.engine.random import generators

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch", "PIL", "stoker"}
_CALLED_FROM_OUTSIDE = {"__getitem__", "__getitems__", "__getattr__", "__iter__", "__next__", "__call__", "forward"}
_HELPER_DEPTH = 2
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)


def package_of(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def is_the_users(value: Any) -> bool:
    """True for a class or a function from outside the standard library and the well-known packages."""
    return package_of(value) not in _LIBRARIES


class LoadingCode:
    """Starts at ``__getitem__`` and its like, and adds each method that the code found so far names."""

    def __init__(self) -> None:
        self.names = set(_CALLED_FROM_OUTSIDE)
        self.inherited_names: set[str] = set()
        """The names used by library classes that the user's classes derive from."""
        self.functions: list[types.FunctionType] = []
        self._seen: set[Any] = set()
        self._uncalled: dict[str, list[types.FunctionType]] = defaultdict(list)

    def add(self, value: Any) -> None:
        if type(value) is types.FunctionType:
            self._add_function(value, _HELPER_DEPTH)
        elif is_the_users(type(value)):
            for base in type(value).__mro__:
                self._add_class(base)
        elif "datapipes" in type(value).__module__:  # torch splits those among the workers from outside.
            self.names.add("get_worker_info")
        while called := self.names & self._uncalled.keys():
            for method in [each for name in sorted(called) for each in self._uncalled.pop(name)]:
                self._add_function(method, _HELPER_DEPTH)

    def _add_class(self, kind: type) -> None:
        if kind in self._seen:
            return
        self._seen.add(kind)
        if "datapipes" in str(kind.__module__):
            self.names.add("get_worker_info")
        for name, method in _methods(kind):
            if is_the_users(kind):
                self._uncalled[name].append(method)
            else:
                self.inherited_names |= names_in(method.__code__)

    def _add_function(self, function: types.FunctionType, depth: int) -> None:
        if not is_the_users(function) or function in self._seen:
            return
        self._seen.add(function)
        self.functions.append(function)
        names, scope = names_in(function.__code__), function.__globals__
        self.names |= names
        named = [scope.get(name) for name in names] if depth else []
        functions: list[Any] = [each for each in named if type(each) in _FUNCTIONS]
        self.names.update(each.__name__ for each in functions)  # They may have been imported under other names.
        modules = [each for each in named if type(each) is types.ModuleType]
        for each in [*named, *(vars(module).get(name) for module in modules for name in names)]:
            if type(each) is types.FunctionType:
                self._add_function(each, depth - 1)
        if type(inner := vars(function).get("__wrapped__")) is types.FunctionType:
            self._add_function(inner, depth)


def code_of(holders: dict[str, Any]) -> LoadingCode:
    code = LoadingCode()
    for _, value in generators.reachable(holders):
        with contextlib.suppress(Exception):  # A proxy may refuse any question.
            code.add(value)
    return code


def _methods(kind: type) -> Iterator[tuple[str, types.FunctionType]]:
    for name, member in list(vars(kind).items()):
        function = member
        if type(member) is property:
            function = member.fget
        elif type(member) in (staticmethod, classmethod):
            function = member.__func__
        elif package_of(type(member)) == "functools":
            function = getattr(member, "__wrapped__", getattr(member, "func", None))
        if type(function) is types.FunctionType and name != "__init__":
            yield name, function


def names_in(code: types.CodeType) -> set[str]:
    return {name for block in blocks_of(code) for name in block.co_names}


def blocks_of(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if type(inner) is types.CodeType:
            yield from blocks_of(inner)
