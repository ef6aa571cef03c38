"""Gather what a report needs while a loader runs. A batch costs one entry in a ring; a few get a closer look."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from stoker.engine.counters import Counters
from stoker.engine.gauge import Gauge
from stoker.explain import contents, machine, probes, samplers
from stoker.explain.history import Course, History, Moment
from stoker.explain.processes import ProcessMonitor
from stoker.explain.subject import Subject, Workers
from stoker.system import load

_CALLS_KEPT = 2048
_SHORT_RUN_SECONDS = 0.1
"""During a run's first moments, neither the machine nor the workers are read."""
_FED_SECONDS = 3.0
"""The pause between readings while the trainer never waits: each one delays it, and little is changing."""

Soon = Callable[[Callable[[], None]], None]


class Observer:
    def __init__(self, counters: Counters, gauge: Gauge[Any]) -> None:
        self.counters = counters
        self.subject = Subject()
        self.epoch_boundaries = 0
        """How often an epoch has begun or ended."""
        self.monitor = ProcessMonitor(gauge)
        self.passes = samplers.SamplerPasses()
        self.kept = probes.KeptBatches()
        self.padding = probes.Padding()
        self.repeats = probes.RepeatedStreams(0)
        self.history = History()
        self.memory_room: int | None = None
        self.pressure: machine.Pressure | None = None
        """Read at the start of loading, like ``own_usage`` and ``thread_times``."""
        self.own_usage = self.latest_usage = load.Usage()
        self.thread_times = (0.0, 0.0)
        self._held: contents.Contents | None = None
        self._calls: deque[tuple[float, float]] = deque(maxlen=_CALLS_KEPT)
        self._first_of_epoch = 1
        self._next_batch = 2
        self._next_time = self._waited = self._measured = 0.0

    def begin(self, subject: Subject) -> None:
        """An epoch starts. Nothing is read here: its first batch is being waited for."""
        self.subject, self._held, now = subject, None, perf_counter()
        self.epoch_boundaries += 1
        self.passes.begin(subject.sampler, subject.shuffled, self.counters.batches, resumed=subject.resumed)
        if not self.history.moments:
            self.history.add(Moment(now, 0, 0, 0.0, 0.0, 0.0, 0, 0))
            self._measured = now
        if self.repeats.wants_more or subject.streams != self.repeats.streams:
            self.repeats = probes.RepeatedStreams(subject.streams)
        self._next_time = 0.0 if self.repeats.wants_more else max(self._next_time, now + self.history.interval)
        self._first_of_epoch = self.counters.batches + 1
        if self.passes.may_repeat or self.counters.generator_states:
            self._next_batch = min(self._next_batch, self._first_of_epoch + 1)

    def delivered(self, asked_at: float) -> bool:
        """Whether ``look`` is due."""
        now = perf_counter()
        self._calls.append((asked_at, now))
        return now >= self._next_time or self.counters.batches >= self._next_batch

    def look(self, workers: Workers, batch: Any, *, ending: bool = False, soon: Soon = lambda read: read()) -> None:
        """``soon`` gets the slow readings, to make them now or while the trainer steps."""
        number = self.counters.batches
        with contextlib.suppress(Exception):  # Whatever is odd about a batch, the consumer must get it.
            if self.repeats.wants_more and batch is not None:
                self.repeats.add(probes.leaves_of(batch))
        if number == self._first_of_epoch and not ending:
            return
        probing = number >= self._next_batch
        if probing:
            self._next_batch = number + 2 + number // 2
            with contextlib.suppress(Exception):
                leaves = probes.leaves_of(batch)
                if not self.subject.collected and (workers.processes or self.subject.fresh_batches):
                    self.kept.add(number, leaves)
                self.padding.add(leaves)
        if ending:
            self.epoch_boundaries += 1
            self.monitor.look(workers, ending=True)
        if probing or perf_counter() >= self._measured + self.history.interval:
            self._measured, read = perf_counter(), functools.partial(self._measure, workers, threading.get_native_id())
            read() if ending else soon(read)
        fed, self._waited = self.counters.waited == self._waited, self.counters.waited
        pause = max(self.history.interval, _FED_SECONDS if fed else 0.0)
        self._next_time = 0.0 if self.repeats.wants_more else self._measured + pause

    def _measure(self, workers: Workers, trainer_thread: int) -> None:
        usage, self.memory_room = load.usage(os.getpid()), workers.memory_room
        self.latest_usage = usage
        if not self.own_usage.resident:
            self.own_usage, self.thread_times = usage, load.thread_times(f"/proc/self/task/{trainer_thread}")
        if perf_counter() > self.history.moments[0].time + _SHORT_RUN_SECONDS:
            self.pressure = self.pressure or machine.Pressure.read()
            self.monitor.look(workers, ending=False)
        in_workers = len(workers.processes) * self.monitor.gauge.mean
        self.history.add(Moment(perf_counter(), *self._totals(workers.size), usage.resident, in_workers))

    def _totals(self, workers: int) -> tuple[int, int, float, float, float]:
        return self.counters.batches, workers, self.counters.wall, self.counters.cpu, self.counters.runqueue

    @property
    def held(self) -> contents.Contents:
        if self._held is None:
            self._held = contents.inspect(self.subject)
        return self._held

    def course(self) -> Course:
        counters, moments, calls = self.counters, list(self.history.moments), list(self._calls)
        if moments and calls and calls[-1][1] > moments[-1].time:
            moments.append(Moment(calls[-1][1], *self._totals(moments[-1].workers), *moments[-1][-2:]))
        began, now = moments[0].time if moments else 0.0, perf_counter()
        # A task on another machine has another clock.
        tasks = [task for task in list(counters.recent) if began <= task.started <= now]
        return Course(moments, tasks, calls, list(counters.events))
