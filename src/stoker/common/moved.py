"""Keep the names that released data holds, after the classes and functions that they name have moved.

A pickle names a class by its module, so an old module that has no file any more is answered for from ``MOVED``. An old
module that still has a file must import the name, or set ``__getattr__ = functools.partial(moved.find, __name__)``.
The hash that names a map's folder holds class names too, and goes on using the released ones.
"""

from __future__ import annotations

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "stoker.explain.census:Process": "stoker.explain.processes:Process",
    "stoker.grain.state:Place": "stoker.grain.state:Bookmark",
    "stoker.sources.mix:Mix": "stoker.sources.mix.source:Mix",
    "stoker.sources.mix_order:Pattern": "stoker.sources.mix.order:Interleaving",
    "stoker.sources.mix_order:Walk": "stoker.sources.mix.order:RowCycle",
    "stoker.sources.mix_order:_Fork": "stoker.sources.mix.order:_Branch",
    "stoker.sources.table:Table": "stoker.sources.table.source:Table",
    "stoker.sources.tokens:TokenShards": "stoker.sources.tokens.source:TokenShards",
    "stoker.sources.tokens_files:write_tokens": "stoker.sources.tokens.files:write_tokens",
    "stoker.sources.tokens_index:Recipe": "stoker.sources.tokens.index:RowFormat",
}
"""From the released name to the present one. The object must still accept the fields that it was released with."""
_RELEASED = {new: old for old, new in MOVED.items()}
_OLD_MODULES = {old.partition(":")[0] for old in MOVED}


def find(module: str, name: str) -> object:
    """What ``module.name`` is now."""
    if (new := MOVED.get(f"{module}:{name}")) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    module, name = new.split(":")
    return getattr(importlib.import_module(module), name)


def released_name(module: str, qualname: str) -> tuple[str, str]:
    """The module and qualified name that a class, one of its methods or a function was released under."""
    name, dot, member = qualname.partition(".")
    if (old := _RELEASED.get(f"{module}:{name}")) is not None:
        module, name = old.split(":")
    return module, name + dot + member


class OldModules:
    """The last finder on ``sys.meta_path``, so it is asked only about an import that would have failed."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _OLD_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: find(module.__name__, name)
