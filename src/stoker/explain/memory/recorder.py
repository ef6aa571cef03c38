"""The one recorder of a process: it cuts time into intervals at each line, and hands them to the open accounts."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from stoker.common.patches import Patches
from stoker.explain.memory import variables
from stoker.explain.memory.account import Account
from stoker.explain.memory.jax_arrays import JaxArrays
from stoker.explain.memory.ledger import ArrayLedger
from stoker.explain.memory.meter import Meter, TimeBudget
from stoker.explain.memory.pretend.card import Card
from stoker.explain.memory.source import Line
from stoker.explain.memory.tracer import Scope, Tracer
from stoker.system.imports import when_imported

_SLOW_LINE = 1e-3
_FIRST_RUNS = 3
_NUMPY_HINT = 1 << 18


class Recorder:
    current: Recorder | None = None

    def __init__(self, main: str, capacity: int | None) -> None:
        self.ledger = ArrayLedger(None if capacity is None else Card(capacity))
        self.thread = threading.current_thread()
        self.accounts: list[Account] = []
        self.meter = Meter(self.ledger)
        self.jax = JaxArrays(self.ledger)
        self.patches = Patches()
        self._ops: Any = None
        self._before_line: Callable[[str], None] | None = None
        self._tracer = Tracer(main, self.ledger, self.accounts, self._move)
        self._budget = TimeBudget(0.02, 0.05)
        self._since = time.perf_counter()

    def start(self, frame: FrameType | None) -> None:
        Recorder.current = self
        self._on_import("torch", self._follow_torch)
        self._on_import("dgl", self._follow_dgl)
        self._on_import("jax", lambda: self.jax.count_copies(self.patches))
        self._tracer.start(frame)

    def stop(self) -> None:
        Recorder.current = None
        self._tracer.stop()
        self.patches.close()
        self.meter.close()
        self.ledger.blocks.clear()

    def _move(self, line: Line, scope: Scope) -> None:
        """Reading the system takes longer than a quick line does, so such lines are read within a budget."""
        now, ledger = time.perf_counter(), self.ledger
        fresh = now - self._since > _SLOW_LINE or ledger.line.runs <= _FIRST_RUNS or now > self._budget.due
        if fresh or ledger.changed or ledger.dead:
            self.cut(scope.variables, fresh=fresh)
            if fresh:
                self._budget.spend(now)
            now = time.perf_counter()
        self._since = now
        ledger.line = line
        if self._before_line is not None:
            self._before_line(line.code)
        ledger.serial_at_line, ledger.lines_run = ledger.serial, ledger.lines_run + 1

    def cut(self, look_up: Callable[[Any], dict[str, Any]] | None, *, fresh: bool = True, exact: bool = False) -> None:
        ledger, line = self.ledger, self.ledger.line
        with ledger.lock:
            ledger.settle()
            if fresh:
                self.jax.poll()
            grew = fresh and self.meter.read_host() > _NUMPY_HINT
            if look_up is not None and (grew or (ledger.changed and line.scans < _FIRST_RUNS)):
                line.scans += 1
                variables.name_arrays(look_up(line.names), ledger, adopt=grew)
            done = self.meter.read(fresh=fresh, exact=exact)
        for account in self.accounts:
            account.add(done)

    def _on_import(self, name: str, action: Callable[[], None]) -> None:
        if sys.modules.get(name, name) is not None:
            when_imported(name, lambda _: action() if Recorder.current is self else None)

    def _follow_torch(self) -> None:
        from stoker.explain.memory.torch_ops import Ops

        if self.ledger.card is None:
            self._ops = Ops(self.ledger)
        else:
            from stoker.explain.memory.pretend import cuda, parallel, tensors
            from stoker.explain.memory.pretend.device_numbers import NumberedDevices
            from stoker.explain.memory.pretend.ops import PretendOps

            self._ops = PretendOps(self.ledger)
            tensors.install(self._ops, self.patches)
            cuda.install(self.ledger, self.ledger.card, self.patches)
            parallel.install(self.patches)
            self._before_line = NumberedDevices().follow
            self.patches.callback(self._before_line, "")
        self._ops.install(self.patches)

    def _follow_dgl(self) -> None:
        if "dgl.backend.pytorch.tensor" in sys.modules:
            from stoker.explain.memory import dgl_graphs

            dgl_graphs.install(self.ledger, self.patches)

    @classmethod
    def _after_fork(cls) -> None:
        """A child runs at full speed, unwatched. A pretended GPU goes on answering there."""
        if (recorder := cls.current) is not None:
            cls.current = None
            recorder._tracer.stop()
            recorder.ledger.lock = threading.RLock()
            if recorder._ops is not None:
                recorder._ops.retire()


os.register_at_fork(after_in_child=Recorder._after_fork)
