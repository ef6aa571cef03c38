"""``RequestQueue``: runs the requests for one model in turn, and merges those that fit together."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stoker.device import copies
from stoker.errors import warn
from stoker.sharing import arrays, merging, modules, overlap
from stoker.sharing.merging import CallArguments
from stoker.sharing.modules import AttributePath, ModelPart
from stoker.sharing.overlap import PendingResult, SentArguments
from stoker.workers import gpus

if TYPE_CHECKING:
    from stoker.device.host import Computation


@dataclasses.dataclass(eq=False, slots=True)
class ModelRequest:
    """A call of the model or of a part of it, or a read of an attribute."""

    path: AttributePath
    arguments: Any
    """``CallArguments``, or None to read the attribute instead."""
    reply: Callable[[Any, Exception | None], None] | None
    caller: Any = None
    signature: merging.Signature | None = None
    sent: SentArguments | None = None

    def answer(self, result: Any, error: Exception | None) -> None:
        """Only the first answer counts. Give it before the model runs again, which may reuse its output's memory."""
        reply, self.reply = self.reply, None
        if reply is not None:
            reply(result, error)


class RequestQueue:
    def __init__(self, model: Any, max_rows: int) -> None:
        """With ``max_rows`` of 0, no calls are merged."""
        self.model = model
        self._max_rows = max_rows
        self._gpu = modules.current_gpu()
        self._transfer_to = functools.cache(copies.transfer_to)
        self._lock = threading.RLock()
        self._local: list[ModelRequest] = []
        self._computation: Computation | None = None
        """The last call's kernels. The model is not free until they have ended."""
        self._inputs: Any = None
        """Outlive a call that fails: after an error in a kernel, torch aborts the process if they are freed."""
        self._divisible: dict[AttributePath, bool] = {}
        """Whether a path's results have one row for each input row. Nothing merges before a lone call shows so."""

    def find(self, path: AttributePath) -> Any:
        return functools.reduce(getattr, path, self.model)

    def enqueue(self, request: ModelRequest, waiting: list[ModelRequest]) -> None:
        if self._max_rows and request.arguments is not None:
            request.signature = merging.signature_of(request.arguments)
        waiting.append(request)

    def send_ahead(self, request: ModelRequest) -> None:
        """Start to copy a waiting call's tensors. If that fails, it is tried again in the call's turn."""
        if request.arguments is not None and gpus.cuda_has_started():
            with contextlib.suppress(Exception):
                if modules.is_cuda(device := self._device_for(self.find(request.path))):
                    request.sent = self._send(request, device)

    def _send(self, request: ModelRequest, device: Any) -> SentArguments:
        transfer = self._transfer_to(device)
        assert transfer is not None
        return SentArguments(request.arguments, device, transfer)

    def _arguments_on(self, request: ModelRequest, device: Any) -> Any:
        """What was sent ahead serves once, since the model may change it, and only if the model has not moved."""
        sent, request.sent = request.sent, None
        if not modules.is_cuda(device):
            return request.arguments
        return (sent if sent is not None and sent.device == device else self._send(request, device)).receive()

    def ask(self, path: AttributePath, arguments: CallArguments | None) -> Any:
        """For the owner's threads. The one that gets the lock also runs the requests that merge with its own."""
        answers: list[tuple[Any, Exception | None]] = []

        def reply(result: Any, error: Exception | None) -> None:
            # Another thread's call may overwrite the model's output while this one still reads it.
            is_safe = arguments is None or isinstance(result, PendingResult)
            answers.append((result if is_safe else arrays.copied(result), error))

        request = ModelRequest(path, arguments, reply)
        self.enqueue(request, self._local)
        try:
            with self._lock:
                if not answers:
                    self.serve(request, self._local)
                # Under the lock, since a copy on this thread would ruin a graph that another's call is capturing.
                if isinstance(result := answers[0][0], PendingResult):
                    return arrays.copied(result.fetch())  # The caller may keep it, and pinned memory is scarce.
        finally:
            with contextlib.suppress(ValueError):
                self._local.remove(request)
        value, error = answers.pop()
        if error is None:
            return value
        try:
            raise error
        finally:
            del error

    def serve(self, first: ModelRequest, waiting: list[ModelRequest], most: int | None = None) -> None:
        """Answer ``first`` and the requests that merge with it, ``most`` in all. It never waits for a fuller batch."""
        with self._lock:
            if self._computation is not None:
                self._computation.wait()
            group = self._group(first, waiting)[:most]
            for request in group:
                with contextlib.suppress(ValueError):
                    waiting.remove(request)
            if len(group) == 1 or not self._run_merged(group):
                for request in group:
                    self._run_alone(request)

    def _group(self, first: ModelRequest, waiting: list[ModelRequest]) -> list[ModelRequest]:
        group = [first]
        if first.signature is not None and self._divisible.get(first.path):
            rows = first.signature.rows
            for request in waiting.copy():
                own = None if request is first or request.path != first.path else request.signature
                if own is not None and own.key == first.signature.key and rows + own.rows <= self._max_rows:
                    group.append(request)
                    rows += own.rows
        return group

    def _run_merged(self, group: list[ModelRequest]) -> bool:
        """False after any error. The requests then run one by one, so that only the one at fault fails."""
        path, signatures = group[0].path, [request.signature for request in group if request.signature is not None]
        try:
            results = self._divide(path, self._run(group), [signature.rows for signature in signatures])
        except Exception:
            return False
        if not results:
            return False
        for request, result in zip(group, results, strict=True):
            request.answer(result, None)
        return True

    def _run_alone(self, request: ModelRequest) -> None:
        path, arguments = request.path, request.arguments
        try:
            result = self._read(path) if arguments is None else self._run([request])
            if request.signature is not None and path not in self._divisible:
                self._divide(path, result, [request.signature.rows])
        except Exception as error:
            request.answer(None, error)
        else:
            request.answer(result, None)

    def _divide(self, path: AttributePath, result: Any, counts: list[int]) -> list[Any]:
        if isinstance(result, PendingResult):
            return [result._replace(tree=part) for part in self._divide(path, result.tree, counts)]
        try:
            results = merging.divide(result, counts)
        except merging.Ambiguous:
            return []
        except merging.Indivisible as part:
            self._divisible[path] = False
            warn(
                f"Calls of {'.'.join(('the shared model', *path))} are not merged, because {part} does not have one "
                "row for each row of the input. Share a function that returns only rows, or drop independent_rows."
            )
            return []
        self._divisible[path] = True
        return results

    def _device_for(self, target: Any) -> Any:
        return modules.device_of(target) or modules.device_of(self.model)

    def _run(self, group: list[ModelRequest]) -> Any:
        path, arguments, signature = group[0].path, group[0].arguments, group[0].signature
        target = self.find(path)
        holder = getattr(target, "__self__", None) if path else None
        if modules.is_module(holder) and (answer := modules.call(holder, path, arguments)) is not None:
            return answer
        device = self._device_for(target)
        calls = [self._arguments_on(request, device) for request in group]
        self._inputs = calls if modules.is_cuda(device) else None
        arguments = calls[0] if signature is None or len(calls) == 1 else merging.join(calls, signature)
        if device is not None:
            arguments = arrays.to_device(arguments, device)
        with modules.inference(device.index if modules.is_cuda(device) else self._gpu):
            result = target(*arguments[0], **arguments[1])
        if result is self.model or (holder is not None and result is holder):
            answer = ModelPart(() if result is self.model else path[:-1])  # As from eval() or to().
        elif gpus.cuda_has_started() and (answer := overlap.pending(result)) is not None:
            self._computation = answer.computation
        else:
            answer = modules.part_of(self.model, result) or arrays.to_host(result)
        self._inputs = None
        return answer

    def _read(self, path: AttributePath) -> Any:
        if path[-1] == "device" and (device := modules.callers_device(self.find(path[:-1]))) is not None:
            return device
        value = self.find(path)
        return ModelPart(path) if callable(value) else arrays.to_host(value)
