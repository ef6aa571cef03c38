"""Keep generated data between runs, outside the repository."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def cached(name: str, build: Callable[[Path], object]) -> Path:
    """Return the folder ``name`` in the cache, filled by ``build(folder)`` on first use."""
    root = _root()
    folder = root / name
    if not folder.exists():
        root.mkdir(parents=True, exist_ok=True)
        # Built aside and renamed, so that an interrupted build is never taken for the data.
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            partial = Path(scratch, name)
            partial.mkdir()
            build(partial)
            partial.rename(folder)
        os.sync()  # Otherwise the write-back competes with the first contender.
    return folder


def environment() -> dict[str, str]:
    """Variables for a measured interpreter: it keeps bytecode, or compiling would pass for importing."""
    variables = dict(os.environ)
    if variables.pop("PYTHONDONTWRITEBYTECODE", None):
        variables.setdefault("PYTHONPYCACHEPREFIX", str(_root() / "bytecode"))
    return variables


def _root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stoker-benchmarks"
    return Path(os.environ.get("STOKER_BENCH_CACHE") or default).resolve()
