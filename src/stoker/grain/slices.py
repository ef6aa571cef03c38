"""What the workers of ``mp_prefetch`` run: each has Grain's own iterator over its slice of the pipeline."""

from __future__ import annotations

import contextlib
import copy
import json
import pickle
import types
from collections.abc import Callable, Iterator
from typing import Any

from stoker.engine.job import Description, WorkerInfo
from stoker.engine.task import RunKey
from stoker.grain import internals, reading
from stoker.grain.batching import make_batch_or_explain
from stoker.grain.chunks import ChunkRequest
from stoker.grain.jobs import ChunkJob, as_if_pickled
from stoker.grain.packing import QuickPacker
from stoker.grain.snapshot import snapshot
from stoker.integrations.grain import nodes_of
from stoker.transport import codec

_END = object()


Place = tuple[bytes | None, int]
"""A worker's mark: its iterator's pickled state, or None at the beginning, and the elements since that last changed.

A user's iterator may answer with a constant, and must then be read again up to where it was.
"""


def first_state(dataset: Any) -> Any:
    with contextlib.closing(iter(dataset)) as iterator:
        return copy.deepcopy(iterator.get_state())


class SliceJob(ChunkJob):
    """The key's ``extra`` has each worker's ``Place``."""

    description = Description(streaming=True)
    _ended: bool

    def __init__(
        self, dataset: Any, workers: int, init: Callable[[int, int], None] | None, options: Any, *, sequential: bool
    ) -> None:
        self.dataset = dataset
        self.workers = workers
        self.init = init
        self.dataset_options = options
        self.sequential = sequential
        readers = len(reading.readers_in(dataset))
        self.numbering = reading.Numbering(max(1, readers))
        self._sees_records = readers > 0

    def user_objects(self) -> dict[str, Any]:
        return {"dataset": self.dataset}

    def start(self, worker: WorkerInfo) -> None:
        super().start(worker)
        if self._remote:
            internals.patch_worker()
        else:
            self.dataset = copy.deepcopy(self.dataset)  # Slicing changes it.
        if self._forked:
            self._inherited = _drop_connections(self.dataset)
        if self.init is not None:
            self.init(worker.index, self.workers)

    def begin(self, key: RunKey, state: Any, *, resuming: bool) -> None:
        (pickled, self._to_discard), self._ended = state or (key.extra[self._worker], False)
        saved = None if pickled is None else pickle.loads(pickled)
        # Until a worker has delivered, its state is the first one of the whole dataset, which may not fit a slice.
        restores = bool(saved) and not _same(saved, first_state(self.dataset))
        self._iterator = self._open()
        if restores:
            self._iterator.set_state(saved)
        self._place = (self._state(), self._to_discard)

    def _open(self) -> Any:
        dataset, numbering = self.dataset, self.numbering
        internals.cut_to_slice(dataset, self._worker, self.workers, sequential=self.sequential)
        for node in nodes_of(dataset):
            internals.wrap_packer(node, QuickPacker)
            if internals.replace_stock_batch(node, make_batch_or_explain) and node is dataset:
                self._ends_in_batch = True
        if not self.sequential:
            numbering = numbering._replace(first=self._worker, step=self.workers)
        reading.take_over(dataset, numbering, self._monitor)
        return internals.worker_iterator(dataset, self._worker, self.workers, self.dataset_options)

    def _state(self) -> bytes:
        return codec.dumps(self._iterator.get_state())

    def save(self) -> Any:
        return self._place, self._ended

    def _make(self, request: ChunkRequest) -> Iterator[tuple[Place, Any]]:
        copies = self._must_copy(alone=request.count == 1)
        while self._to_discard:
            next(self._iterator, None)
            self._to_discard -= 1
        for _ in range(0 if self._ended else request.count):
            self._ended = True  # Not every iterator goes on raising StopIteration, nor its error.
            if (element := next(self._iterator, _END)) is _END:
                return
            state, (last, since) = self._state(), self._place
            self._place, self._ended = (state, since + 1 if state == last else 0), False
            self._monitor.seen += not self._sees_records  # Tasks are sized by the bytes of what was seen.
            yield self._place, snapshot(element) if copies else element


def _same(state: Any, other: Any) -> bool:
    """Orbax stores a state as JSON, which makes lists of its tuples."""
    with contextlib.suppress(TypeError, ValueError):
        return json.dumps(state, sort_keys=True) == json.dumps(other, sort_keys=True)
    return False


def _drop_connections(dataset: Any) -> list[Any]:
    """Run the pickling hooks of nodes, sources and transforms. The result keeps the trainer's handles open."""
    inherited: list[Any] = []
    copies: dict[int, Any] = {}
    nodes = {id(node): node for node in nodes_of(dataset)}

    def renewed(value: Any) -> Any:
        if type(value) is types.MethodType:
            return types.MethodType(value.__func__, renewed(value.__self__))
        if id(value) not in copies:
            copies[id(value)] = value if id(value) in nodes else as_if_pickled(value)
        return copies[id(value)]

    for node in nodes.values():
        twin = as_if_pickled(node)
        inherited += (vars(node), twin)
        node.__dict__ = {name: renewed(value) for name, value in vars(twin).items()}
    return inherited
