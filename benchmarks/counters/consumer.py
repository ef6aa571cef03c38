"""The LMDB loop with stoker's measuring code as it is, taken out, or timed."""

import multiprocessing
import os
import time
import types
from collections.abc import Callable
from typing import Any

from benchmarks.harness import cores
from benchmarks.loaders.consumers import Stream
from benchmarks.loaders.contenders import Setting
from benchmarks.loaders.workloads import Workload
from stoker.engine import run
from stoker.engine.counters import Counters
from stoker.engine.gauge import Gauge
from stoker.engine.pool import Clock
from stoker.engine.worker import loop as worker
from stoker.engine.worker import runner, step
from stoker.explain.observer import Observer
from stoker.system.proc import RunQueueClock

SLOTS = 1024


class Loop(Stream):
    def __init__(self, mode: str, workload: Workload) -> None:
        super().__init__("stoker", workload)
        self.spent = multiprocessing.RawArray("d", SLOTS)
        worker.time = types.SimpleNamespace(**vars(time))
        if mode == "off":
            self._take_out()
        elif mode == "timed":
            self._time()
        self.start(Setting(cores()))

    def _take_out(self) -> None:
        Counters.add = _what_pacing_needs
        Observer.delivered = lambda *_: False
        Gauge.look = lambda *_, **__: []
        RunQueueClock.read = lambda _: 0.0
        step.perf_counter = worker.time.process_time = float

    def _time(self) -> None:
        """The stopwatch's own cost is counted in, so the sum errs on the high side."""
        methods = [(Counters, "add"), (Observer, "delivered"), (Observer, "look"), (Gauge, "look")]
        runner.time = worker.time
        clocks = [(owner, "perf_counter") for owner in (step, run, worker.time)]
        for owner, name in [*methods, *clocks, (RunQueueClock, "read"), (worker.time, "process_time")]:
            setattr(owner, name, self._timed(getattr(owner, name)))
        Clock.now = staticmethod(self._timed(time.perf_counter))

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            began = time.thread_time()
            result = function(*arguments, **keywords)
            self.spent[os.getpid() % SLOTS] += time.thread_time() - began
            return result

        return timed

    def share(self, seconds: float) -> float:
        """The CPU time of all measuring code, in the consumer and the workers, over that of all cores."""
        before, began = sum(self.spent), time.perf_counter()
        self.measure(seconds)
        return (sum(self.spent) - before) / (time.perf_counter() - began) / cores()


def _what_pacing_needs(counters: Counters, _indices: Any, outcome: Any) -> None:
    counters.tasks += 1
    counters.typical_wall = counters.last_wall = outcome.timing.wall
    counters.batch_bytes = outcome.size
