"""The real model, and the order in which calls get to it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from stoker.errors import warn
from stoker.sharing import arrays, merging, modules
from stoker.sharing.merging import Arguments
from stoker.sharing.modules import Part, Path


class Call:
    __slots__ = ("arguments", "caller", "path", "reply", "shape")

    def __init__(
        self,
        path: Path,
        arguments: Arguments | None,
        reply: Callable[[Any, Exception | None], None],
        caller: Any = None,
    ) -> None:
        self.path = path
        self.arguments = arguments
        """None to read the attribute instead."""
        self.reply: Callable[[Any, Exception | None], None] | None = reply
        self.caller = caller
        self.shape: merging.Shape | None = None

    def settle(self, result: Any, error: Exception | None) -> None:
        """Once only, and before the model runs again: it may reuse its output's memory."""
        reply, self.reply = self.reply, None
        if reply is not None:
            reply(result, error)


class Desk:
    def __init__(self, model: Any, max_rows: int) -> None:
        """With ``max_rows`` of 0, no calls are merged."""
        self.model = model
        self._max_rows = max_rows
        self._gpu = modules.current_gpu()
        self._lock = threading.RLock()
        self._local: list[Call] = []
        self._divisible: dict[Path, bool] = {}
        """Learnt from calls that ran alone, so that a size that only happens to fit a merged call fools nobody."""

    def find(self, path: Path) -> Any:
        return functools.reduce(getattr, path, self.model)

    def enqueue(self, call: Call, waiting: list[Call]) -> None:
        if self._max_rows and call.arguments is not None:
            call.shape = merging.shape_of(call.arguments)
        waiting.append(call)

    def ask(self, path: Path, arguments: Arguments | None) -> Any:
        """For the owner's own threads. Whoever gets the model also runs the waiting calls that fit with its own."""
        answers: list[tuple[Any, Exception | None]] = []

        def reply(result: Any, error: Exception | None) -> None:
            # Another thread's call may overwrite the model's output while this one still reads it.
            answers.append((result if arguments is None else arrays.copied(result), error))

        call = Call(path, arguments, reply)
        self.enqueue(call, self._local)
        try:
            with self._lock:
                if not answers:
                    self.serve(call, self._local)
        finally:
            with contextlib.suppress(ValueError):
                self._local.remove(call)
        value, error = answers.pop()
        if error is None:
            return value
        try:
            raise error
        finally:
            del error

    def serve(self, first: Call, waiting: list[Call], most: int | None = None) -> None:
        """Settle ``first`` and those that fit with it, ``most`` in all. Nobody is kept waiting for a fuller batch."""
        with self._lock:
            group = self._group(first, waiting)[:most]
            for call in group:
                with contextlib.suppress(ValueError):
                    waiting.remove(call)
            if len(group) == 1 or not self._run_merged(group):
                for call in group:
                    self._run_alone(call)

    def _group(self, first: Call, waiting: list[Call]) -> list[Call]:
        group = [first]
        if first.shape is not None and self._divisible.get(first.path):
            rows = first.shape.rows
            for call in waiting.copy():
                shape = None if call is first or call.path != first.path else call.shape
                if shape is not None and shape.key == first.shape.key and rows + shape.rows <= self._max_rows:
                    group.append(call)
                    rows += shape.rows
        return group

    def _run_merged(self, group: list[Call]) -> bool:
        """False after any error: run alone, only the call that is at fault fails."""
        path, shapes = group[0].path, [call.shape for call in group if call.shape is not None]
        try:
            joined = merging.join([call.arguments for call in group if call.arguments is not None], shapes[0])
            results = self._divide(path, self._run(path, joined), [shape.rows for shape in shapes])
        except Exception:
            return False
        if not results:
            return False
        for call, result in zip(group, results, strict=True):
            call.settle(result, None)
        return True

    def _run_alone(self, call: Call) -> None:
        try:
            result = self._read(call.path) if call.arguments is None else self._run(call.path, call.arguments)
            if call.shape is not None and call.path not in self._divisible:
                self._divide(call.path, result, [call.shape.rows])
        except Exception as error:
            call.settle(None, error)
        else:
            call.settle(result, None)

    def _divide(self, path: Path, result: Any, counts: list[int]) -> list[Any]:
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

    def _run(self, path: Path, arguments: Arguments) -> Any:
        target = self.find(path)
        holder = getattr(target, "__self__", None) if path else None
        if modules.is_module(holder) and (answer := modules.call(holder, path, arguments)) is not None:
            return answer
        if (device := modules.device_of(target) or modules.device_of(self.model)) is not None:
            arguments = arrays.to_device(arguments, device)
        with modules.inference(self._gpu):
            result = target(*arguments[0], **arguments[1])
        if result is self.model or (holder is not None and result is holder):
            return Part(() if result is self.model else path[:-1])  # As from eval() or to().
        return modules.part_of(self.model, result) or arrays.to_host(result)

    def _read(self, path: Path) -> Any:
        if path[-1] == "device" and (device := modules.callers_device(self.find(path[:-1]))) is not None:
            return device
        value = self.find(path)
        return Part(path) if callable(value) else arrays.to_host(value)
