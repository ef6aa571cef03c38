"""Follow the lines of a user's own files, and the passes of their loops."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from stoker.common.user_code import is_library
from stoker.explain.memory.account import Account
from stoker.explain.memory.ledger import ArrayLedger
from stoker.explain.memory.source import Line, SourceFile

_EXPRESSIONS = frozenset({"<lambda>", "<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"})
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_BUILDERS = frozenset({"__init__", "forward"})  # Their loops pile up layers and activations on purpose.


class Tracer:
    """The user's files are ``main`` and those in and below its folder, installed packages aside."""

    def __init__(
        self, main: str, ledger: ArrayLedger, accounts: list[Account], move: Callable[[Line, Scope], None]
    ) -> None:
        """``move`` is told of each change of line, and the accounts of each loop."""
        self.ledger, self.accounts, self.move = ledger, accounts, move
        self.active = False
        self._main = main
        self._folder = os.path.dirname(os.path.abspath(main)).rstrip(os.sep) + os.sep
        self._source = functools.cache(self._read)
        self._earlier: Any = None
        self._adopted: list[tuple[FrameType, Any]] = []

    def start(self, frame: FrameType | None) -> None:
        """``frame`` and its callers are running already, so no call will announce them."""
        self.active, self._earlier = True, sys.gettrace()
        while frame is not None:
            if source := self._source(frame.f_code.co_filename):
                self._adopted.append((frame, frame.f_trace))
                frame.f_trace = Scope(self, source, frame).event
            frame = frame.f_back
        sys.settrace(self._on_call)

    def stop(self) -> None:
        if self.active:
            self.active = False
            sys.settrace(self._earlier)
        while self._adopted:
            frame, earlier = self._adopted.pop()
            frame.f_trace = earlier

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        source = self._source(frame.f_code.co_filename)
        return None if source is None or frame.f_code.co_name in _EXPRESSIONS else Scope(self, source, frame).event

    def _read(self, path: str) -> SourceFile | None:
        own = path == self._main or (path.startswith(self._folder) and not is_library(path))
        return SourceFile(path, path.removeprefix(self._folder)) if own else None


class Scope:
    """One call of a function of the user's. It holds the frame only during an event, or no local would be freed."""

    def __init__(self, tracer: Tracer, source: SourceFile, frame: FrameType) -> None:
        self._tracer, self._source = tracer, source
        self._caller = tracer.ledger.line
        self._line: Line | None = None
        self._number = 0
        self._loops: list[Line] = []
        self._follows_loops = not frame.f_code.co_flags & _SUSPENDS and frame.f_code.co_name not in _BUILDERS
        self._frame: FrameType | None = None
        self._copied = False
        self._shared = bool(frame.f_code.co_cellvars or frame.f_code.co_freevars)

    def variables(self, names: tuple[str, ...] | None) -> dict[str, Any]:
        assert self._frame is not None
        self._copied = True
        return variables_of(self._frame, names)

    def event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._tracer.active:
            return None
        if self._copied:
            _ = frame.f_locals  # Before Python 3.13 this is a copy, which would keep deleted variables alive.
        self._frame = frame
        try:
            if event == "line":
                self._arrive(frame.f_lineno or self._number)
            elif event == "return":
                self._tracer.move(self._caller, self)
                self._leave_loops(0)
        finally:
            self._frame = None
            if self._shared:  # Python writes the copy back, which would undo what another thread has just assigned.
                _ = frame.f_locals
        return self.event

    def _arrive(self, number: int) -> None:
        line, before = self._source.at(number), self._line
        again, self._number = number == self._number, number
        if line is before and not (again and line in line.body):
            return
        self._tracer.move(line, self)
        self._leave_loops(line.number)
        self._line = line
        # The end of a with block returns to its head, which is no new run of it.
        line.runs += before is None or line.number > before.number or bool(line.body)
        if self._loops and self._loops[-1] is line:
            for account in self._tracer.accounts:
                account.loops.count_pass(self.variables)
        elif line.body and self._follows_loops:
            self._loops.append(line)
            for account in self._tracer.accounts:
                account.loops.enter(line)

    def _leave_loops(self, number: int) -> None:
        while self._loops and not self._loops[-1].number <= number <= self._loops[-1].last:
            head = self._loops.pop()
            for account in self._tracer.accounts:
                account.loops.leave(midway=head is not self._line)


def variables_of(frame: FrameType, names: tuple[str, ...] | None = None) -> dict[str, Any]:
    inner, outer = frame.f_locals, frame.f_globals
    if names is None:
        return {name: value for name, value in {**outer, **inner}.items() if not str(name).startswith("_")}
    return {name: inner[name] if name in inner else outer.get(name) for name in names if name != "_"}
