"""Follow DGL's graphs, whose structure torch never sees. Every private name of DGL that explaining needs is here.

On a pretended GPU, DGL's C library is told that everything is on the CPU, and whatever a call returns is on the
device if one of its arguments was.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import dgl
from dgl._ffi.function import Function
from dgl._ffi.object import ObjectBase
from dgl._ffi.runtime_ctypes import DGLContext
from dgl.heterograph_index import HeteroGraphIndex
from dgl.ndarray import NDArray

from stoker.common.patches import Patches
from stoker.common.torch_internals import storage_of
from stoker.explain.memory.ledger import DEVICE, HOST, ArrayLedger

_CPU, _GPU = dgl.ndarray.cpu(0), dgl.ndarray.gpu(0)
_MARK = "_stoker_device_memory"
_CARRIERS = (NDArray, ObjectBase, Function)


def install(ledger: ArrayLedger, patches: Patches) -> None:
    graphs = _Graphs(ledger)
    patches.wrap(HeteroGraphIndex, "copy_to", graphs.copy_to)
    for backend in (dgl.backend, sys.modules["dgl.backend.pytorch.tensor"]):
        patches.wrap(backend, "zerocopy_to_dgl_ndarray", graphs.to_dgl)
        patches.wrap(backend, "zerocopy_from_dgl_ndarray", graphs.from_dgl)
    if ledger.card is None:
        return
    patches.wrap(Function, "__call__", graphs.call)
    patches.set(NDArray, "ctx", property(lambda array: _GPU if _on_device(array) else _CPU))
    patches.set(HeteroGraphIndex, "record_stream", lambda graph, stream: None)


def _on_device(value: Any) -> bool:
    if isinstance(value, _CARRIERS):
        return _MARK in value.__dict__
    if isinstance(value, (list, tuple)):
        return any(map(_on_device, value))
    return isinstance(value, DGLContext) and value.device_type == _GPU.device_type


def _arrays(graph: Any, layout: str) -> list[Any]:
    """Tensors over the arrays of one format that the graph has built."""
    found: list[Any] = []
    for edge_type in range(graph.number_of_etypes()):
        if layout == "coo":
            found += graph.edges(edge_type, "eid")[:2]
        else:
            found += graph.adjacency_matrix_tensors(edge_type, layout == "csc", "csr")[2:]
    return found


class _Graphs(threading.local):
    def __init__(self, ledger: ArrayLedger) -> None:
        self._ledger = ledger
        self._looking = False

    def copy_to(self, copy_to: Callable[..., Any], graph: Any, context: Any) -> Any:
        to = HOST if context.device_type == _CPU.device_type else DEVICE
        if graph.ctx.device_type == context.device_type:
            return copy_to(graph, context if self._ledger.card is None else _CPU)
        formats = graph.formats()
        if self._ledger.card is None:
            copy = copy_to(graph, context)
        else:
            # A graph of its own over the same arrays, so that formats built later belong to one side only.
            copy = self._unwatched(graph.formats, formats["created"] + formats["not created"])
            if to == DEVICE:
                self._hold(copy, fresh=True)
        for layout in formats["created"]:
            size = sum(array.nbytes for array in self._unwatched(_arrays, copy if to == HOST else graph, layout))
            self._ledger.copy(to, size, f"graph structure ({layout})", None)
        return copy

    def call(self, call: Callable[..., Any], function: Any, *args: Any) -> Any:
        if self._looking or not (_on_device(args) or _on_device(function)):
            return call(function, *args)
        result = call(function, *(_CPU if isinstance(each, DGLContext) else each for each in args))
        if isinstance(result, DGLContext):
            return _GPU
        if isinstance(result, HeteroGraphIndex):
            self._hold(result)
        elif isinstance(result, _CARRIERS):
            result.__dict__[_MARK] = {}
        if not isinstance(result, (int, str)):  # Sampling and message passing build formats as they need them.
            for each in args:
                if isinstance(each, HeteroGraphIndex) and _on_device(each):
                    self._hold(each)
        return result

    def to_dgl(self, convert: Callable[[Any], Any], tensor: Any) -> Any:
        array = convert(tensor)
        if tensor.is_cpu:
            self._ledger.host_addresses.setdefault(tensor.data_ptr(), storage_of(tensor))
        elif self._ledger.card is not None:
            array.__dict__[_MARK] = {}
            _OWNERS.setdefault(tensor.data_ptr(), storage_of(tensor))
        return array

    def from_dgl(self, convert: Callable[[Any], Any], array: Any) -> Any:
        tensor = convert(array)
        storage, known = storage_of(tensor), self._ledger.host_addresses
        if _on_device(array):
            owner = self._own(tensor, tensor.dtype, fresh=False)
            if owner is not storage:
                storage.__dict__[_MARK] = owner
                self._ledger.add(storage, 0, DEVICE, tensor.dtype, tensor.shape)
        elif tensor.is_cpu and not self._looking and known.setdefault(tensor.data_ptr(), storage) is storage:
            self._ledger.add(storage, tensor.nbytes, HOST, tensor.dtype, tensor.shape)
        return tensor

    def _hold(self, graph: Any, *, fresh: bool = False) -> None:
        held = graph.__dict__.setdefault(_MARK, {})
        for layout in self._unwatched(graph.formats)["created"]:
            if layout not in held:
                arrays = self._unwatched(_arrays, graph, layout)
                held[layout] = [self._own(array, f"graph structure ({layout})", fresh=fresh) for array in arrays]

    def _own(self, tensor: Any, kind: Any, *, fresh: bool) -> Any:
        """The storage that stands for these bytes in the ledger. Graphs and tensors share arrays freely."""
        owner = None if fresh or not tensor.numel() else _OWNERS.get(tensor.data_ptr())
        if owner is None:
            owner = _OWNERS[tensor.data_ptr()] = storage_of(tensor)
            self._ledger.add(owner, tensor.nbytes, DEVICE, kind, tensor.shape)
        return owner

    def _unwatched(self, function: Callable[..., Any], *args: Any) -> Any:
        before, self._looking = self._looking, True
        try:
            return function(*args)
        finally:
            self._looking = before


_OWNERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
