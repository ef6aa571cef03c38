"""Find the user's ``make_loader``, and give a loader the setting that is to be tried."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from stoker.engine.options import NAMES
from stoker.errors import StokerError
from stoker.streams import is_stream

Kind = Literal["torch", "stoker.torch", "stoker", "grain", "other"]
_COUNT_NAMES = ("workers", "num_workers", "worker_count", "n_workers", "num_proc")
_COUNT_NAME_OF = {"torch": "num_workers", "stoker.torch": "num_workers", "grain": "worker_count"}


@dataclass(frozen=True)
class Setting:
    workers: int
    threads: int | None = None
    """``None`` leaves the loader's own."""

    def __str__(self) -> str:
        workers = "1 worker" if self.workers == 1 else f"{self.workers} workers"
        return f"{workers} x {self.threads} threads" if (self.threads or 1) > 1 else workers


def find_factory(target: str) -> Callable[..., Any]:
    """Import ``pkg.module:name`` or ``file.py:name``."""
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise StokerError(
            f"there is no script {target!r}. Name a script, pkg.module:make_loader or file.py:make_loader."
        )
    module = _import(source)
    factory = getattr(module, name, None)
    if not callable(factory):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise StokerError(f"{source} has no function {name!r}. It has: {', '.join(functions) or 'none'}.")
    _count_parameter(factory)
    return factory  # type: ignore[no-any-return]


def build(factory: Callable[..., Any], setting: Setting) -> Any:
    parameter = _count_parameter(factory)
    if parameter is None:
        loader = factory()
    elif parameter.kind is parameter.POSITIONAL_ONLY:
        loader = factory(setting.workers)
    else:
        loader = factory(**{parameter.name: setting.workers})
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise StokerError(f"expected the function to return a loader, but got {type(loader).__name__}.")
    if (flags := sys.modules.get("absl.flags")) is not None:
        flags.FLAGS.mark_as_parsed()  # Grain reads them as it starts workers, which fails unless absl.app has run.
    return _configure(loader, setting.workers if parameter is None else None, setting.threads)


def kind_of(loader: object) -> Kind:
    """Go by the classes' modules, so that no framework is imported for the sake of asking."""
    classes = type(loader).__mro__
    packages = {cls.__module__.partition(".")[0] for cls in classes}
    if "torch" in packages and hasattr(loader, "num_workers"):
        return "stoker.torch" if "stoker" in packages else "torch"
    if "stoker" in packages and hasattr(loader, "workers"):
        return "stoker"
    is_grain = any(cls.__name__ == "DataLoader" and "grain" in cls.__module__.split(".") for cls in classes)
    return "grain" if is_grain else "other"


def streams_per_worker(loader: Any) -> bool:
    """Whether each worker iterates over the dataset by itself, so that another count gives other batches."""
    if kind_of(loader) not in ("torch", "stoker.torch"):
        return False
    return not is_stream(loader.dataset) and isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)


def keep_off_the_gpu(loader: Any) -> bool:
    """Turn off pinning and copies to a device, which a forked trial cannot do. True if either was on."""
    pins = bool(getattr(loader, "pin_memory", False))
    device = getattr(loader, "device", None) if kind_of(loader) in ("stoker", "stoker.torch") else None
    copies = device is not None and str(device) != "cpu"
    if pins:
        loader.pin_memory = False
    if copies:  # The graph drop-ins need a device of torch's.
        loader.device = sys.modules["torch"].device("cpu") if type(device).__module__ == "torch" else None
    return pins or copies


def arguments_to_paste(kind: Kind, setting: Setting) -> str:
    line, threads = f"{_COUNT_NAME_OF.get(kind, 'workers')}={setting.workers}", setting.threads
    if threads is None or (threads == 1 and kind == "torch"):
        return line
    if kind == "torch":
        return f"{line}, worker_init_fn=lambda _: torch.set_num_threads({threads})"
    if kind == "grain":
        return f"{line}, read_options=grain.ReadOptions(num_threads={threads})"
    return f"{line}, threads_per_worker={threads}"


def describe(error: BaseException) -> str:
    """The error with its traceback, less the frames of this command and of the import system."""
    here = os.path.dirname(os.path.dirname(__file__)), os.path.dirname(importlib.__file__), "<frozen"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(here)]
    return "".join(traceback.format_list(frames) + traceback.format_exception_only(error)).rstrip()


def _import(source: str) -> Any:
    path = Path(source).absolute() if source.endswith(".py") else None
    if path is not None and not path.is_file():
        raise StokerError(f"there is no file {source}.")
    # A file is imported by name, so that spawned workers can import it too.
    directory, name = (str(path.parent), path.stem) if path else (os.getcwd(), source)
    if directory not in sys.path:
        sys.path.insert(0, directory)
    arguments, sys.argv = sys.argv, [source]  # A script may parse its arguments as it is imported.
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise StokerError(f"cannot import {name}: no such module in {directory} or on the path.") from None
        raise StokerError(f"importing {source} failed:\n{describe(error)}") from None
    finally:
        sys.argv = arguments
    if path and Path(getattr(module, "__file__", None) or "").resolve() != path.resolve():
        raise StokerError(f"{source} has the name of another module, {name!r}. Rename the file.")
    return module


def _count_parameter(factory: Callable[..., Any]) -> inspect.Parameter | None:
    """The one required parameter, or else an optional one that is named like a worker count."""
    parameters = inspect.signature(factory).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    named = [p for p in parameters if p.name in _COUNT_NAMES]
    if len(required) > 1 or (required and named and required[0] not in named):
        names = ", ".join(p.name for p in required)
        raise StokerError(f"the function must take a worker count or nothing, but it requires: {names}.")
    return next(iter(required + named), None)


def _configure(loader: Any, workers: int | None, threads: int | None) -> Any:
    kind = kind_of(loader)
    if workers is None and threads is None:
        return loader
    if kind == "grain":
        return _rebuild_grain(loader, workers, threads)
    if kind == "other":
        cure = "Leave out --threads" if workers is None else "Give the function a worker count as its argument"
        what = "threads" if workers is None else "workers"
        raise StokerError(f"cannot set the {what} of a {type(loader).__name__}. {cure}.")
    if workers is not None:
        count, before = workers, getattr(loader, "num_workers", None)
        if kind == "torch" and (carried := getattr(before, "options", None)) is not None:
            # A plain number in place of stoker.torch.workers() would take the loader off the engine.
            count = type(loader.num_workers)(dataclasses.replace(carried, workers=workers))
        setattr(loader, _COUNT_NAME_OF.get(kind, "workers"), count)
        if kind == "torch":  # It insists that these agree with the count.
            loader.prefetch_factor = (loader.prefetch_factor or 2) if workers else None
            loader.timeout = loader.timeout if workers else 0
    if threads is not None and kind != "torch":
        loader.threads_per_worker = threads
    elif threads is not None and threads > 1:
        loader.worker_init_fn = functools.partial(_set_threads, loader.worker_init_fn, threads)
    return loader


def _set_threads(worker_init_fn: Callable[[int], None] | None, threads: int, worker: int) -> None:
    if worker_init_fn is not None:
        worker_init_fn(worker)
    sys.modules["torch"].set_num_threads(threads)


def _rebuild_grain(loader: Any, workers: int | None, threads: int | None) -> Any:
    try:
        from stoker.grain import internals

        options, arguments = loader.multiprocessing_options, internals.arguments_of(loader)
    except (AttributeError, ImportError):
        raise StokerError(
            "cannot rebuild this Grain loader. Give the function a worker count as its argument, "
            "and leave out --threads."
        ) from None
    reading = arguments.pop("read_options")
    if hasattr(loader, "on_error"):  # The drop-in.
        arguments |= {name: getattr(loader, name) for name in NAMES if name != "workers"}
    return type(loader)(
        **arguments,
        worker_count=options.num_workers if workers is None else workers,
        worker_buffer_size=options.per_worker_buffer_size,
        read_options=reading if threads is None else dataclasses.replace(reading, num_threads=threads),
    )
