"""Read a user's iterable so that it can be resumed, by its own state or by a replay that is checked."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import types
from typing import Any

from stoker.common.digests import digest_of
from stoker.engine.job import Job, WorkerInfo
from stoker.engine.objects.loading_code import names_in, package_of
from stoker.engine.random import generators
from stoker.engine.skips import WINDOW
from stoker.engine.task import RunKey
from stoker.engine.worker.step import Step
from stoker.errors import StateError, add_note, warn
from stoker.integrations import datasets, grain
from stoker.loader.sources import has_state, indexed_state, load_indexed_state
from stoker.transport import codec

_ALL_DIGESTED = 64
_LONGEST_GAP = 32
"""After the first samples, one in so many goes into the digest, and at least one of each batch."""
_OF_RANKS = frozenset({"get_world_size", "process_count", "world_size", "num_replicas"})
_AUGMENTERS = ("albumentations", "imgaug", "monai")


class Traits:
    """What is known of an iterable before it is read."""

    def __init__(self, source: Any, batch_size: int, rank: int = 0) -> None:
        """``rank`` tells whose iterable it is, where ranks may have different ones."""
        self.source = source
        self.rank = rank
        self.gap = min(_LONGEST_GAP, batch_size)
        self.parts = datasets.streams_in(source) if has_state(source) else []
        self.loses_rows = any(map(datasets.has_shuffle_buffer, self.parts))
        """If so, its state is of use only between epochs."""
        self.stateful = has_state(source) and not (self.loses_rows and self.is_datasets)
        self.is_own_iterator = hasattr(type(source), "__next__")
        self.has_grain_state = not self.stateful and grain.has_exact_state(source)
        self.grain_order = grain.order_of(source) if self.has_grain_state else None

    def save_unread(self) -> Any:
        """That of a ``datasets`` stream tells where its last pass ended, which the next must not start from."""
        return indexed_state(self.source) if self.stateful and not self.is_datasets else None

    @property
    def is_datasets(self) -> bool:
        return any(part is self.source for part in self.parts)


class Reader:
    """One epoch of an iterable."""

    def __init__(self, traits: Traits, state: Any, *, resuming: bool, seeded: bool) -> None:
        """If ``seeded``, the global generators have their seeds for this epoch, which an earlier one must not undo."""
        self._traits = traits
        self._source = source = traits.source
        self.count = self.digest = 0
        self.ended = False
        self._to_skip = 0
        in_mid_epoch = state is not None and resuming and state["count"]
        if state is not None and traits.is_datasets and (traits.loses_rows or not in_mid_epoch):
            self._to_skip, state = state["count"] if resuming else 0, None
        elif in_mid_epoch and state.get("rank", traits.rank) != traits.rank:
            # Many programs give every rank the state of rank 0. Its count holds for all, but not Grain's state.
            self._to_skip, state = state["count"], None
        elif traits.loses_rows and in_mid_epoch and not state["ended"]:
            warn("This state leaves out the rows that were in the dataset's shuffle buffer, so this epoch lacks them.")
        self._is_replayable = state is None or not in_mid_epoch
        # Some sources take a state from an epoch's end to mean that their next pass is empty.
        self._may_be_spent = not resuming and (state is not None or has_state(source))
        self._has_loaded = state is not None
        if traits.is_own_iterator and state is not None and "source" in state and resuming:
            self._iterator = _resume_own_iterator(source, state["source"])
        else:
            with generators.globals_preserved() if state and seeded and not resuming else contextlib.nullcontext():
                if traits.is_own_iterator and state is not None:
                    iter(source)
                load_indexed_state(source, state)
            for part in traits.parts if traits.loses_rows and not in_mid_epoch else ():
                datasets.forget_loaded_state(part)
            self._iterator = iter(source)
        self._first_grain_state = codec.dumps(self._grain_state())
        if state is not None and resuming:
            if "grain_order" in state:
                grain.restore(source, self._iterator, state["iterator"], state["grain_order"])
            elif "iterator" in state:
                self._iterator.load_state_dict(state["iterator"])
            self.count, self.ended = state["count"], state["ended"]
        if traits.has_grain_state and not self.ended:
            grain.start_prefetch(self._iterator)

    def catch_up(self, step: Step) -> int:
        """Pass what was delivered before a state that cannot be restored was saved. It returns that count."""
        self.pass_over(self._to_skip, step)
        return self._to_skip

    def pass_over(self, count: int, step: Step) -> None:
        while self.count < count:
            if self.ended:
                raise too_short(self.count)
            with contextlib.suppress(Exception):  # It was raised to the consumer the first time.
                self.read(1, step)

    def read(self, wanted: int, step: Step) -> list[Any]:
        """Fewer than ``wanted`` samples at the end, or when sample after sample has to be skipped."""
        samples: list[Any] = []
        names: list[int] = []
        failures, gap, digests = 0, self._traits.gap, self._traits.loses_rows or not self._traits.stateful
        while len(samples) < wanted and not self.ended and failures < WINDOW + wanted:
            step.now_reading(self.count)
            try:
                sample = next(self._iterator)
            except StopIteration:
                self._at_end()
                continue
            except Exception as error:
                failures += 1
                self.count += 1
                self._fail(error, step)
                continue
            if digests and (self.count % gap == 0 or self.count < _ALL_DIGESTED):
                self.digest = digest_of(_identity_of(sample), self.digest)
            samples.append(sample)
            names.append(self.count)
            self.count += 1
        if self._has_loaded:
            self._has_loaded = False
            for part in self._traits.parts:
                datasets.forget_loaded_state(part)
        step.names = names
        step.samples += len(samples)
        return samples

    def _at_end(self) -> None:
        if self._may_be_spent and not self.count:
            self._may_be_spent, self._iterator = False, iter(self._source)
        else:
            self.ended = True

    def _fail(self, error: Exception, step: Step) -> None:
        if step.skipping and isinstance(self._iterator, types.GeneratorType):
            add_note(
                error,
                f"It was loading sample {self.count - 1}, which cannot be skipped: an exception ends a generator. "
                "Catch it inside __iter__.",
            )
            raise error
        step.fail_sample(self.count - 1, error)

    def save(self) -> Any:
        if self._traits.loses_rows and not (self._traits.stateful and (self.ended or not self._is_replayable)):
            return None
        state = indexed_state(self._source) if self._traits.stateful else {}
        if self._iterator is not self._source and has_state(self._iterator):
            state["iterator"] = self._iterator.state_dict()
        elif (place := self._grain_state()) is not None and not (self._is_replayable and self._is_first(place)):
            state.update(iterator=place, grain_order=self._traits.grain_order, rank=self._traits.rank)
        return {**state, "count": self.count, "ended": self.ended} if state else None

    def _grain_state(self) -> Any:
        """None if it has to be replayed. One that was restored from such a state no longer can be."""
        usable = self._traits.has_grain_state and grain.is_iterator(self._iterator)
        if usable and not (self._is_replayable and grain.forgets(self._iterator)):
            with contextlib.suppress(Exception) if self._is_replayable else contextlib.nullcontext():
                return self._iterator.get_state()
        return None

    def _is_first(self, grain_state: Any) -> bool:
        """A user's iterator may answer with a constant, which would start it again from the beginning."""
        return codec.dumps(grain_state) == self._first_grain_state


class ReadingJob(Job):
    """What the jobs of ``Loader`` and the torch drop-in do alike with an iterable. List it first among the bases."""

    _reader: Reader | None = None
    _seeded = False

    def _will_read(self, traits: Traits) -> None:
        """Call it once the job has its description."""
        self._traits = traits
        self.description = dataclasses.replace(
            self.description, streaming=True, stateful=traits.stateful, state_from_begin=traits.is_own_iterator
        )

    @property
    def digest(self) -> int | None:
        return None if self._reader is None else self._reader.digest

    def reseedable(self, held: dict[str, Any]) -> dict[str, Any]:
        """Those that only augment. Any other may decide the iterable's order, which all its readers must share."""
        objects = self.user_objects()
        source = next(iter(objects))
        found = generators.reachable(objects, most=generators.STREAM_DEPTH) if held else ()
        owners = tuple(f"{path}." for path, value in found if _augments(type(value)))
        return {path: each for path, each in held.items() if path.startswith(owners) or path.split(".")[0] != source}

    def start(self, worker: WorkerInfo) -> None:
        if worker.kind == "process":
            grain.refuse_its_workers(self._traits.source)
        super().start(worker)
        self._seeded = worker.seeded

    def begin(self, key: RunKey, state: Any, *, resuming: bool) -> None:
        self._reader = Reader(self._traits, state, resuming=resuming, seeded=self._seeded)

    def save(self) -> Any:
        return self._traits.save_unread() if self._reader is None else self._reader.save()


def _identity_of(sample: Any) -> Any:
    """WebDataset's key tells which sample it is, however it was augmented and wherever its shard lies now."""
    if type(sample) is dict and type(key := sample.get("__key__")) is str and type(url := sample.get("__url__")) is str:
        return key, url.partition("?")[0].rpartition("/")[2]
    return sample


def _resume_own_iterator(source: Any, state: Any) -> Any:
    """``__iter__`` comes first, as in torchdata, since it may make the state. If it may read it, it comes again."""
    held = {**generators.global_generators(), **generators.held_by({"source": source})}
    fields = getattr(source, "__dict__", {})
    seeds, before = generators.save(held), dict(fields)
    iterator = iter(source)
    begun = dict(fields)
    generators.restore(held, seeds)
    source.load_state_dict(state)
    loaded = [name for name, value in fields.items() if begun.get(name) is not value]
    made = bool(loaded) and all(before.get(name) is not begun.get(name) for name in loaded)
    if iterator is source and made and digest_of(source.state_dict()) == digest_of(state):
        return iterator
    iterator = iter(source)
    if iterator is source and digest_of(source.state_dict()) != digest_of(state):
        source.load_state_dict(state)
    return iterator


def shuffled_in(source: Any) -> Any:
    """The ``datasets`` stream that a source is or holds, if its order follows from its epoch."""
    own = getattr(getattr(type(source), "__iter__", None), "__code__", None)
    if own is not None and package_of(type(source)) != "datasets" and "set_epoch" in names_in(own):
        return None  # It sees to that itself, where the trainer cannot tell.
    shuffled = filter(datasets.has_shuffle_buffer, datasets.streams_in(source))
    return next((each for each in shuffled if not datasets.is_cut_short(each)), None)


def set_epoch(source: Any, epoch: int | None) -> bool:
    """False if there is nothing to tell, or no method that takes just the epoch."""
    if epoch is None or not callable(getattr(type(source), "set_epoch", None)):
        return False
    try:
        inspect.signature(source.set_epoch).bind(epoch)
    except (TypeError, ValueError):
        return False
    source.set_epoch(epoch)
    return True


def is_split_by_rank(source: Any) -> bool:
    """Whether it is seen to take one rank's share, by the means of ``datasets`` or WebDataset or in its own code."""
    if any(map(datasets.is_split_by_rank, datasets.streams_in(source))):
        return True
    functions = [each for _, each in generators.reachable({"source": source}) if type(each) is types.FunctionType]
    if any(each.__name__ == "split_by_node" for each in functions):
        return True
    own = getattr(type(source), "__iter__", None)
    code = source.gi_code if isinstance(source, types.GeneratorType) else getattr(own, "__code__", None)
    return code is not None and package_of(own) != "datasets" and not _OF_RANKS.isdisjoint(names_in(code))


def _augments(kind: type) -> bool:
    from_library = any(package_of(base) in _AUGMENTERS for base in kind.__mro__)
    return from_library and any("__call__" in vars(base) for base in kind.__mro__)


def too_short(count: int) -> StateError:
    return StateError(
        f"The dataset ended after {count} samples, before the point at which it was to go on. "
        "It has changed, or does not give the same samples twice; give it a state_dict()."
    )
