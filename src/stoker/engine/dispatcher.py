"""Drive one run: draw tasks when the scheduler has room, and wait for the result that is due."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from stoker.device.transfer import Transfer
from stoker.engine.assignment import AUTO_READ_AHEAD
from stoker.engine.autotuner import Autotuner, Snapshot
from stoker.engine.finisher import Finisher
from stoker.engine.options import Options
from stoker.engine.pacing import Pacing
from stoker.engine.pool import WorkerPool
from stoker.engine.position import Position
from stoker.engine.protocol import Resize
from stoker.engine.scheduler import RunPlan, work_of
from stoker.engine.supervisor import Supervisor
from stoker.engine.task import FAILED, Draw, Task
from stoker.errors import StokerError

TICK_SECONDS = 0.1
_FRESH_SECONDS = 0.0003
"""Results that were collected this recently are not worth another system call."""
_NAP_SECONDS = 0.001
"""Waking the consumer costs both sides a good part of a task quicker than this, so it lets several gather."""
_SUSPENDED_SECONDS = 1.0
"""A wait lasts one tick at most, so one this long means that the whole job was stopped."""
_NO_INDICES = Draw(None)
_DEFAULT_OPTIONS = Options(executor="process", worker_gpus=False)

Tasks = Iterator[Draw | None]
"""None means that there is no task for now. If none is open then, the run ends."""


@dataclass(frozen=True)
class Delivery:
    """How the caller wants a run's results."""

    ordered: bool = True
    prefetch_factor: int = 2
    draws_freely: bool = True
    """True if drawing ahead cannot change the tasks. Otherwise exactly ``prefetch_factor`` a worker are drawn."""
    long_tasks: bool = False
    """See ``Pacing``."""
    transfer: Transfer | None = None
    """A last stage for each batch, which is sent ahead of the consumer in this process."""
    keeps_workers: bool = False
    """True if the workers stay after the last result, for a later run."""
    partial: bool = False
    """True if the tasks are what is left of a larger whole, so that it is no fault if most of them are skipped."""


class Dispatcher:
    def __init__(
        self,
        pool: WorkerPool,
        tuner: Autotuner,
        tasks: Tasks | None,
        delivery: Delivery,
        plan: RunPlan,
        position: Position,
    ) -> None:
        options = pool.options
        self.stopping = False
        """Set by any thread, to end a wait."""
        self._pool = pool
        self._scheduler = pool.scheduler
        self._counters = pool.counters
        self._now = pool.clock.now
        self._tuner = tuner
        self._supervisor = Supervisor(pool)
        self._delivery = delivery
        self._tasks: Tasks | None = itertools.repeat(_NO_INDICES) if tasks is None else tasks
        self._read_ahead = delivery.prefetch_factor * (
            AUTO_READ_AHEAD if options.workers == "auto" else options.workers
        )
        self._never_workers = options.workers == 0
        self._draws_freely = delivery.draws_freely and options.workers != 0
        self._finisher: Finisher | None = None
        self._decision: Resize | None = None
        self._collected = self._waited_at_tick = 0.0
        self._next_tick = self._now() + TICK_SECONDS
        self._transfer = delivery.transfer if self._read_ahead else None
        pacing = Pacing(max(1, self._read_ahead), 0, options.memory_limit is not None, delivery.long_tasks)
        self._scheduler.begin(plan, position, pacing, ordered=delivery.ordered, finishes=self._transfer is not None)

    def start(self) -> None:
        pool = self._pool
        began = self._now()
        pool.send(self._tuner.start(self._snapshot(self._capacity)))
        pool.flush()
        self._counters.upkeep += self._now() - began
        if self._read_ahead:
            self._draw()  # After the fork, and before iter() returns, as under torch.
        self._top_up()
        if self._transfer is not None:
            self._finisher = Finisher(self._transfer, pool, self._supervisor.pass_on)
            self._finisher.start()

    @property
    def _exact(self) -> bool:
        return not self._draws_freely or self._scheduler.plan.assignment.fixed is not None

    def take(self) -> Task | None:
        """The task whose result is due, or None at the end of the run."""
        if self._never_workers:
            self.load_inline()
            return self._scheduler.take()
        return self._take() if self._finisher is None else self._finisher.in_consumers_turn(self._take)

    def has_result(self) -> bool:
        """Keep the workers busy, and tell whether ``take`` would return at once."""
        if not self._never_workers:
            self._top_up()
        return bool(self._scheduler.open) and not self._scheduler.starved()

    def load_inline(self) -> Task | None:
        """Load the task that is due, if there is no worker to do it. It stays to be taken."""
        scheduler = self._scheduler
        if not (scheduler.open or self._draw()) or (claimed := scheduler.claim()) is None:
            return None
        task, begin = claimed
        outcome = self._pool.inline.load(begin, work_of(task))
        self._counters.waited += outcome.timing.wall
        if outcome.kind is FAILED and not self._never_workers and not self._pool.job.description.pure:
            self._counters.left_unchanged = False  # It may need a worker after all, which then has the last word.
            scheduler.give_back(task)
            self._pool.send(self._tuner.setting._replace(workers=1))
            return None
        scheduler.loaded(0, task, outcome)
        return task

    def _take(self) -> Task | None:
        if not self._scheduler.roster.size:
            self.load_inline()
        task = self._scheduler.take() or self._wait()
        if task is not None and self._read_ahead:
            self._top_up()
        return task

    def soon(self, chore: Callable[[], None]) -> None:
        """Call it while the consumer is away, if there is a thread for that. Reading ``/proc`` takes milliseconds."""
        chore() if self._finisher is None else self._finisher.chores.append(chore)

    def drain(self) -> None:
        """Run what has been drawn and drop the results, for workers whose state depends on it."""
        self._tasks = None
        while self.take() is not None:
            pass

    def _top_up(self) -> None:
        """Keep the workers busy while the consumer is away."""
        tasks = self._scheduler.open
        if self._exact:
            while len(tasks) < self._read_ahead and self._draw():
                pass
        now = self._now()
        if not self._scheduler.roster.workers and self._decision is None and now < self._next_tick:
            return
        if now - self._collected > _FRESH_SECONDS:
            self._collect(0.0)
        elif tasks and tasks[0].outcome is not None and self._finisher is None:
            return  # It will be back for that one in a moment, and one message can then carry several tasks.
        # A trainer that never waits loses all of a tick's time, and has little to gain from it.
        if now >= self._next_tick + (5 * TICK_SECONDS if self._counters.waited == self._waited_at_tick else 0.0):
            self.soon(lambda: self._tick(waiting=False))
        self._dispatch(None)

    def _draw(self) -> bool:
        if self._tasks is None:
            return False
        started = self._now()
        try:
            return (draw := next(self._tasks)) is not None and self._scheduler.add(draw)
        except StopIteration:
            self._tasks = None
            return False
        except Exception as error:  # It belongs after the results of the tasks that were drawn before it.
            return self._scheduler.add(_NO_INDICES, error)
        finally:
            self._counters.sampler += self._now() - started

    def _dispatch(self, waited: float | None) -> None:
        if self._decision is not None:
            self._pool.send(self._decision)
            self._decision = None
        if not self._exact:
            for _ in range(self._scheduler.room(waited)):
                if not self._draw():
                    break
        self._scheduler.dispatch(waited)
        self._pool.flush()

    def _collect(self, timeout: float) -> None:
        for event in self._pool.executor.poll(timeout):
            self._supervisor.pass_on(event)
        self._collected = self._now()

    def _wait(self) -> Task | None:
        scheduler, timeout = self._scheduler, self._pool.options.timeout
        started = now = self._now()
        while scheduler.open or self._draw():
            if (task := scheduler.take()) is not None:
                return task
            if self.stopping:
                raise StokerError("The loader was closed while a batch was being waited for.")
            if self.load_inline() is not None:
                continue
            head, starved = scheduler.open[0], scheduler.starved()
            self._dispatch(now - started if starved else None)
            if not scheduler.roster.size and scheduler.backlog and scheduler.backlog[0] is head:
                continue  # The tuner has just given up the workers.
            before = self._now()
            self._block(now - started, before)
            last, now = now, self._now()
            if not starved:
                continue  # More workers would not shorten a wait for the last stage, and it cannot time out.
            self._counters.waited += now - before
            if timeout and now - last > _SUSPENDED_SECONDS:
                started += now - last
            if timeout and now - started >= timeout and scheduler.starved():
                self._supervisor.time_out(head, timeout)
            elif now >= self._next_tick and head.outcome is None:
                self._tick(waiting=True)
        return None

    def _block(self, waited: float, now: float) -> None:
        """Until something happens, or there is something else to do."""
        scheduler, counters, timeout = self._scheduler, self._counters, self._pool.options.timeout
        if self._finisher is not None and scheduler.unfinished() is not None:
            self._finisher.wait(TICK_SECONDS)
            self._collect(0.0)
        else:
            if naps := counters.tasks and max(counters.typical_wall, waited) < _NAP_SECONDS:
                self._pool.clock.sleep(_NAP_SECONDS)
            limit, patience = self._next_tick - now, scheduler.pacing.patience(counters) - waited
            if 0 < patience < limit:
                limit = patience
            self._collect(max(0.001, min(limit, timeout - waited) if timeout else limit))
            if naps:
                self._dispatch(waited)  # The workers have all but emptied their queues meanwhile.

    def _tick(self, *, waiting: bool) -> None:
        """The tuner's decision is kept for the consumer's thread, since it may start workers."""
        self._supervisor.check(waiting=waiting)
        if self._tasks is not None or self._scheduler.backlog:
            self._decision = self._tuner.tick(self._snapshot(self._capacity))
        self._waited_at_tick = self._counters.waited
        self._next_tick = self._now() + TICK_SECONDS

    def _capacity(self) -> int:
        return self._pool.executor.capacity(self._scheduler.threads) if self._pool.options.workers == "auto" else 0

    def _is_portable(self) -> bool:
        """Whether the user's code may leave its workers: it was seen to need none, and nobody asked for any."""
        counters, options = self._counters, self._pool.options
        all_default = options.but(memory_limit=None, check_replays=True, replace_transforms=True) == _DEFAULT_OPTIONS
        return (
            self._pool.job.description.portable
            and all_default
            and bool(counters.left_unchanged)
            and not counters.deaths
        )

    def _snapshot(self, capacity: Callable[[], int]) -> Snapshot:
        pool, scheduler, roster = self._pool, self._scheduler, self._scheduler.roster
        job, options, assigned = pool.job.description, pool.options, scheduler.plan.assignment.fixed
        # Inline loading reads the source as it is now, and kept workers would have it as it was.
        bound = self._delivery.keeps_workers or options.timeout or assigned
        may_inline = not bound and (job.copies if job.pure else self._is_portable())
        return Snapshot(
            run=id(self),
            options=options,
            size=roster.size,
            workers=list(roster.workers.values()),
            open_tasks=len(scheduler.open),
            read_ahead=self._read_ahead if self._exact else None,
            depth=max(1, self._read_ahead),
            assigned=assigned,
            capacity=capacity,
            ceiling=roster.ceiling,
            remote=pool.executor.remote,
            may_inline=may_inline,
            seeded=scheduler.plan.roots is not None,
            replays=frozenset(index for index, each in scheduler.checkpoints.items() if each.replay),
        )

    def close(self, *, keep_workers: bool, gently: bool) -> None:
        finisher, self._finisher, pool, self._tasks = self._finisher, None, self._pool, None
        with contextlib.ExitStack() as steps:  # The last is done first, and each is done whatever the others raise.
            if finisher is not None:
                finisher.stop()
                steps.callback(finisher.join)
            steps.callback(self._tuner.stop, self._snapshot(lambda: 0))
            steps.callback(self._supervisor.close)
            if keep_workers:
                self._scheduler.cancel(self._now())
                # The kept workers' next run must know of a death that the thread held back.
                pool.flush() if finisher is None else finisher.in_consumers_turn(pool.flush)
            else:
                began = self._now()
                pool.close(gently=gently)
                self._counters.upkeep += self._now() - began
