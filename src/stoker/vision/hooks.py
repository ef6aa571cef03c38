"""Stand in for torchvision's ``Compose`` and its folder datasets' opening, while a batch loads.

The hooks are on torchvision's classes, so they find a chain wherever a program keeps it and change none of its objects.
They act only on a thread that is loading.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from stoker.common.patches import Patches
from stoker.system import forks
from stoker.vision import known

if TYPE_CHECKING:
    from stoker.vision.chains import Chains

T = TypeVar("T")
Hook = tuple[Any, str, Callable[..., Any]]

_V1, _V2, _FOLDER = "torchvision.transforms", "torchvision.transforms.v2", "torchvision.datasets.folder"
_LOOKS, _LOOK_AGAIN = 4, 32
"""While nothing has been replaced, only the first batches and one in so many pay for the hooks."""


class _Loading(threading.local):
    replacement: Replacement | None = None


_loading, _ABSENT = _Loading(), object()


class Replacement:
    """One worker's replacement of torchvision's steps: it installs the hooks around each batch."""

    def __init__(self) -> None:
        self.steps: dict[str, str] = {}
        """For each step that was met, why it is not replaced, or nothing if it is."""
        self._batches = 0
        self._chains: Chains | None = None
        self._is_missing = False

    def run(self, load: Callable[..., T], *arguments: Any) -> T:
        if _V1 not in sys.modules or self._is_missing:
            return load(*arguments)
        self._batches += 1
        chains, looks = self._chains, self._batches <= _LOOKS or not self._batches % _LOOK_AGAIN
        if (chains and chains.is_off) or not (looks or (chains and chains.has_replaced)):
            return load(*arguments)
        outer, _loading.replacement = _loading.replacement, self
        try:
            with _installed:
                return load(*arguments)
        finally:
            _loading.replacement = outer

    def chains(self, steps: Sequence[Any]) -> Chains | None:
        """Imported at the first step that it knows, so that other programs do not pay for it."""
        if self._chains is None and steps and not any(map(known.kind_of, known.flattened(steps))):
            self.steps.update((known.name_of(step), known.why_unknown(step)) for step in known.flattened(steps))
            return None
        if self._chains is None and not self._is_missing:
            try:
                with forks.held_back:
                    from stoker.vision import chains, functional

                _installed.add(functional.hooks)
                self._chains = chains.Chains(self.steps)
            except Exception as error:  # Another release of torchvision may lack any of its private names.
                self._is_missing = True
                missing = isinstance(error, ImportError) and "torchvision" not in str(error)
                self.steps["Compose"] = (
                    f"{'it needs stoker[images]' if missing else 'the kernels do not load'}: {error.__cause__ or error}"
                )
        return None if self._chains is None or self._chains.is_off or self._chains.is_in_run else self._chains


def _chains(steps: Sequence[Any] = ()) -> Chains | None:
    return _loading.replacement and _loading.replacement.chains(steps)  # type: ignore[return-value]


def _field(owner: Any, name: str) -> Any:
    """A property is the user's code, and must run as often as under torchvision."""
    return _ABSENT if hasattr(type(owner), name) else vars(owner).get(name, _ABSENT)


def _compose(original: Callable[..., Any], self: Any, *inputs: Any, **named: Any) -> Any:
    # v2 refuses a chain without steps, and takes boxes and masks along.
    steps = _field(self, "transforms")
    if len(inputs) == 1 and not named and known.is_list(steps) and steps and (chains := _chains(steps)):
        return chains.apply(steps, inputs[0])
    return original(self, *inputs, **named)


def _sample(original: Callable[..., Any], self: Any, index: Any) -> Any:
    folder, loader, transform = sys.modules[_FOLDER], _field(self, "loader"), _field(self, "transform")
    by_pillow = loader in (folder.default_loader, folder.pil_loader) and _opens_with_pillow(loader, folder.pil_loader)
    if not by_pillow or transform is _ABSENT or (chains := _chains()) is None:
        return original(self, index)
    steps = [] if transform is None else [transform]
    return original(_Folder(self, functools.partial(chains.apply, steps, loader=loader)), index)


def _mix(original: Callable[..., Any], self: Any, inpt: Any, params: dict[str, Any]) -> Any:
    call = functools.partial(original, self, inpt, params)
    is_own = type(self) is sys.modules[_V2].MixUp and inpt is not params.get("labels")
    return chains.mix(inpt, params, call) if is_own and (chains := _chains()) else call()


def _opens_with_pillow(*loaders: Any) -> bool:
    return (
        set(map(known.package_of, loaders)) == {"torchvision"}
        and sys.modules["torchvision"].get_image_backend() == "PIL"
    )


class _Folder:
    """A folder dataset whose transform does the opening too."""

    def __init__(self, dataset: Any, transform: Callable[[Any], Any]) -> None:
        self._dataset, self.transform = dataset, transform

    def loader(self, path: Any) -> Any:
        return path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)


def _hooks() -> Iterator[Hook]:
    modules = sys.modules
    for module, owner, name, around in (
        (_V1, "Compose", "__call__", _compose),
        (_V2, "Compose", "forward", _compose),
        (_V2, "MixUp", "transform", _mix),
        (_FOLDER, "DatasetFolder", "__getitem__", _sample),
    ):
        if hasattr(modules.get(module), owner):
            yield getattr(modules[module], owner), name, around


@functools.lru_cache(256)
def _wrapper(original: Any, around: Callable[..., Any]) -> Callable[..., Any] | None:
    if known.package_of(original) != "torchvision" or hasattr(original, "stands_in_for"):
        return None

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    # The second is what torch.jit.script compiles.
    vars(wrapper).update(stands_in_for=original, __prepare_scriptable__=lambda: original)
    return wrapper


class _Installed:
    """The hooks are in place as long as any thread is loading."""

    def __init__(self) -> None:
        self._sources: set[Callable[[], Iterator[Hook]]] = {_hooks}
        self._patches, self._users, self._lock = Patches(), 0, threading.RLock()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def add(self, hooks: Callable[[], Iterator[Hook]]) -> None:
        with self._lock:
            for owner, name, around in hooks():
                if wrapper := _wrapper(vars(owner).get(name), around):
                    self._patches.set(owner, name, wrapper)
            self._sources.add(hooks)

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                for hooks in self._sources:
                    self.add(hooks)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._patches.close()


_installed = _Installed()
