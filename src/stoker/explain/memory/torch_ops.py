"""Enter into the ledger every tensor that a torch operator makes, and every copy between host and device."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from stoker.common import torch_internals
from stoker.common.patches import Patches
from stoker.common.torch_internals import FRESH, IN_PLACE, MAYBE_VIEW, VIEW, parts_of, storage_of
from stoker.explain.memory.ledger import DEVICE, HOST, ArrayLedger, MemoryBlock
from stoker.explain.memory.variables import arrays_in
from stoker.system.imports import when_imported

WITHOUT_MEMORY = {"meta"}

_Handler = tuple[Any, str, int, Callable[..., Any], Callable[..., None] | None]
"""An operator, which keeps its id from being used again; what ``classify`` says of it; and what else to note."""
_Tensor = torch.Tensor
_TRACING_IS_SLOW = sys.version_info < (3, 12)  # Later it is the switching that is slow.
_FETCHES_WATCHED = 2


@dataclass
class _FetchHistory:
    batches: int = 0
    uses_device: bool = False
    runs_users_lines: bool = False


def shape_of(tensor: Any) -> Any:
    """A nested tensor has none, and ``nn.TransformerEncoder`` makes one whenever it evaluates padded input."""
    try:
        return tensor.shape
    except RuntimeError:
        return None


class Ops(torch_internals.dispatch_mode()):  # type: ignore[misc]
    """Sees each operator below autograd, so backward passes and optimizers too."""

    def __init__(self, ledger: ArrayLedger) -> None:
        super().__init__()
        self.ledger = ledger
        self.active = True
        self._handlers: dict[int, _Handler] = {}
        self._paused_threads: set[int] = set()
        self._extras: dict[str, Callable[..., None]] = {
            **dict.fromkeys(("item", "is_nonzero"), self._read_scalar),
            **dict.fromkeys(("index", "index_put", "index_put_"), self._indexed),
            "to": self._converted,
            "copy_": self._copied,
            "foreach_copy_": self._copied_each,
            "cat": self._joined,
            "lift_fresh": self._lifted,
            "set_": self._lifted,
        }

    def install(self, patches: Patches) -> None:
        self.push()
        patches.callback(self.retire)
        patches.wrap(threading.Thread, "start", self._start_thread)
        torch_internals.wrap_fetchers(patches.wrap, self._fetch)
        when_imported(torch_internals.COMPILER, lambda _: torch_internals.run_eagerly(patches) if self.active else None)

    def retire(self) -> None:
        self.active = False
        self.pop()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _, name, kind, call, extra = self._handlers.get(id(op)) or self._add_handler(op)
        if not self.active or (kind == VIEW and extra is None):
            return call(*args, **kwargs) if kwargs else call(*args)
        tracer = sys.gettrace() if _TRACING_IS_SLOW else None
        if tracer is not None:
            sys.settrace(None)
        try:
            result = self.run(name, kind, call, args, kwargs or {})
            if extra is not None:
                extra(args, kwargs or {}, result)
            return result
        finally:
            if tracer is not None:
                sys.settrace(tracer)

    def run(self, name: str, kind: int, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result = call(*args, **kwargs)
        if kind == FRESH and type(result) is _Tensor and result.layout is torch.strided:
            self.enter(result, None)
        else:
            self.enter_results(kind, result, args, None)
        return result

    def place_of(self, tensor: Any) -> int | None:
        return HOST if tensor.is_cpu else None if tensor.device.type in WITHOUT_MEMORY else DEVICE

    def block_of(self, tensor: Any) -> MemoryBlock | None:
        return self.ledger.find(storage_of(tensor))

    def enter_results(self, kind: int, result: Any, args: Any, place: int | None) -> None:
        if type(result) in (tuple, list):
            for each in result:
                self.enter_results(kind, each, args, place)
        elif not isinstance(result, _Tensor):
            return
        elif kind == FRESH or (kind == MAYBE_VIEW and storage_of(result) is not storage_of(args[0])):
            if result.layout is torch.strided:
                self.enter(result, place)
            else:
                for part in parts_of(result):
                    self.enter(part, place)
        elif kind == IN_PLACE:
            block = self.ledger.find(storage := storage_of(result))
            if block is not None and block.size != storage.nbytes() and storage.resizable():
                self.ledger.add(storage, storage.nbytes(), block.place, result.dtype, shape_of(result))

    def enter(self, tensor: Any, place: int | None) -> None:
        storage = storage_of(tensor)
        if storage is None or self.ledger.find(storage) is not None:
            return
        if place is None:
            place = self.place_of(tensor)
        elif tensor.is_meta:
            return
        if place is not None:
            self.ledger.add(storage, storage.nbytes(), place, tensor.dtype, shape_of(tensor))

    def count_copy(self, source: Any, target: Any, non_blocking: bool = False) -> None:
        """CUDA changes the dtype on the host, unless the copy is non-blocking."""
        start, end = self.place_of(source), self.place_of(target)
        if start != end and start is not None and end is not None:
            crossing = target if (end == DEVICE) != bool(non_blocking) else source
            if target.layout is torch.strided:
                size = target.numel() * crossing.element_size()
            else:
                size = sum(part.nbytes for part in parts_of(target))
            self.ledger.copy(end, size, crossing.dtype, shape_of(target), self.block_of(source), self.block_of(target))

    def _add_handler(self, op: Any) -> _Handler:
        name, kind, call = torch_internals.classify(op)
        return self._handlers.setdefault(id(op), (op, name, kind, call, self._extras.get(name)))

    def _converted(self, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self.count_copy(args[0], result, kwargs.get("non_blocking", False))

    def _copied(self, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if isinstance(args[1], _Tensor):
            self.count_copy(args[1], args[0], len(args) > 2 and args[2])

    def _copied_each(self, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        for target, source in zip(args[0], args[1], strict=True):
            self.count_copy(source, target, len(args) > 2 and args[2])

    def _read_scalar(self, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if self.place_of(args[0]) == DEVICE:
            self.ledger.copy(HOST, args[0].element_size(), args[0].dtype, (), self.block_of(args[0]))

    def _indexed(self, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if self.place_of(args[0]) == DEVICE:
            for index in args[1]:
                if index is not None and self.place_of(index) == HOST:
                    size = 8 * index.dim() * int(index.sum()) if index.dtype is torch.bool else index.nbytes
                    self.ledger.copy(DEVICE, size, index.dtype, index.shape, self.block_of(index))

    def _joined(self, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """``kept = torch.cat([kept, new])`` leaks without adding to the number of tensors."""
        ends = (self.block_of(part) for part in (args[0][0], args[0][-1]))
        if any(end and end.line is self.ledger.line and end.serial <= self.ledger.serial_at_line for end in ends):
            self.ledger.regrown.add(self.ledger.line)

    def _lifted(self, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Memory that no operator made: a list's, NumPy's, a file's or a worker's."""
        storage, known = storage_of(result), self.ledger.host_addresses
        if storage is None or self.ledger.find(storage) is not None or (place := self.place_of(result)) is None:
            return
        if place == DEVICE or storage.resizable() or known.setdefault(storage.data_ptr(), storage) is storage:
            block = self.ledger.add(storage, storage.nbytes(), place, result.dtype, shape_of(result))
            if place == DEVICE and len(args) == 1:  # torch.tensor(data, device=...) copies unseen.
                self.ledger.copy(DEVICE, block.size, result.dtype, shape_of(result), block)

    def _start_thread(self, start: Callable[[Any], None], thread: Any) -> None:
        """A mode belongs to one thread, and loaders copy batches on threads of their own."""
        inner = thread.run

        def run() -> None:
            del thread.run
            self.push()
            try:
                inner()
            finally:
                self.pop()

        if self.active and "run" not in vars(thread):
            thread.run = run
        start(thread)

    def _fetch(self, fetch: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        """Pause while a ``DataLoader`` loads a batch, once its first batches have not used the device.

        Loading runs a few tiny operators for each sample, and watching them would cost more than the training step.
        """
        history = vars(fetcher).setdefault("_stoker_history", _FetchHistory())
        history.batches += 1
        if history.batches > _FETCHES_WATCHED and not history.uses_device and self.active and self.is_pushed():
            return self._fetch_paused(history, lambda: fetch(fetcher, indices))
        events, lines = self.ledger.device_events, self.ledger.lines_run
        batch = fetch(fetcher, indices)
        history.uses_device |= self.ledger.device_events != events
        history.runs_users_lines |= self.ledger.lines_run != lines
        return batch

    def _fetch_paused(self, history: _FetchHistory, fetch: Callable[[], Any]) -> Any:
        tracer = None if history.runs_users_lines else sys.gettrace()
        self.pop()
        self._paused_threads.add(threading.get_ident())
        if tracer is not None:
            sys.settrace(None)
        try:
            batch = fetch()
            for _, leaf in arrays_in({"batch": batch}):
                if isinstance(leaf, _Tensor) and not torch_internals.is_view(leaf):  # A view may be of the dataset.
                    self.enter(leaf, None)
            return batch
        finally:
            history.uses_device = not self.resume()
            if tracer is not None:
                sys.settrace(tracer)

    def resume(self) -> bool:
        """Watch this thread again. False if it was not paused."""
        if threading.get_ident() not in self._paused_threads:
            return False
        self._paused_threads.remove(threading.get_ident())
        self.push()
        return True
