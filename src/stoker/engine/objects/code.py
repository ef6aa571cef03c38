"""What identifies a function, class or module: an installed one's name and version, and the user's own contents."""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib.metadata
import importlib.util
import itertools
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from stoker.common import moved
from stoker.common.objects import closure_of
from stoker.engine.objects.loading_code import blocks_of
from stoker.engine.random.generators import global_generators
from stoker.transport import classes

_BOOKKEEPING = frozenset(
    {
        "__annotate_func__",
        "__annotations__",
        "__dataclass_fields__",
        "__dict__",
        "__doc__",
        "__firstlineno__",
        "__module__",
        "__slotnames__",
        "__weakref__",
        "_abc_impl",
    }
)
_PICKLING = frozenset({"__getstate__", "__reduce__", "__reduce_ex__"})
_HEAP_TYPE = 1 << 9
_NATIVE = (
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)


class Mentioned(NamedTuple):
    """A module of which code reads only the attributes that it spells out. It is hashed without its other values."""

    module: types.ModuleType


def parts_of(value: Any) -> list[Any] | None:
    """What to hash in place of ``value``, or None if it is no code."""
    kind = type(value)
    if kind is types.FunctionType:
        return _of_function(value)
    if kind is types.CodeType:  # Without its file and lines: an edit elsewhere in the script changes nothing.
        counts = (value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags)
        handlers = getattr(value, "co_exceptiontable", b"")
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_freevars, counts, handlers]
    if issubclass(kind, type):
        return _of_class(value)
    if issubclass(kind, types.ModuleType):
        return [value.__name__, _version(value.__name__) if _is_installed(value) else sources_of([value.__name__])]
    if kind is types.MethodType:
        return ["method", value.__func__, None if _is_global_generator(value.__self__) else value.__self__]
    if kind is types.BuiltinFunctionType:
        owner = value.__self__
        return [value.__module__, value.__qualname__, None if _is_global_generator(owner) else _mentioned(owner)]
    if kind in (staticmethod, classmethod):
        return [kind, value.__func__]
    if kind is property:
        return [kind, value.fget, value.fset]
    if kind is functools.cached_property:
        return [kind, value.func]
    if kind is type(_library_folders):
        return ["cached", value.__wrapped__]
    return [value.__qualname__] if kind in _NATIVE else None


def _is_global_generator(owner: Any) -> bool:
    return any(owner is generator for generator in global_generators().values())


def _of_function(function: types.FunctionType) -> list[Any]:
    installed = not is_own(function)
    if installed and _is_named(function) and _is_installed(sys.modules[function.__module__]):
        return _named(function)
    cells = [value for _, value in closure_of(function)]
    parts = [function.__code__, function.__defaults__, function.__kwdefaults__, cells, vars(function)]
    if installed:
        return parts
    codes = list(blocks_of(function.__code__))
    steps = [step for each in codes for step in dis.get_instructions(each)]
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    used = {name: function.__globals__[name] for name in sorted(loaded) if name in function.__globals__}
    names = sorted({name for each in codes for name in each.co_names})
    imported = list(_imports(steps, function.__globals__.get("__package__")))
    modules = [sys.modules.get(module) for module in imported]
    read = [(name, _mentioned(each)) for name, each in _attributes([*used.values(), *cells, *modules], names, set())]
    cells[:] = map(_mentioned, cells)
    return [*parts, {name: _mentioned(each) for name, each in used.items()}, sources_of(imported), read]


def _mentioned(value: Any) -> Any:
    return Mentioned(value) if issubclass(type(value), types.ModuleType) else value


def is_own_module(value: Any) -> TypeGuard[types.ModuleType]:
    return issubclass(type(value), types.ModuleType) and not _is_installed(value)


def variables_of(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Its closure cells that are set and, if it is the user's own, the globals that it reads or assigns."""
    yield from closure_of(function)
    scope = function.__globals__
    if is_own(function):
        yield from ((name, scope[name]) for name in _mentions(function.__code__, None)[0] if name in scope)


def imported_by(function: types.FunctionType) -> list[tuple[str, Any]]:
    """The modules that the user's own function imports as it runs, as far as they are loaded."""
    return [(name, sys.modules[name]) for name in imports_of(function) if name in sys.modules]


def imports_of(function: types.FunctionType) -> list[str]:
    return _mentions(function.__code__, function.__globals__.get("__package__"))[1] if is_own(function) else []


@functools.lru_cache(1024)
def _mentions(code: types.CodeType, package: str | None) -> tuple[list[str], list[str]]:
    """The names of its globals, and of the modules that it imports."""
    steps = [step for each in blocks_of(code) for step in dis.get_instructions(each)]
    names = {step.argval for step in steps if step.opname.endswith("_GLOBAL") or step.opname == "LOAD_NAME"}
    return sorted(names), list(_imports(steps, package))


def _imports(steps: Iterable[dis.Instruction], package: str | None) -> Iterator[str]:
    """The full name of every module that the code may import, and of the packages above it."""
    plain = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(plain, plain[1:], plain[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield from itertools.accumulate(module.split("."), "{}.{}".format)
                yield from (f"{module}.{member}" for member in members.argval or ())


def sources_of(modules: list[str]) -> dict[str, bytes | str | None]:
    """The text of the user's own modules and of all that those import, and the versions of installed ones."""
    found: dict[str, bytes | str | None] = {}
    pending = list(modules)
    while pending:
        if (module := pending.pop()) in found:
            continue
        if (file := _file(module)) is None:
            found[module] = _installed_version(module.partition(".")[0])
            continue
        found[module] = text = file.read_bytes()
        if file.suffix == ".py":
            pending += _imported_by(text, module if file.stem == "__init__" else module.rpartition(".")[0])
    return found


@functools.lru_cache(1024)
def _imported_by(text: bytes, package: str) -> tuple[str, ...]:
    try:
        code = compile(text, "<hashed>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return ()
    importing = (each for each in blocks_of(code) if dis.opmap["IMPORT_NAME"] in each.co_code[::2])
    return tuple(_imports((step for each in importing for step in dis.get_instructions(each)), package))


def _attributes(values: list[Any], names: list[str], seen: set[int]) -> Iterator[tuple[str, Any]]:
    """What a function may read from the user's own modules, as in ``settings.SCALE``."""
    for value in values:
        if id(value) not in seen and is_own_module(value):
            seen.add(id(value))
            found = [(name, vars(value)[name]) for name in names if name in vars(value)]
            yield from found
            yield from _attributes([each for _, each in found], names, seen)


def _of_class(kind: type) -> list[Any]:
    if not is_own(kind):
        return _named(kind)
    members = {name: member for name, member in sorted(vars(kind).items()) if name not in _BOOKKEEPING}
    return [kind.__qualname__, kind.__bases__, members]


def is_own(value: Any) -> bool:
    """Whether a function, class or module is the user's, and not that of an installed package."""
    if type(value) is types.FunctionType:
        return not _is_installed_file(value.__globals__.get("__file__"), value.__globals__.get("__name__"))
    if issubclass(type(value), types.ModuleType):
        return not _is_installed(value)
    module = sys.modules.get(value.__module__)
    if value.__module__ in ("abc", "types"):  # Classes that are made at run time take the name of their maker.
        return getattr(module, value.__name__, None) is not value and bool(value.__flags__ & _HEAP_TYPE)
    return module is None or not _is_installed(module)


def chooses_its_state(kind: type) -> bool:
    """Whether the user's own code decides what pickle sees of an instance."""
    return any(not _PICKLING.isdisjoint(vars(base)) and is_own(base) for base in kind.__mro__[:-1])


def _named(value: Any) -> list[Any]:
    return [*moved.released_name(value.__module__, value.__qualname__), _version(value.__module__)]


def _is_named(function: Any) -> bool:
    found = classes.by_name(function.__module__, function.__qualname__)
    return getattr(found, "__func__", found) is function


def _version(module: str) -> str | None:
    top = module.partition(".")[0]
    version = getattr(sys.modules.get(top), "__dict__", {}).get("__version__")
    return str(version) if isinstance(version, str) else _installed_version(top)


@functools.cache
def _installed_version(package: str) -> str | None:
    """For a package that does not state its version, or is not imported yet."""
    try:
        return None if package in sys.stdlib_module_names else importlib.metadata.version(package)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return None


def _file(module: str) -> Path | None:
    """The file of one of the user's own modules, without importing it."""
    top, *rest = module.split(".")
    try:
        spec = None if top == "__main__" else importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    places = [Path(folder, *rest) for folder in spec.submodule_search_locations or ()]
    files = [file for place in places for file in (place / "__init__.py", Path(f"{place}.py"))]
    if not rest and spec.has_location and spec.origin:
        files = [Path(spec.origin)]
    found = next((file for file in files if file.is_file()), None)
    return None if found is None or _is_installed_file(str(found), top) else found


def _is_installed(module: types.ModuleType) -> bool:
    members = vars(module)
    folders = [] if members.get("__file__") else list(members.get("__path__") or ())
    return _is_installed_file(members.get("__file__") or next(iter(folders), None), members.get("__name__"))


def _is_installed_file(path: str | None, module: str | None) -> bool:
    top = (module or "").partition(".")[0]
    if top in ("__main__", "stoker"):
        return top == "stoker"
    if path is None:  # Built in, or part of an extension, unless it is a notebook's or was made by exec.
        home = getattr(sys.modules.get(top), "__dict__", {}).get("__file__")
        return top in sys.stdlib_module_names or (home is not None and home.startswith(_library_folders()))
    return path.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    return tuple(f"{path}/" for path in (*paths, *site.getsitepackages(), site.getusersitepackages()))
