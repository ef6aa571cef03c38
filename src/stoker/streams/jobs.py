"""What a stream's workers run: its blocks, and its batches. Neither job holds the shards or their credentials."""

from __future__ import annotations

import copy
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from stoker.engine.job import Code, Description, WorkerInfo
from stoker.engine.random import generators, seeds
from stoker.engine.random.permutation import Permutation
from stoker.engine.task import RunKey, Skipped
from stoker.engine.worker.failure import Raised
from stoker.engine.worker.step import Step
from stoker.errors import ShardError, add_note
from stoker.streams.picks import Load, RowName
from stoker.streams.pipeline import LastMaps, Pipeline, Scoped
from stoker.streams.stages import NO_ORIGIN, Rows
from stoker.vision import slots
from stoker.vision.job import ReplacingJob

OnStart = Callable[[WorkerInfo], None] | None


class _StagesJob(ReplacingJob):
    def __init__(self, stages: list[Scoped], on_start: OnStart) -> None:
        self._stages, self._on_start = stages, on_start
        self._key = RunKey()

    def _describe(self, code: Code, *settings: Any) -> None:
        stages = [(type(stage), id(stage.function), stage.least_rows, scope) for stage, scope in self._stages]
        self.description = Description(code, copies=False, contents=(*stages, *settings))

    def user_objects(self) -> dict[str, Any]:
        return {f"stage {at + 1}": stage.function for at, (stage, _) in enumerate(self._stages)}

    def start(self, worker: WorkerInfo) -> None:
        super().start(worker)
        if self._on_start is not None:
            self._on_start(worker)

    def begin(self, key: RunKey, state: Any, *, resuming: bool) -> None:
        self._key = key

    def _seed(self, step: Step, number: int, purpose: str) -> None:
        if step.seed is not None:
            step.seed(seeds.Given(seeds.batch_seeds(seeds.roots_of(self._key.seed), self._key.number, number, purpose)))

    def _read(self, load: Load, step: Step) -> tuple[list[Any], dict[str, float]]:
        """The rows, and the task's time by stage."""
        began = perf_counter()
        values = load.picks.values()
        step.stages = defaultdict(float, {"read": perf_counter() - began})
        return values, step.stages


class BlockJob(_StagesJob):
    """Its result is the rows that came of a block, or None if they are source rows, and their origins."""

    def __init__(self, pipeline: Pipeline, on_start: OnStart) -> None:
        super().__init__(pipeline.block_stages, on_start)
        self._only_filters, self._shuffles = pipeline.only_filters, pipeline.shuffles_blocks
        self._keeps_count, self._input_count = pipeline.keeps_count, len(pipeline.inputs)
        self._describe(Code.USER, *pipeline.signature)

    def load(self, indices: Load, step: Step) -> tuple[list[Any] | None, list[int]]:
        self._seed(step, indices.keys[0], "block")
        (values, seconds), call = self._read(indices, step), _Caller(indices, step)
        rows = call.readable(values)
        for stage, scope in self._stages:
            began = perf_counter()
            if len(scope) == self._input_count:
                rows = stage.apply(rows, call)
            else:
                inputs = indices.picks.inputs()
                inside = [inputs[origin] in scope for origin in rows.origins]
                outside = _chosen(rows, list(map(operator.not_, inside)))
                rows = _in_order(stage.apply(_chosen(rows, inside), call), outside)
            seconds[stage.name] += perf_counter() - began
        step.samples = max(0, len(values) - len(step.skipped))
        if self._keeps_count and step.skipped:  # The rows after them have their places, so their batches skip them.
            rows = _in_order(rows, Rows([ShardError(each.error) for each in step.skipped], call.skipped))
            step.skipped = []
        if self._shuffles and rows.values:
            order = Permutation(len(rows.values), indices.keys[0])(np.arange(len(rows.values))).tolist()
            rows = Rows([rows.values[at] for at in order], [rows.origins[at] for at in order])
        return None if self._only_filters else rows.values, rows.origins


def _chosen(rows: Rows, mask: list[bool]) -> Rows:
    return Rows(list(itertools.compress(rows.values, mask)), list(itertools.compress(rows.origins, mask)))


def _in_order(first: Rows, second: Rows) -> Rows:
    values, origins = first.values + second.values, first.origins + second.origins
    order = sorted(range(len(origins)), key=origins.__getitem__)
    return Rows([values[at] for at in order], [origins[at] for at in order])


class _Caller:
    def __init__(self, load: Load, step: Step) -> None:
        self._picks, self._step = load.picks, step
        self.skipped: list[int] = []
        """The origin of each of the step's skipped rows."""

    def readable(self, values: list[Any]) -> Rows:
        rows, excluded = Rows(values, list(range(len(values)))), self._step.excluded
        for at, reason in excluded.items():
            self._step.skipped.append(Skipped(repr(RowName(self._picks, at)), reason))
            self.skipped.append(at)
        rows = _chosen(rows, [at not in excluded for at in rows.origins]) if excluded else rows
        return self.each(_unless_damaged, rows) if _has_damage(values) else rows

    def each(self, function: Callable[[Any], Any], rows: Rows) -> Rows:
        results, reading = Rows([], []), self._step.now_reading
        for value, origin in zip(*rows, strict=True):
            reading(origin)
            try:
                results.values.append(function(value))
                results.origins.append(origin)
            except Exception as error:
                self._step.fail_sample(RowName(self._picks, origin), error)
                self.skipped.append(origin)
        reading(NO_ORIGIN)
        return results

    def together(self, function: Callable[[list[Any]], list[Any]], rows: Rows) -> Rows:
        """After a failure the rows are tried one by one, to find those at fault."""
        self._step.check_cancelled()
        if self._step.skipping or self._step.careful:  # It may change its rows, and then be given them again.
            return self._together(lambda values: function(copy.deepcopy(values)), rows)
        return self._together(function, rows)

    def _together(self, function: Callable[[list[Any]], list[Any]], rows: Rows) -> Rows:
        if self._step.careful:
            rows = self._passing_alone(function, rows)
        try:
            return Rows(function(rows.values) if rows.values else [], rows.origins)
        except Exception as error:
            failure = error
        passing = self._passing_alone(function, rows)
        if len(passing.values) < len(rows.values):
            return self._together(function, passing)
        first = RowName(self._picks, rows.origins[0])
        add_note(failure, f"It was mapping {len(rows.values)} rows, each of which passes alone. First: sample {first}.")
        raise failure

    def _passing_alone(self, function: Callable[[list[Any]], list[Any]], rows: Rows) -> Rows:
        with generators.globals_preserved():
            return self.each(lambda row: (function([row]), row)[1], rows)


def _has_damage(values: Sequence[Any]) -> bool:
    return ShardError in set(map(type, values))


def _unless_damaged(value: Any) -> Any:
    if type(value) is ShardError:
        raise value
    return value


class Assembly(NamedTuple):
    """How a front door makes a batch."""

    collate: Callable[[Any], Any] | None
    batched: bool
    """If not, there is one row, which ``collate`` gets by itself."""
    by_user: bool = False
    """True if ``collate`` is the user's code."""


class BatchJob(_StagesJob):
    def __init__(self, pipeline: Pipeline, assembly: Assembly, on_start: OnStart) -> None:
        super().__init__(pipeline.batch_stages, on_start)
        self._assembly, self._maps = assembly, LastMaps(pipeline)
        code = Code.USER if self._stages or assembly.by_user else Code.BUILT_IN
        self._on_start = on_start if code is Code.USER else None
        self._describe(code, id(assembly.collate), assembly.batched)

    def user_objects(self) -> dict[str, Any]:
        return {**super().user_objects(), "collate": self._assembly.collate if self._assembly.by_user else None}

    def start(self, worker: WorkerInfo) -> None:
        super().start(worker)
        self._places_rows = worker.kind == "process" and self._assembly.batched and not self._assembly.by_user

    def load(self, indices: Load, step: Step) -> Any:
        (values, seconds), collate = self._read(indices, step), self._assembly.collate
        if collate is not None and self._places_rows and "" in self.steps().values():
            mapper = self._mapper(values, indices, step, seconds)
            return slots.current.fill(mapper, collate, indices, step, are_unseen=False)
        if self._stages or step.excluded or (not indices.sizes and _has_damage(values)):
            values = step.read_each(self._mapper(values, indices, step, seconds), indices)
        elif indices.sizes:
            return self._bundle(values, indices, step)
        else:
            step.names, step.samples = indices, step.samples + len(values)  # type: ignore[assignment]
        if self._assembly.by_user:
            self._seed(step, indices.keys[0], "collate")
        return self._assembled(values, step)

    def _mapper(self, values: list[Any], load: Load, step: Step, seconds: dict[str, float]) -> Callable[[RowName], Any]:
        inputs = load.picks.inputs()

        def mapped(name: RowName) -> Any:
            value = _unless_damaged(values[name.at])
            self._seed(step, load.keys[name.at], "row")
            return self._maps.apply(value, inputs[name.at], seconds)

        return mapped

    def _assembled(self, values: list[Any], step: Step) -> Any:
        collate, batched, _ = self._assembly
        rows = values if batched else values[0]
        return rows if collate is None else step.collate(collate, rows)

    def _bundle(self, values: list[Any], load: Load, step: Step) -> list[Any]:
        """Several batches of rows that no stage is left for. Only the batch at fault may fail."""
        (collate, batched, _), is_sound, batches = self._assembly, not _has_damage(values), []
        step.samples, step.fetched_at = step.samples + len(values), perf_counter()
        for start, stop in itertools.pairwise([0, *itertools.accumulate(load.sizes)]):
            rows = values[start:stop]
            try:
                if is_sound:
                    batch = rows if batched else rows[0]
                    batches.append(batch if collate is None else collate(batch))
                    continue
            except Exception:
                pass  # It fails again below, with the names of its rows.
            try:
                part = Load(load.picks[start:stop], load.keys[start:stop])
                batches.append(self._assembled(step.read_each(self._mapper(rows, part, step, {}), part), step))
            except Exception as error:
                batches.append(Raised(error))
        return batches
