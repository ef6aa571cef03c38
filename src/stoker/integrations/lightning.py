"""Save and resume a loader as Lightning's training loop means it. Every private name of Lightning's is here.

Lightning tells a loader nothing but to save and load its state, and a callback would have to be added to the user's
``Trainer``. So its loop is looked for on the whole call stack. It differs from a plain loop:

- It reads as many batches as it counts for an epoch, and never meets ``StopIteration``.
- If it has no count, it takes one batch more than it has trained on.
- It does not load the loaders' states from a checkpoint that was taken between epochs.
- When it resumes it calls ``iter()`` before ``set_epoch``, and may drop that iterator unread.
"""

from __future__ import annotations

import contextlib
import importlib
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from types import FrameType
from typing import Any, Literal

from stoker.engine.random import generators
from stoker.errors import StateError

_LOOP_MODULES = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FABRIC_MODULES = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")

View = Literal["as it is", "one back", "finished"]
"""How a trainer wants an epoch's progress saved."""


def is_trainer(value: Any) -> bool:
    return any(isinstance(value, getattr(sys.modules.get(name), "Trainer", ())) for name in _PACKAGES)


def training_loaders(trainer: Any) -> list[Any]:
    """Those of the latest ``fit()`` in this process."""
    return list(getattr(trainer.fit_loop._combined_loader, "flattened", ()))


def callback_classes() -> tuple[type, ...]:
    """Of those of Lightning's two packages that the program uses."""
    used = [name for name in _PACKAGES if name in sys.modules]
    names = used or [next((name for name in _PACKAGES if find_spec(name.partition(".")[0])), _PACKAGES[0])]
    return tuple(importlib.import_module(name).Callback for name in names)


def loader_states(checkpoint: dict[str, Any]) -> list[Any]:
    """The checkpoint's own list of the training loaders' states."""
    states: list[Any] = checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", [])
    return states


def unwrapped(loader: Any) -> Any:
    """The loader inside Fabric's wrapper. Anything else comes back as it is."""
    return getattr(loader, "_dataloader", loader) if type(loader).__module__ in _FABRIC_MODULES else loader


def view_of(loader: Any) -> View | None:
    """None unless it is Lightning's checkpointing that asks for the state."""
    if (loop := _loop_in("on_save_checkpoint", loader)) is None:
        return None
    steps = loop.epoch_loop.batch_progress.current
    if steps.processed >= loop.max_batches:
        return "finished"
    # It also trains again on a batch whose step was interrupted.
    return "one back" if loop.max_batches == math.inf or steps.ready > steps.processed else "as it is"


def is_sanity_checking() -> bool:
    """Whether the caller runs inside the validation with which ``fit()`` begins."""
    return any(is_trainer(frame.f_locals.get("self")) for frame in _calls_of("_run_sanity_check"))


def is_its_seeding(worker_init_fn: Any) -> bool:
    """``seed_everything(workers=True)`` gives every loader this function, also one that has no workers."""
    return getattr(getattr(worker_init_fn, "func", worker_init_fn), "__name__", "") == "pl_worker_init_function"


def save_generators() -> dict[str, Any]:
    """torch's loader draws later epochs from the global generators, which Lightning leaves out of its checkpoints."""
    states = generators.encode(generators.save(generators.global_generators()))
    return {"seed": str(sys.modules["torch"].initial_seed()), "generators": states}


def restore_generators(saved: dict[str, Any], *, same_rank: bool) -> None:
    """Every rank gets the state of rank 0, and ranks that were seeded apart must stay so."""
    if _loop_in("setup_data") is not None and (same_rank or saved["seed"] == str(sys.modules["torch"].initial_seed())):
        generators.restore(generators.global_generators(), generators.decode(saved["generators"]))


def iterate(loader: Any, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """``start()``, put off until the first batch if Lightning is resuming from a checkpoint."""
    loop = _loop_in("setup_data", loader)
    if loop is None or loop.trainer.ckpt_path is None:
        return start()
    _load_states_left_out(loop)
    return _Deferred(loader, start, loop)


class _Deferred:
    def __init__(self, loader: Any, start: Callable[[], Iterator[Any]], loop: Any) -> None:
        self._loader = loader
        self._loop = loop
        self._start = start
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> _Deferred:
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            # Under max_steps it asks an epoch that was complete for one more batch, and then begins the next.
            loop = self._loop
            alone = len(loop._combined_loader.flattened) == 1  # It would restart one of several at once.
            if alone and loop.epoch_loop.batch_progress.current.ready >= loop.max_batches:
                raise StopIteration
            self._batches = self._start()
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)


def _load_states_left_out(loop: Any) -> None:
    """Without them the run would go on with the order and the seeds of epoch 0."""
    states, loop._combined_loader_states_to_load = getattr(loop, "_combined_loader_states_to_load", []), []
    stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "load_state_dict")]
    for loader, state in zip(stateful, states, strict=False):
        if isinstance(state, dict) and "stoker_state" in state and state["loader"]["finished"]:
            with contextlib.suppress(StateError):  # Between epochs, Lightning lets a run change its data.
                loader.load_state_dict(state)


def _loop_in(method: str, loader: Any = None) -> Any:
    """The fit loop whose ``method`` is running, provided that it trains on ``loader`` if one is given."""
    if _LOOP_MODULES[0] not in sys.modules and _LOOP_MODULES[1] not in sys.modules:
        return None
    for frame in _calls_of(method):
        if frame.f_globals.get("__name__") in _LOOP_MODULES:
            loop = frame.f_locals["self"]
            loaders = getattr(loop._combined_loader, "flattened", ())
            return loop if loader is None or any(each is loader for each in loaders) else None
    return None


def _calls_of(function: str) -> list[FrameType]:
    """Those on this thread's stack, innermost first."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == function]
