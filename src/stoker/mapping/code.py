"""What identifies a function, class or module: an installed one's name and version, and the user's own contents."""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib.util
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.engine.generators import global_generators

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
_NATIVE = (
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)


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
        return [value.__name__, _version(value.__name__) if _is_installed(value) else _source(value.__name__)]
    if kind is types.MethodType:
        return ["method", value.__func__, None if _is_global_generator(value.__self__) else value.__self__]
    if kind is types.BuiltinFunctionType:
        owner = value.__self__
        return [value.__module__, value.__qualname__, None if _is_global_generator(owner) else owner]
    if kind in (staticmethod, classmethod):
        return [kind, value.__func__]
    if kind is property:
        return [kind, value.fget, value.fset]
    if kind is functools.cached_property:
        return [kind, value.func]
    if kind is type(_roots):
        return ["cached", value.__wrapped__]
    return [value.__qualname__] if kind in _NATIVE else None


def _is_global_generator(owner: Any) -> bool:

    return any(owner is generator for generator in global_generators().values())


def _of_function(function: types.FunctionType) -> list[Any]:
    installed = _is_installed_file(function.__globals__.get("__file__"), function.__globals__.get("__name__"))
    if installed and _is_named(function) and _is_installed(sys.modules[function.__module__]):
        return _named(function)
    cells = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            cells.append(cell.cell_contents)
    parts = [function.__code__, function.__defaults__, function.__kwdefaults__, cells, vars(function)]
    if installed:
        return parts
    codes = list(_nested(function.__code__))
    steps = [step for each in codes for step in dis.get_instructions(each)]
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    used = {name: function.__globals__[name] for name in sorted(loaded) if name in function.__globals__}
    names = sorted({name for each in codes for name in each.co_names})
    imported = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    if package := function.__globals__.get("__package__"):
        imported += [f"{package}.{module}".rstrip(".") for module in imported]  # The import may be relative.
    submodules = [f"{module}.{name}" for module in imported for name in names]
    sources = [_source(module) for module in (*imported, *submodules)]
    return [*parts, used, sources, list(_attributes([*used.values(), *cells], names, set()))]


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _attributes(values: list[Any], names: list[str], seen: set[int]) -> Iterator[tuple[str, Any]]:
    """What a function may read from the user's own modules, as in ``settings.SCALE``."""
    for value in values:
        if issubclass(type(value), types.ModuleType) and id(value) not in seen and not _is_installed(value):
            seen.add(id(value))
            found = [(name, vars(value)[name]) for name in names if name in vars(value)]
            yield from found
            yield from _attributes([each for _, each in found], names, seen)


def _of_class(kind: type) -> list[Any]:
    module = sys.modules.get(kind.__module__)
    if module is not None and _is_installed(module):
        return _named(kind)
    members = {name: member for name, member in sorted(vars(kind).items()) if name not in _BOOKKEEPING}
    return [kind.__qualname__, kind.__bases__, members]


def _named(value: Any) -> list[Any]:
    return [value.__module__, value.__qualname__, _version(value.__module__)]


def _is_named(function: Any) -> bool:
    found: Any = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return getattr(found, "__func__", found) is function


def _version(module: str) -> str | None:
    version = getattr(sys.modules.get(module.partition(".")[0]), "__dict__", {}).get("__version__")
    return str(version) if isinstance(version, str) else None


def _source(module: str) -> bytes | None:
    """The text of one of the user's own modules, without importing it."""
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
    return None if found is None or _is_installed_file(str(found), top) else found.read_bytes()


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
        return top in sys.stdlib_module_names or (home is not None and home.startswith(_roots()))
    return path.startswith(_roots())


@functools.cache
def _roots() -> tuple[str, ...]:
    paths = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    return tuple(f"{path}/" for path in (*paths, *site.getsitepackages(), site.getusersitepackages()))
