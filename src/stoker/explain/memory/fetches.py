"""Look away while a ``DataLoader`` loads a batch, once it has shown that it keeps to the host.

Loading runs a few tiny operators for each sample, and watching them would cost more than the training step.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from stoker.explain.memory.variables import arrays_in

if TYPE_CHECKING:
    from stoker.explain.memory.torch_ops import Ops

_WATCHED = 2


@dataclass
class _Habits:
    batches: int = 0
    uses_device: bool = False
    runs_users_lines: bool = False


class Fetches:
    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._paused: set[int] = set()

    def fetch(self, fetch: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        ops, ledger = self._ops, self._ops.ledger
        habits = vars(fetcher).setdefault("_stoker_habits", _Habits())
        habits.batches += 1
        if habits.batches > _WATCHED and not habits.uses_device and ops.active and ops.is_pushed():
            return self._unwatched(habits, lambda: fetch(fetcher, indices))
        events, lines = ledger.device_events, ledger.lines_run
        batch = fetch(fetcher, indices)
        habits.uses_device |= ledger.device_events != events
        habits.runs_users_lines |= ledger.lines_run != lines
        return batch

    def resume(self) -> bool:
        """Watch this thread again, if it was paused."""
        if threading.get_ident() not in self._paused:
            return False
        self._paused.remove(threading.get_ident())
        self._ops.push()
        return True

    def _unwatched(self, habits: _Habits, fetch: Callable[[], Any]) -> Any:
        tracer = None if habits.runs_users_lines else sys.gettrace()
        self._ops.pop()
        self._paused.add(threading.get_ident())
        if tracer is not None:
            sys.settrace(None)
        try:
            batch = fetch()
            for _, leaf in arrays_in({"batch": batch}):
                if isinstance(leaf, torch.Tensor):
                    self._ops.enter_batch(leaf)
            return batch
        finally:
            habits.uses_device = not self.resume()
            if tracer is not None:
                sys.settrace(tracer)
