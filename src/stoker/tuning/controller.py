"""Hold the current setting, and run the cycle of measuring, moving and judging."""

from __future__ import annotations

import functools
import math
from collections import deque

from stoker.common.units import format_bytes
from stoker.tuning import estimate, rules
from stoker.tuning.evidence import Collector, Evidence, merge, noise
from stoker.tuning.memory import Footprint, workers_on
from stoker.tuning.messages import Decision, Limits, Window
from stoker.tuning.rules import Move
from stoker.tuning.search import Search
from stoker.tuning.trial import Trial

_FIRST_DEPTH_PATIENCE = 10.0


class Controller:
    """Chooses the worker count, prefetch depth and threads of one loader. It has no clock and does no I/O.

    Attributes:
        current: The last decision, or the one to start with.
        trainer_cores: The cores that the consumer's process uses, for the ledger.
        wanted_cores: The cores that the workers could use, for the ledger; ``None`` until measured.
    """

    def __init__(self, limits: Limits) -> None:
        self._footprint = Footprint()
        self._collector = Collector()
        self._uneven = self._collector.unevenness
        self._search = Search()
        self._history: deque[Evidence] = deque(maxlen=rules.PATIENCE)
        self._reference: Evidence | None = None
        self._trial: Trial | None = None
        self._pool_cost = self._too_deep_for = 0.0
        self._depth_patience = _FIRST_DEPTH_PATIENCE
        self.trainer_cores = 0.0
        self.wanted_cores: float | None = None
        self.current = self._first_decision(limits)
        self.gap()

    def gap(self) -> None:
        """Ignore the windows up to and including the next one that delivers a batch."""
        self._collector.gap()

    def observe(self, window: Window, limits: Limits) -> Decision | None:
        """Take in one window; return the new setting if there is one."""
        self._footprint.note(window)
        seen = self._collector.add(window)
        move = self._forced_move(limits)
        if move is not None:
            self._trial = self._reference = None
        elif seen is not None:
            move = self._judge(self._trial, seen, limits) if self._trial else self._measure(seen, limits)
        return self._apply(move, limits) if move else self._adjust_prefetch(window.seconds, limits)

    def _room(self, limits: Limits) -> int:
        return self._footprint.max_workers(limits, self._uneven.spread, growing=True)

    def _first_decision(self, limits: Limits) -> Decision:
        cores = max(1, round(limits.cores))
        workers = min(cores, self._room(limits))
        why = "one for each usable core" if workers == cores else "as many as memory and read-ahead allow"
        if limits.card is not None and limits.card.worker_bytes is None:
            why = "what a worker takes of the GPU is not known yet"
        if limits.fixed_workers is not None:
            workers, why = limits.fixed_workers, "the count is fixed"
        prefetch = self._footprint.prefetch(workers, self._uneven.tail, limits)
        return Decision(workers, prefetch, limits.fixed_threads or 1, f"start with {workers}: {why}")

    def _forced_move(self, limits: Limits) -> Move | None:
        """The move that the limits demand, whatever was measured."""
        workers = self.current.workers
        if limits.fixed_threads not in (None, self.current.threads):
            return Move(workers, "the threads are fixed", threads=limits.fixed_threads)
        if limits.fixed_workers is not None:
            return None if workers == limits.fixed_workers else Move(limits.fixed_workers, "the count is fixed")
        if workers == 0 and not limits.inline_allowed:
            return Move(1, "this source cannot be loaded inline")
        most = max(self._footprint.max_workers(limits, growing=False), 0 if limits.inline_allowed else 1)
        if workers <= most:
            return None
        if (card := limits.card) is not None and most == workers_on(card, growing=False):
            each, free = format_bytes(card.worker_bytes or 0), format_bytes(card.free)
            return Move(most, f"a worker takes {each} of the GPU, which has {free} free")
        if limits.memory is None or most == limits.read_ahead:
            return Move(most, f"at most {most} tasks can be in flight")
        worker, batch = format_bytes(self._footprint.worker_bytes), format_bytes(self._footprint.batch_bytes)
        return Move(most, f"a worker takes {worker} and a batch {batch}, of {format_bytes(limits.memory)}")

    def _judge(self, trial: Trial, seen: Evidence, limits: Limits) -> Move | None:
        workers = self.current.workers
        verdict = trial.judge(seen, workers)
        if verdict is None:
            return None
        self._trial = None
        if workers == trial.workers:
            self._search.threads_lost = not verdict.paid
        elif workers and trial.workers:
            # A jump among uneven tasks that fails may only have set out from a few quick ones.
            if verdict.paid or trial.before.is_ample or self._uneven.spread < 0.5:
                self._search.record(trial.before, seen, trial.workers, workers, paid=verdict.paid)
        else:
            self._search.inline_lost = verdict.paid == bool(workers)
            self._pool_cost = max(seen.loader_cost, trial.before.loader_cost)
        if verdict.paid:
            self._reference = None
            return self._measure(seen, limits)
        self._reference = self._reference or trial.before
        return Move(trial.workers, rules.undo_reason(verdict.gain, seen), threads=trial.threads)

    def _measure(self, seen: Evidence, limits: Limits) -> Move | None:
        if not seen.is_ample:
            return self._jump(seen, limits)
        self._collector.clear()
        self.trainer_cores, self.wanted_cores = seen.trainer_cores, estimate.wanted_cores(seen)
        if self._reference is not None and _is_another_workload(self._reference, seen, self._uneven.spread):
            # This evidence straddles the change, so it describes neither side.
            self._search, self._reference = Search(), None
            self._history.clear()
            self._uneven.restart()
            return None
        self._history.append(seen)
        recent = Evidence(functools.reduce(merge, (past.total for past in self._history)))
        if self._reference is None or self._reference.total.tasks < recent.total.tasks:
            self._reference = recent
        self._search.rest(seen)
        return self._begin(self._choose(recent, limits), recent)

    def _jump(self, seen: Evidence, limits: Limits) -> Move | None:
        """While far short of workers, a rough measurement is enough, and a better one would cost the ramp."""
        workers = self.current.workers
        if self._reference or not workers or limits.fixed_workers is not None or seen.wait_share < 0.3:
            return None
        if (self._search.slowdown(seen) or 1) > 1.15 or self._search.is_past_the_peak(seen):
            return None
        move = rules.grow(seen, workers, self._room(limits), limits, self._search)
        return self._begin(move, seen) if move and move.workers >= 2 * workers else None

    def _choose(self, seen: Evidence, limits: Limits) -> Move | None:
        workers, threads, search = self.current.workers, self.current.threads, self._search
        if limits.fixed_workers is not None:
            return rules.add_threads(seen, workers, threads, limits, search) if workers else None
        most = self._room(limits)
        if workers == 0:
            return rules.leave_inline(self._history[-1], most, limits, self._pool_cost)
        grow, back_off = (
            rules.grow(seen, workers, most, limits, search),
            rules.back_off(seen, workers, search),
        )
        return (
            rules.go_inline(seen, limits, search)
            or rules.shrink(self._history, workers, limits, search)
            or ((back_off or grow) if search.is_past_the_peak(seen) else (grow or back_off))
            or (rules.add_threads(seen, workers, threads, limits, search) if workers >= most else None)
        )

    def _begin(self, move: Move | None, seen: Evidence) -> Move | None:
        if move is not None and move.on_trial:
            self._trial = Trial(self.current.workers, self.current.threads, seen, self._uneven.spread)
        elif move is not None:
            self._reference = None
        return move

    def _apply(self, move: Move, limits: Limits) -> Decision:
        old = self.current
        fitting = max(1, int((limits.cores + 0.25) / max(1, move.workers)))
        threads = limits.fixed_threads or move.threads or min(old.threads, fitting)
        prefetch = self._footprint.prefetch(move.workers, self._uneven.tail, limits)
        if move.workers < old.workers:
            prefetch = min(prefetch, old.prefetch)  # The retiring workers still hold their memory.
        change = f"{old.workers} -> {move.workers}"
        if move.workers == old.workers:
            change = f"threads {old.threads} -> {threads}"
        self._collector.changed(old.workers, move.workers)
        self._search.moved_to(move.workers)
        self._history.clear()
        self.current = Decision(move.workers, prefetch, threads, f"{change}: {move.why}")
        return self.current

    def _adjust_prefetch(self, seconds: float, limits: Limits) -> Decision | None:
        old = self.current
        depth = self._footprint.prefetch(old.workers, self._uneven.tail, limits)
        self._too_deep_for = self._too_deep_for + seconds if depth < old.prefetch / 2 else 0.0
        if old.prefetch > self._footprint.max_prefetch(old.workers, limits):
            why = "no more batches fit in memory or the sampler's read-ahead"
        elif self._collector.settling:
            return None
        elif depth > old.prefetch * (1.4 if old.prefetch > 2 * old.workers else 1):
            why = "the other workers need room to go on during a slow task"
        elif self._too_deep_for > self._depth_patience:
            self._depth_patience *= 2  # Or a hiccup every few seconds would swing the depth for ever.
            why = "tasks have become more even"
        else:
            return None
        self.current = Decision(old.workers, depth, old.threads, f"prefetch {old.prefetch} -> {depth}: {why}")
        return self.current


def _is_another_workload(old: Evidence, new: Evidence, spread: float) -> bool:
    """Whether tasks have changed by more than noise explains, so that old trials no longer count."""
    return abs(math.log(new.service / old.service)) > 0.5 + 3 * noise(old, new, spread)
