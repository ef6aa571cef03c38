"""Decide on which side each operator's results would lie."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from typing import Any

import torch

from stoker.common.torch_internals import IN_PLACE, in_backward, storage_of
from stoker.explain.memory.ledger import DEVICE, HOST, ArrayLedger
from stoker.explain.memory.torch_ops import Ops, shape_of

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)

_CROSSING = frozenset({"copy_", "set_"})
_REFUSED = re.compile(r"you tried to allocate (\d+) bytes")
_Tensor = torch.Tensor


class _Intent(threading.local):
    target: int | None = None
    """Where the Python call that is under way wants its result."""
    last = HOST


class PretendOps(Ops):
    """Results follow their operands, unless the call names a device."""

    def __init__(self, ledger: ArrayLedger) -> None:
        super().__init__(ledger)
        self.intent = _Intent()

    def on_device(self, tensor: Any) -> bool:
        block = self.ledger.find(storage_of(tensor))
        return block is not None and block.place == DEVICE

    def place_of(self, tensor: Any) -> int | None:
        return DEVICE if self.on_device(tensor) else None if tensor.is_meta else HOST

    def placed(self, place: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if place == DEVICE:
            self.resume()
        before, self.intent.target = self.intent.target, place
        try:
            return function(*args, **kwargs)
        finally:
            self.intent.target = before

    def run(self, name: str, kind: int, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        intent = self.intent
        place = intent.target
        if (device := kwargs.get("device")) is not None and device.type == "cuda":
            kwargs, place = {**kwargs, "device": CPU}, DEVICE
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if place is None:
            place = self._place_of_operands(args)
        unstated = place is None
        if place is None:  # A backward formula makes its buffers beside the gradient, which it believes on the CPU.
            place = intent.last if in_backward() else HOST
        intent.last = place
        try:
            result = call(*args, **kwargs)
        except RuntimeError as error:
            if place == DEVICE and (refused := _REFUSED.search(str(error))):
                self._note_refusal(int(refused[1]))
            raise
        if name == "pack_padded_sequence":
            self.enter(result[1], HOST)
        if kind == IN_PLACE and place == DEVICE and isinstance(result, _Tensor):
            self._written(name, result)
        self.enter_results(kind, result, args, place)
        if unstated and isinstance(result, _Tensor) and (block := self.block_of(result)) is not None:
            block.tentative = True
        return result

    def _note_refusal(self, size: int) -> None:
        """What is too large for this machine may well be too large for the card."""
        ledger = self.ledger
        ledger.settle()
        if ledger.card is not None:
            ledger.card.check(size, ledger.live[DEVICE] + size, ledger.line)

    def _place_of_operands(self, values: Any) -> int | None:
        """The device if any tensor among the operands is there, and None if there is no tensor."""
        place = None
        for value in values:
            for each in value if type(value) is list and value and type(value[0]) is not int else (value,):
                if isinstance(each, _Tensor):
                    if self.on_device(each):
                        return DEVICE
                    place = HOST
        return place

    def _written(self, name: str, tensor: Any) -> None:
        block = self.ledger.find(storage := storage_of(tensor))
        if block is None or block.place == DEVICE:
            return
        if name not in _CROSSING or (block.tentative and block.serial > self.ledger.serial_at_line):
            # torch's C++ made this buffer beside its operand. CUDA would refuse most of these writes to the host.
            self.ledger.add(storage, storage.nbytes(), DEVICE, tensor.dtype, shape_of(tensor))
