"""What the workers of ``mp_prefetch`` run: each has Grain's own iterator over its slice of the pipeline."""

from __future__ import annotations

import copy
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
from stoker.integrations.grain import forgets, nodes_of
from stoker.transport import codec

_END = object()


SliceMark = tuple[bytes | None, int]
"""A worker's iterator's pickled state, or None for the beginning, and the elements that it has given since.

Those are read again. There are some only if a user's iterator keeps no true state.
"""


class SliceJob(ChunkJob):
    """The key's ``extra`` has each worker's ``SliceMark``, and whether it has ended."""

    description = Description(streaming=True)
    _ended: bool
    _mark: SliceMark
    _iterator: Any = None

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
        self._mark, self._ended = state if resuming else key.extra[self._worker]
        if self._iterator is None:
            self._cut_out_slice()
        else:
            self._iterator.close()
        self._iterator = internals.worker_iterator(self.dataset, self._worker, self.workers, self.dataset_options)
        if self._mark[0] is not None:
            self._iterator.set_state(pickle.loads(self._mark[0]))
        self._to_discard, self._count, self._forgets = self._mark[1], 0, forgets(self._iterator)
        self._last_state = self._state()

    def _cut_out_slice(self) -> None:
        dataset, numbering = self.dataset, self.numbering
        internals.cut_to_slice(dataset, self._worker, self.workers, sequential=self.sequential)
        for node in nodes_of(dataset):
            internals.wrap_packer(node, QuickPacker)
            if internals.replace_stock_batch(node, make_batch_or_explain) and node is dataset:
                self._ends_in_batch = True
        if not self.sequential:
            numbering = numbering._replace(first=self._worker, step=self.workers)
        reading.take_over(dataset, numbering, self._monitor)

    def _state(self) -> bytes:
        return codec.dumps(self._iterator.get_state())

    def _advance(self) -> None:
        self._count += 1
        if not self._count & self._count - 1:  # An interleave makes its iterators as it goes.
            self._forgets = self._forgets or forgets(self._iterator)
        state = self._last_state if self._forgets else self._state()
        self._mark = (self._mark[0], self._mark[1] + 1) if state == self._last_state else (state, 0)
        self._last_state = state

    def save(self) -> Any:
        return self._mark, self._ended

    def _make(self, request: ChunkRequest) -> Iterator[tuple[SliceMark, Any]]:
        copies = self._must_copy(alone=request.count == 1)
        while self._to_discard:
            next(self._iterator, None)
            self._to_discard -= 1
        for _ in range(0 if self._ended else request.count):
            self._ended = True  # Not every iterator goes on raising StopIteration, nor its error.
            if (element := next(self._iterator, _END)) is _END:
                return
            self._advance()
            self._ended = False
            self._monitor.seen += not self._sees_records  # Tasks are sized by the bytes of what was seen.
            yield self._mark, snapshot(element) if copies else element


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
