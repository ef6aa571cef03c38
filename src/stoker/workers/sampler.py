"""Sample the stack of the thread that runs a task, from a thread that lasts as long as that task.

There is no signal or timer, so no call of the user's is interrupted, and between tasks nothing is left running.
"""

from __future__ import annotations

import _thread
import contextlib
import gc
import os
import random
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, ParamSpec, TypeVar

from stoker.system import bystanders, limits, load
from stoker.workers.frames import ASLEEP, Stack, stack_of

_TIME_SHARE = 0.005
_LEAST_TIME_SHARE = 0.001
"""For tasks too quick for a look, which are watched only in case they become slower."""
_FEW_WORKERS = 8
_QUICK_SECONDS = 0.0003
_ALLOWANCE_SECONDS = 0.005
"""Spent at once, so that a short run has a profile too."""
_LOOKS_A_TASK, _LOOKS_A_LONG_TASK = 8, 50
_SHORTEST_GAP, _LONG_GAP = 0.001, 0.025
_MEMORY = 0.75
_SWITCH_SECONDS = 0.0002
"""How long a look waits for the GIL. With Python's 5 ms, the time would count for the next call that releases it."""
_CONTESTED_LOOKS = 3
_ALL_SIGNALS = tuple(map(int, signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS}))
"""But for faults, which would kill the process without a word if they were blocked."""

P = ParamSpec("P")
T = TypeVar("T")

_random = random.Random()
_shortening = _thread.allocate_lock()
_watches: set[_Watch] = set()


class Profile(NamedTuple):
    seconds: dict[Stack, float]
    """Estimated for this task and those before it that were not sampled."""
    looks: int
    blocked: float
    """The seconds among them in which the thread neither ran nor waited for a core, by the kernel's clocks."""


class Sampler:
    """Chooses the tasks to sample, so that the cost stays a small share of their time.

    That share of hundreds of waiting workers would fill a core, so a worker gets less the further it is past the cores.
    """

    def __init__(self, worker: int = 0) -> None:
        self._tasks = self._stride = 0
        self._deadline = 0.0
        self._crowding = max(1.0, worker / limits.usable_workers()) if worker > _FEW_WORKERS else 1.0
        self._allowance = _ALLOWANCE_SECONDS
        self._wall = self._cost = self._weight = 0.0
        """Sums over the sampled tasks, in which older ones fade."""

    def is_due(self, now: float) -> bool:
        """Ask once for each task."""
        self._tasks += 1
        return self._tasks >= self._stride or now >= self._deadline

    def around(self, task: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> tuple[T, Profile | None]:
        tasks, self._tasks = self._tasks, 0
        began, watch = time.perf_counter(), _Watch(id(sys._getframe()), self._wall / (self._weight or 1.0))
        try:
            watch.start()
            started, awake = time.perf_counter(), _awake_seconds()
            result = task(*arguments, **keywords)
            awake, wall = _awake_seconds() - awake, time.perf_counter() - started
        finally:
            watch.stop()
        # What starting and stopping took beyond that was a wait for a core, which others put to use.
        self._plan(wall, (watch.cpu + min(time.perf_counter() - began - wall, _SWITCH_SECONDS)) * self._crowding)
        seconds = {stack: each * tasks for stack, each in watch.seconds.items()}
        blocked = max(0.0, 1 - awake / wall) * sum(seconds.values())
        return result, Profile(seconds, watch.looks, blocked) if seconds else None

    def _plan(self, wall: float, cost: float) -> None:
        """The pauses are random, or they might fall in step with slow tasks that come at regular intervals."""
        self._wall, self._cost = self._wall * _MEMORY + wall, self._cost * _MEMORY + cost
        self._weight = self._weight * _MEMORY + 1
        self._allowance -= cost
        self._deadline = time.perf_counter() + _random.uniform(0.5, 1.5) * self._cost / self._weight / _LEAST_TIME_SHARE
        if self._wall < _QUICK_SECONDS * self._weight:
            self._stride = sys.maxsize
        elif self._allowance > 0 and wall >= _QUICK_SECONDS:
            self._stride = 1
        else:
            self._stride = round(_random.uniform(0.5, 1.5) * self._cost / (_TIME_SHARE * self._wall))


class _Watch:
    """One task's sampling thread. ``threading`` does not know of it, so its counts and hooks stay the user's."""

    def __init__(self, root: int, expected: float) -> None:
        self.seconds: dict[Stack, float] = {}
        self.looks = 0
        self.cpu = 0.0
        self._root, self._expected, self._target = root, expected, _thread.get_ident()
        self._native_target = _thread.get_native_id()
        self._begun, self._stopped, self._ended = _held_lock(), _held_lock(), _held_lock()
        self._interval: float | None = None
        """The user's switch interval, while this watch has it shortened."""
        self._others: object = None
        self._contested = 0
        self._clock = time.pthread_getcpuclockid(self._target) if sys.platform == "linux" else time.CLOCK_MONOTONIC
        self._last: tuple[Stack | None, float, bool] = (None, 0.0, False)

    def start(self) -> None:
        if sys.is_finalizing():
            return  # A new thread would never get to run.
        try:
            _thread.start_new_thread(self._run, ())
        except RuntimeError:  # The limit on threads is reached.
            return
        _watches.add(self)
        self._begun.acquire()

    def stop(self) -> None:
        try:
            _watches.remove(self)
        except KeyError:
            return
        self._stopped.release()
        self._ended.acquire()

    def _run(self) -> None:
        try:
            with contextlib.suppress(Exception):  # Loading goes on without a profile.
                try:
                    bystanders.become()
                    signal.pthread_sigmask(signal.SIG_BLOCK, _ALL_SIGNALS)
                    self._shorten_switches()
                finally:
                    self._begun.release()
                self._look_until_stopped()
        finally:
            self._restore_switches()
            self.cpu = time.thread_time()
            self._ended.release()

    def _look_until_stopped(self) -> None:
        began = time.perf_counter()
        gap = self._gap(0.0)
        due = began + _random.random() * gap
        while not self._stopped.acquire(timeout=max(0.0, due - time.perf_counter())):
            # C code that keeps the GIL delays a look, which then counts for all that fell due meanwhile.
            seconds, now = 0.0, time.perf_counter()
            while due <= now:
                gap = self._gap(due - began)
                seconds, due = seconds + gap, due + gap * _random.uniform(0.5, 1.5)
            if seconds and not self._look(seconds):
                return

    def _gap(self, elapsed: float) -> float:
        longest = max(_LONG_GAP, elapsed / _LOOKS_A_LONG_TASK)
        return min(longest, max(_SHORTEST_GAP, max(self._expected, elapsed) / _LOOKS_A_TASK))

    def _look(self, seconds: float) -> bool:
        with _no_collections():
            frames = sys._current_frames()
            del frames[_thread.get_ident()]
            stack = stack_of(frames.pop(self._target, None), self._root)
            others = [(id(each), each.f_lasti) for each in frames.values()]
            frames.clear()  # Two watches that held each other's frames would keep every thread's locals in a cycle.
        if stack is None:
            return False
        if self in _watches:
            stack += (ASLEEP,) * self._is_asleep(stack)
            self.seconds[stack] = self.seconds.get(stack, 0.0) + seconds
            self.looks += 1
        before, self._others = self._others, others
        self._contested = 0 if before == self._others else self._contested + 1
        if self._contested >= _CONTESTED_LOOKS:
            self._restore_switches()  # Threads that compete for the GIL would pay for the quick switches.
        return True

    def _is_asleep(self, stack: Stack) -> bool:
        """A thread that has not moved is not asked about again: those reads would make a hung worker look busy."""
        (before, then, asleep), now = self._last, time.clock_gettime(self._clock)
        if stack != before or now - then > _SHORTEST_GAP:
            asleep = bystanders.is_asleep(self._native_target)
        self._last = (stack, now, asleep)
        return asleep

    def _shorten_switches(self) -> None:
        if sys.getswitchinterval() > _SWITCH_SECONDS and _shortening.acquire(blocking=False):
            self._interval = sys.getswitchinterval()
            _set_interval(_SWITCH_SECONDS)

    def _restore_switches(self) -> None:
        if self._interval is not None:
            if abs(sys.getswitchinterval() - _SWITCH_SECONDS) < 5e-7:  # Else the task has chosen its own.
                _set_interval(self._interval)
            self._interval = None
            _shortening.release()


def _held_lock() -> _thread.LockType:
    lock = _thread.allocate_lock()
    lock.acquire()
    return lock


def _awake_seconds() -> float:
    return time.thread_time() + load.thread_times()[1]


def _set_interval(seconds: float) -> None:
    sys.setswitchinterval(seconds + 5e-7)  # It is rounded down to microseconds.


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """Python 3.11 may collect while it makes the object for another thread's frame.

    That can deadlock, or let the other thread free the frame meanwhile.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _stop_all() -> None:
    """A child must inherit neither a short switch interval nor a thread to wait for."""
    for watch in list(_watches):
        watch.stop()


def _in_child() -> None:
    for watch in list(_watches):  # Another thread began these during the fork.
        watch._restore_switches()
    _watches.clear()


os.register_at_fork(before=_stop_all, after_in_child=_in_child)
