"""``stoker.share`` and the stand-in that it returns."""

from __future__ import annotations

import os
import pickle
import socket
import weakref
from typing import Any, NoReturn

from stoker.common.checks import check_count, check_flag
from stoker.errors import StokerError
from stoker.sharing import line
from stoker.sharing.desk import Desk
from stoker.sharing.line import Line
from stoker.sharing.merging import Arguments
from stoker.sharing.modules import Part, Path, Weights
from stoker.sharing.server import Server
from stoker.transport import codec, parcel
from stoker.workers import services

DEFAULT_MAX_ROWS = 256

_owned: weakref.WeakValueDictionary[str, _Route] = weakref.WeakValueDictionary()


def share(model: Any, *, independent_rows: bool = False, max_rows: int | None = None) -> Shared:
    """A stand-in that workers call like ``model``, while the one real model stays in this process.

    Calls run one at a time, without gradients. Tensors are moved to a torch module's device, and results back.
    With ``independent_rows``, waiting calls are merged into batches of up to ``max_rows`` rows, 256 by default.
    """
    check_flag("independent_rows", independent_rows)
    if max_rows is not None:
        check_count("max_rows", max_rows, 1)
        if not independent_rows:
            raise ValueError("max_rows bounds merged calls, and none are merged without independent_rows=True.")
    if isinstance(model, Shared):
        model = model.__stoker_fingerprint__()
    if not callable(model) and type(model).__module__ == "builtins":
        raise TypeError(f"stoker.share takes a model or a function, not a {type(model).__name__}.")
    server = Server(Desk(model, int(max_rows or DEFAULT_MAX_ROWS) if independent_rows else 0))
    services.register(server)
    route = _owned[server.address] = _Route(server.address, server.pid, server)
    return Shared(route, ())


class _Route:
    """This process's way to one model. Each thread that is in a call has a line of its own."""

    def __init__(self, address: str, owner: int, server: Server | None) -> None:
        self.address = address
        self.owner = owner
        self.parts: set[Path] = set()
        """Paths that are known to be callable."""
        self._server = server
        self._idle: dict[int, list[Line]] = {}
        """By pid, since a fork inherits its parent's as closed ones."""
        weakref.finalize(self, _hang_up, self._idle).atexit = False

    @property
    def desk(self) -> Desk | None:
        return self._server.desk if self._server is not None and self.owner == os.getpid() else None

    def ask(self, path: Path, arguments: Arguments | None) -> Any:
        if (desk := self.desk) is not None:
            return desk.ask(path, arguments)
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            owner = idle.pop()
        except IndexError:
            owner = self._connect()
        try:
            owner.send(owner.pack(path, arguments, "(args, kwargs)"))
            while (message := owner.receive(wait=True)) is None:
                if owner.channel.ended:
                    self._unanswered()
        except BaseException:
            owner.close()  # Its answer must not be taken for that of a later call.
            raise
        idle.append(owner)
        raised, result = message
        if raised is not None:
            raise raised.rebuild()
        return codec.decode(*result)

    def _connect(self) -> Line:
        connection, owner = socket.socket(socket.AF_UNIX), None
        try:
            connection.settimeout(None)
            connection.connect(self.address)
            if not line.is_own_user(connection):
                raise ConnectionRefusedError
            owner = Line(connection, pickle.Pickler)
            owner.greet()
        except BaseException as error:
            (owner or connection).close()
            if isinstance(error, (ConnectionError, FileNotFoundError)):
                self._unanswered()
            raise
        return owner

    def _unanswered(self) -> NoReturn:
        raise StokerError(
            f"The shared model does not answer. Its owner, process {self.owner}, serves it only while workers of "
            "its own stoker loaders or maps run. Call stoker.share() in the process that starts the workers."
        ) from None


def _hang_up(idle: dict[int, list[Line]]) -> None:
    for each in idle.get(os.getpid(), ()):
        each.close()


class Shared:
    """Calls, methods and public attributes are the model's. It has no public name of its own to hide one."""

    __slots__ = ("__weakref__", "_path", "_route")

    def __init__(self, route: _Route, path: Path) -> None:
        self._route = route
        self._path = path

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        return self._opened(self._route.ask(self._path, (positional, named)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Libraries probe for these, and should find no protocol here.
            raise AttributeError(f"A shared model's stand-in passes on public attributes only, not {name!r}.")
        path = (*self._path, name)
        return Shared(self._route, path) if path in self._route.parts else self._opened(self._route.ask(path, None))

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in Shared.__slots__:
            raise AttributeError(f"{name!r} cannot be set on a shared model's stand-in. Set it on the real model.")
        super().__setattr__(name, value)

    def _opened(self, answer: Any) -> Any:
        if type(answer) is Weights:
            return (Shared(self._route, path) for path in answer.paths)
        if type(answer) is not Part:
            return answer
        self._route.parts.add(answer.path)
        return Shared(self._route, answer.path)

    def __stoker_fingerprint__(self) -> Any:
        """The real model, for a cache's hash to follow."""
        if (desk := self._route.desk) is None:
            raise StokerError(f"The real model is in process {self._route.owner}. Only its stand-in is here.")
        return desk.find(self._path)

    def __reduce__(self) -> Any:
        if parcel.leaving_machine():
            raise parcel.Refusal(
                'is a stand-in from stoker.share, whose model stays in this process, where executor="ray" cannot '
                "reach it. Pass the model itself: each node then holds one copy, and worker_gpus=True gives each "
                "worker a GPU of its own."
            )
        return _reopen, (self._route.address, self._route.owner, self._path)

    def __getstate__(self) -> dict[str, Any]:
        """The search for the part that a pickler refused ends here."""
        return {}

    def __repr__(self) -> str:
        return ".".join((f"stoker.share(<model in process {self._route.owner}>)", *self._path))


def _reopen(address: str, owner: int, path: Path) -> Shared:
    return Shared(_owned.setdefault(address, _Route(address, owner, None)), path)
