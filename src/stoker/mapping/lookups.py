"""Find what a function reads in other ways than as a variable, or as ``module.NAME`` from one of the user's modules."""

from __future__ import annotations

import builtins
import dis
import functools
import importlib
import itertools
import re
import sys
import types
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker.engine.objects import code
from stoker.engine.objects.loading_code import blocks_of
from stoker.engine.objects.states import ATOMS

_SKIPPED = frozenset({"EXTENDED_ARG", "PUSH_NULL", "PRECALL", "COPY", "DUP_TOP", "NOP"})
_VARIABLE = re.compile(r"(LOAD|STORE)_(?:FAST|GLOBAL|NAME|DEREF|CLASSDEREF|FROM_DICT_OR)")
_KINDS = {
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"), "ATTRIBUTE"),
    **dict.fromkeys(("CALL", "CALL_FUNCTION", "CALL_METHOD", "BINARY_SUBSCR"), "APPLY"),
}
_TITLES = ("__name__", "__qualname__", "__doc__")
_MISSING = object()
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_MEMBERS = ("ATTRIBUTE", "getattr", "hasattr")
_INTERACTIVE = ("exit", "quit", "help", "get_ipython", "Ellipsis", "NotImplemented")


class Found(NamedTuple):
    """A value that counts in a map's hash, but not in the first name of its folder."""

    label: str
    value: Any
    is_setting: bool = True
    """False for what is seldom changed, such as a package's constant: a folder with no record of it is trusted."""


class Unknown(NamedTuple):
    """A lookup that only running the function would resolve."""

    label: str


class _Step(NamedTuple):
    kind: str
    argument: Any = None


def made_by(function: Any) -> Iterator[Found | Unknown]:
    """For a function or a class. Installed ones make none that count."""
    if not code.is_own(function):
        return
    if (maker := type(function)) is not types.FunctionType:
        if code.is_own(maker):
            yield Found(f"the metaclass {maker.__qualname__}", maker, is_setting=False)
        return
    steps, variables = _steps(function.__code__), dict(code.variables_of(function))
    imported = _imported_variables(function, steps)
    yield from _behind_unloaded(code.imports_of(function))
    if ("ATTRIBUTE", "query") in steps or ("ATTRIBUTE", "eval") in steps:
        yield from _named_in_queries(function, [*(step.argument for step in steps), *variables.values()])
    for at, (kind, name) in enumerate(steps):
        if kind in _MEMBERS and name in ("__globals__", "f_globals"):
            yield Unknown(f"{function.__qualname__} reads {name}")
        if kind not in ("LOAD", "GLOBAL"):
            continue
        values = [*imported.get(name, ()), *([variables[name]] if name in variables else [])]
        if kind == "GLOBAL" and not values and name in vars(builtins):
            values = [vars(builtins)[name]]
            yield from _builtin(name, values[0])
        for value in values:
            yield from _follow(function, name, value, steps, at + 1)


def namespace_of(module: types.ModuleType) -> Iterator[Found]:
    """All that code which holds the module may read from it."""
    title, members = module.__name__, sorted(vars(module).items())
    if code.is_own(module):
        yield Found(f"the module {title}", type(module))
        for name, value in members:
            if name == "__getattr__" or not (name.startswith("__") and name.endswith("__")):
                yield Found(f"{title}.{name}", value)
    elif title.partition(".")[0] not in sys.stdlib_module_names:
        for name, value in members:
            yield from () if name.startswith("_") else _constant(f"{title}.{name}", value)


def members_read(met: list[Any]) -> Iterator[tuple[str, Any]]:
    """Of these functions, classes and dicts, plain data that the user's own among them may read and that is no code."""
    functions = [each for each in met if type(each) is types.FunctionType and code.is_own(each)]
    names = {name for each in functions for kind, name in _steps(each.__code__) if kind in _MEMBERS}
    for each in met:
        if type(each) is dict:
            yield from (member for member in each.items() if member[0] in names)
        elif code.is_own(each):
            yield from ((name, getattr(each, name)) for name in _TITLES if name in names)
        elif type(each) is not types.FunctionType:
            members = (member for base in each.__mro__ for member in vars(base).items() if member[0] in names)
            yield from (member for member in members if _is_plain(member[1]))


@functools.lru_cache(1024)
def _steps(block: types.CodeType) -> list[_Step]:
    """The instructions, in the same few kinds for every version of Python."""
    steps = []
    for step in (step for each in blocks_of(block) for step in dis.get_instructions(each)):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            if step.is_jump_target and step.argval == "globals":  # The step before it is only one of two branches.
                steps.append(_Step("END"))
            steps.append(_Step("GLOBAL", step.argval))
        elif uses := _VARIABLE.findall(step.opname):
            steps += map(_Step, uses, step.argval if type(step.argval) is tuple else [step.argval])
        elif step.opname == "BINARY_OP" and step.argrepr == "[]":
            steps.append(_Step("APPLY"))
        elif step.opname not in _SKIPPED:
            steps.append(_Step(_KINDS.get(step.opname, step.opname), step.argval))
    steps += [_Step("END")] * 4
    for at in reversed(range(len(steps))):
        if steps[at] in (("GLOBAL", "getattr"), ("GLOBAL", "hasattr")):
            _spell_out(steps, at)
    return steps


def _spell_out(steps: list[_Step], at: int) -> None:
    """Turn ``getattr(a.b, "c", default).d`` into the steps of ``a.b.c.d`` and of ``default.d``."""
    name = _after_attributes(steps, at + 2)
    if steps[at + 1].kind not in ("LOAD", "GLOBAL") or steps[name].kind != "LOAD_CONST":
        return
    has_default = steps[name + 1].kind in ("LOAD", "GLOBAL", *_CONSTANTS)
    call = _after_attributes(steps, name + 2) if has_default else name + 1
    if steps[call] == ("APPLY", 2 + has_default) and type(steps[name].argument) is str:
        member, further = _Step(steps[at].argument, steps[name].argument), _after_attributes(steps, call + 1)
        default = [*steps[call + 1 : further], _Step("END"), *steps[name + 1 : call]] if has_default else []
        steps[name : call + 1] = [member, *default]


def _after_attributes(steps: list[_Step], at: int) -> int:
    return next(each for each in range(at, len(steps)) if steps[each].kind not in _MEMBERS)


def _named_in_queries(function: types.FunctionType, values: list[Any]) -> Iterator[Found]:
    """pandas looks the ``@name`` of an expression up in its caller's globals."""
    values = [*values, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for name in re.findall(r"@(\w+)", " ".join(each for each in values if type(each) is str)):
        if name in function.__globals__:
            yield Found(f"the global {name}", function.__globals__[name])


def _imported_variables(function: types.FunctionType, steps: list[_Step]) -> dict[str, list[Any]]:
    """What its own import statements may assign, as far as that is loaded."""
    modules = [module for _, module in code.imported_by(function) if module is not None]
    found = defaultdict(list)
    for (kind, name), (then, variable) in itertools.pairwise(steps):
        if then == "STORE" and kind == "IMPORT_NAME":
            found[variable].append(sys.modules.get(name.partition(".")[0]))
        elif then == "STORE" and kind == "IMPORT_FROM":
            found[variable] += [vars(module)[name] for module in modules if name in vars(module)]
    return found


def _follow(
    function: types.FunctionType, label: str, value: Any, steps: list[_Step], at: int
) -> Iterator[Found | Unknown]:
    """Follow a variable through the attributes of modules and classes, from the step after the one that loads it."""
    while steps[at].kind in _MEMBERS and issubclass(type(value), (types.ModuleType, type)):
        owner, (how, name), at = value, steps[at], at + 1
        scopes = owner.__mro__ if issubclass(type(owner), type) else [owner]
        value = next((vars(scope)[name] for scope in scopes if name in vars(scope)), _MISSING)
        label = f"{label}.{name}"
        if owner is builtins and value is not _MISSING:
            yield from _builtin(name, value)
        elif not code.is_own(owner):
            yield from _constant(label, _element(value, steps, at))
        elif value is _MISSING and code.is_own_module(owner) and _computes(owner, name):
            yield Found(f"the module {owner.__name__}", owner)
        elif how == "hasattr":
            yield Found(label, value is not _MISSING, is_setting=False)
        elif how == "getattr" and code.is_own_module(owner):
            yield Found(label, [] if value is _MISSING else [value])
        if how == "hasattr":
            return
    if issubclass(type(value), types.ModuleType):
        yield Found(f"the module {value.__name__}", value)
    elif value is globals and steps[at - 2].kind == "LOAD_CONST" and steps[at + 1].kind == "CONTAINS_OP":
        yield Found("globals()", steps[at - 2].argument in function.__globals__, is_setting=False)
    elif value is globals:
        name = _name_given(function, steps, at + 1) if steps[at].kind == "APPLY" else None
        if name is None:
            yield Unknown(f"{function.__qualname__} looks up names in globals()")
        else:
            yield Found(f"the global {name}", [function.__globals__[name]] if name in function.__globals__ else [])
    elif value is importlib.import_module or value is __import__ or value is sys.modules:
        if (name := _name_given(function, steps, at)) is not None and not name.startswith("."):
            yield from _module_named(name)
        elif steps[at].kind != "CONTAINS_OP":
            yield Unknown(f"{function.__qualname__} finds a module with {label}")
    elif value is eval or value is exec or value is getattr(sys.modules.get("pandas"), "eval", eval):
        yield Unknown(f"{function.__qualname__} calls {label}")


def _element(value: Any, steps: list[_Step], at: int) -> Any:
    """Only the element, if the steps index a list with a constant, as in ``sys.argv[0]``."""
    (kind, index), then = steps[at : at + 2]
    is_indexed = type(value) is list and kind in _CONSTANTS and type(index) is int and then == ("APPLY", None)
    return value[index : index + 1 or None] if is_indexed and value is not sys.path else value


def _builtin(name: str, value: Any) -> Iterator[Found]:
    """All but installed code and the interpreter's own objects was put there by the user."""
    is_code = issubclass(type(value), (type, types.FunctionType)) or type(value) is types.BuiltinFunctionType
    if code.is_own(value) if is_code else not (name in _INTERACTIVE or name.startswith("__")):
        yield Found(f"the builtin {name}", value)


def _computes(module: types.ModuleType, name: str) -> bool:
    return "__getattr__" in vars(module) or hasattr(type(module), name) or name == "__dict__"


def _name_given(function: types.FunctionType, steps: list[_Step], at: int) -> str | None:
    """The constant in ``("name")``, ``["name"]`` or ``.get("name", 0)``."""
    has_default = steps[at] == ("ATTRIBUTE", "get")
    first, *rest = steps[at + has_default : at + has_default + 3]
    name = first.argument if first.kind == "LOAD_CONST" else None
    if first == ("GLOBAL", "__name__"):
        name = function.__globals__.get("__name__")
    if has_default and rest[0].kind in _CONSTANTS and rest[1] == ("APPLY", 2):
        return name if type(name) is str else None
    return name if type(name) is str and rest[0] in (("APPLY", 1), ("APPLY", None)) else None


def _module_named(name: str) -> Iterator[Found]:
    sources, label = code.sources_of([name]), f"the module {name}"
    yield Found(label, sources, is_setting=type(sources[name]) is bytes)
    yield from _behind_unloaded([name])
    for each in (name, name.partition(".")[0]):  # ``__import__`` gives the package.
        if (module := sys.modules.get(each)) is not None:
            yield Found(label, module)


def _behind_unloaded(names: list[str]) -> Iterator[Found]:
    """A module that is not loaded yet is known by its text, but may import one that is, and whose values were set."""
    for name in code.sources_of([name for name in names if name not in sys.modules]):
        if code.is_own_module(module := sys.modules.get(name)):
            yield Found(f"the module {name}", module)


def _constant(label: str, value: Any) -> Iterator[Found]:
    """An installed package's member counts if it is plain data, or if the user has put their own code in its place."""
    if code.is_own(value) if type(value) is types.FunctionType else _is_plain(value) and value is not sys.path:
        yield Found(label, value, is_setting=False)


def _is_plain(value: Any, depth: int = 4) -> bool:
    if type(value) not in (dict, list, tuple, set, frozenset):
        return type(value) in ATOMS
    parts = value.items() if type(value) is dict else value
    return depth > 0 and all(_is_plain(part, depth - 1) for part in parts)
