"""Import DGL, including the builds that look for ``packaging`` where setuptools used to keep a copy."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from stoker.errors import MissingExtra

_GONE = ("setuptools.extern", "setuptools.extern.packaging")


class _SetuptoolsShim:
    """The last finder to be asked, so it answers only an import that would have failed."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _GONE else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == _GONE[-1]:
            vars(module)["version"] = importlib.import_module("packaging.version")


def import_dgl() -> Any:
    sys.meta_path.append(finder := _SetuptoolsShim())
    try:
        return importlib.import_module("dgl")
    except ModuleNotFoundError as error:
        if error.name != "dgl":
            raise
        raise MissingExtra(
            "This needs DGL, which is not installed. Install the build for your torch, and stoker's 'graph' extra."
        ) from error
    finally:
        sys.meta_path.remove(finder)
