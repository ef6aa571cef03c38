"""One epoch's tasks: drawn from the order, handed to whoever is free, and taken back in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from operator import attrgetter
from time import perf_counter, sleep

from stoker.engine.crew import Crew
from stoker.engine.pacing import Pacing
from stoker.engine.position import Position
from stoker.engine.task import Draw, Kind, Outcome, Task
from stoker.engine.watch import Watch
from stoker.errors import StokerError

TICK_SECONDS = 0.1
_FRESH_SECONDS = 0.0003
"""Results that were collected this recently are not worth another system call."""
_NAP_SECONDS = 0.001
"""Waking the consumer costs both sides a good part of a task quicker than this, so it lets several gather."""
_SUSPENDED_SECONDS = 1.0
"""A wait lasts one tick at most, so one this long means that the whole job was stopped."""
_NO_INDICES = Draw(None)


class Stream:
    """It runs on the consumer's thread and only while the consumer asks for a batch: there is no other thread.

    ``open`` holds every task that is drawn and undelivered, in order; ``_backlog`` those that no worker has.
    """

    def __init__(
        self,
        crew: Crew,
        pacing: Pacing,
        start: Position,
        draws: Iterator[Draw] | None,
        *,
        read_ahead: int,
        exact: bool,
        ordered: bool,
    ) -> None:
        """``draws`` is None for a streaming job. It is read ``read_ahead`` ahead if ``exact``, else at will."""
        self.crew = crew
        self.pacing = pacing
        self.read_ahead = read_ahead
        self.open: deque[Task] = deque()
        self.on_tick: Callable[[Stream], None] = lambda _: None
        self.stopping = False
        self._exact = exact
        self._ordered = ordered
        self._counters = crew.plan.counters
        self._timeout = crew.plan.options.timeout
        self._draws = draws
        self._drawing = True
        self._number = start.number
        self._delivered_ahead = start.ahead
        self._backlog: deque[Task] = deque()
        self._watch = Watch(crew)
        self._collected = self._waited_at_tick = 0.0
        self._next_tick = perf_counter() + TICK_SECONDS
        lanes = range(crew.brief.lanes or 0) if draws is None else range(0)
        self._turns = deque([*lanes[start.turn :], *lanes[: start.turn]])

    @property
    def exact(self) -> bool:
        return self._exact or self.crew.brief.lanes is not None

    @property
    def winding_down(self) -> bool:
        """Whether the last task has been handed out."""
        return not self._drawing and not self._backlog

    def start(self) -> None:
        if self.read_ahead:
            self._draw()  # A lazy sampler takes its seed now, as under torch.
        self.top_up()

    def take(self) -> Task | None:
        """The next finished task, or None at the end of the epoch."""
        tasks = self.open
        task = tasks.popleft() if tasks and tasks[0].outcome is not None else self._wait()
        if task is not None and task.lane is not None:
            assert task.outcome is not None
            if task.outcome.kind == Kind.END or task.outcome.fatal:
                self._end_lane(task.lane)
        return task

    def top_up(self) -> None:
        """Keep the workers busy while the consumer is away."""
        if self.exact:
            while len(self.open) < self.read_ahead and self._draw():
                pass
        now = perf_counter()
        if now - self._collected > _FRESH_SECONDS:
            self._collect(0.0)
        elif self.open and self.open[0].outcome is not None:
            return  # It will be back for that one in a moment, and one message can then carry several tasks.
        # A trainer that never waits loses all of a tick's time, and has little to gain from it.
        if now >= self._next_tick + (5 * TICK_SECONDS if self._counters.waited == self._waited_at_tick else 0.0):
            self._tick(waiting=False)
        self._dispatch(None)

    def drain(self) -> None:
        """Run what has been drawn and drop the results, for workers whose state depends on it."""
        self._drawing = False
        while self.take() is not None:
            pass

    def close(self) -> None:
        self._watch.close()
        self.open.clear()
        self._backlog.clear()

    def _draw(self) -> bool:
        if not self._drawing:
            return False
        if self._draws is None:
            if not self._turns:
                return False
            task = Task(self._number, _NO_INDICES, self._turns[0])
            self._turns.rotate(-1)
        elif (drawn := self._draw_indices(self._draws)) is None:
            return False
        else:
            task = drawn
        self._number += 1
        self.open.append(task)
        if task.outcome is None:
            self._backlog.append(task)
        return True

    def _draw_indices(self, draws: Iterator[Draw]) -> Task | None:
        started = perf_counter()
        try:
            task = Task(self._number, next(draws))
            if task.number in self._delivered_ahead:
                task.outcome = Outcome(Kind.EMPTY)
            return task
        except StopIteration:
            self._drawing = False
            return None
        except Exception as error:  # It belongs after the batches that were drawn before it.
            task = Task(self._number, _NO_INDICES)
            task.outcome = Outcome(Kind.FAILED, error)
            return task
        finally:
            self._counters.sampler += perf_counter() - started

    def _end_lane(self, lane: int) -> None:
        if lane in self._turns:
            self._turns.remove(lane)
        self.open = deque(task for task in self.open if task.lane != lane)
        self._backlog = deque(task for task in self._backlog if task.lane != lane)

    def _finished(self) -> Task | None:
        if self._ordered:
            return self.open.popleft() if self.open[0].outcome is not None else None
        task = next((task for task in self.open if task.outcome is not None), None)
        if task is not None:
            self.open.remove(task)
        return task

    def _wait(self) -> Task | None:
        started = now = perf_counter()
        while self.open or self._draw():
            if (task := self._finished()) is not None:
                return task
            if self.stopping:
                raise StokerError("The loader was closed while a batch was being waited for.")
            self._dispatch(now - started)
            head, before = self.open[0], perf_counter()
            if self.crew.size == 0 and self._backlog and self._backlog[0] is head:
                self.crew.run_inline(self._backlog.popleft())
            elif head.outcome is None:
                if self._counters.tasks and max(self._counters.typical_wall, now - started) < _NAP_SECONDS:
                    sleep(_NAP_SECONDS)
                self._collect(self._sleep_limit(now - started, before))
            last, now = now, perf_counter()
            self._counters.waited += now - before
            if self._timeout and now - last > _SUSPENDED_SECONDS:
                started += now - last
            if head.outcome is None and self._timeout and now - started >= self._timeout:
                self._expire(head, self._timeout)
            elif head.outcome is None and now >= self._next_tick:
                self._tick(waiting=True)
        return None

    def _sleep_limit(self, waited: float, now: float) -> float:
        limit = self._next_tick - now
        patience = self.pacing.patience(self._counters) - waited
        if 0 < patience < limit:
            limit = patience
        return max(0.001, min(limit, self._timeout - waited) if self._timeout else limit)

    def _expire(self, task: Task, seconds: float) -> None:
        if self._ordered or all(each.outcome is None for each in self.open):
            self._watch.expire(task, seconds)
            if task in self._backlog:
                self._backlog.remove(task)

    def _collect(self, timeout: float) -> None:
        pool = self.crew.pool
        if pool is not None:
            pool.collect(timeout)
            if pool.broken:
                self.crew.recover_template()
        self._collected = perf_counter()

    def _tick(self, *, waiting: bool) -> None:
        self._watch.check(waiting=waiting)
        self.on_tick(self)
        self._waited_at_tick = self._counters.waited
        self._next_tick = perf_counter() + TICK_SECONDS

    def _dispatch(self, waited: float | None) -> None:
        pool = self.crew.pool
        if pool is None:
            return
        if pool.orphans:
            wanted = set(self.open)
            orphans = [task for task in pool.orphans if task in wanted and task.outcome is None]
            self._backlog = deque(sorted([*orphans, *self._backlog], key=attrgetter("number")))
            pool.orphans.clear()
        if self.crew.size:
            depth, queue_limit = self.pacing.window(self.crew.size, self._counters, waited)
            backlog, tasks, at_will = self._backlog, self.open, not self.exact
            # The first task always goes, even if it alone is over the budget.
            while len(tasks) - len(backlog) < depth or (backlog and backlog[0] is tasks[0]):
                if not backlog and not (at_will and self._draw()):
                    break
                if backlog:
                    if not pool.offer(backlog[0], queue_limit):
                        break
                    backlog.popleft()
        pool.flush()
