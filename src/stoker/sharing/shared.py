"""``stoker.share`` and the stand-in that it returns."""

from __future__ import annotations

import os
import pickle
import socket
import weakref
from typing import Any, NoReturn

from stoker.common.checks import check_count, check_flag
from stoker.errors import StokerError
from stoker.sharing.connection import ModelConnection, is_own_user
from stoker.sharing.merging import CallArguments
from stoker.sharing.modules import AttributePath, ModelPart, ModelWeights
from stoker.sharing.request_queue import RequestQueue
from stoker.sharing.server import Server
from stoker.transport import codec, parcel
from stoker.workers import services

DEFAULT_MAX_ROWS = 256

_owned: weakref.WeakValueDictionary[str, _Client] = weakref.WeakValueDictionary()


def share(model: Any, *, independent_rows: bool = False, max_rows: int | None = None) -> Shared:
    """Keep a model in this process, and return a stand-in through which workers call it.

    Use it for a model on a GPU, with at least two workers, so that one prepares a call while the other's runs. It
    works in :func:`stoker.map` and in every stoker loader that this process runs, but not with ``executor="ray"``.

    - Calls of the model, its methods and its submodules run here, one at a time, under ``torch.no_grad()``. The
      caller's autocast and inference modes do not carry over, so set them inside a shared function.
    - For a torch module or a method of one, the arguments are moved to the device of its first parameter. Any other
      function gets CPU data, and moves it itself.
    - Results are copies: tensors arrive on the CPU, and JAX arrays as NumPy arrays. So pool a large output inside a
      shared function. Return CUDA tensors without ``.cpu()``, so that their copy overlaps the next call. A model that
      uses other CUDA streams must have the current one wait for them.
    - Public attributes, such as ``config``, can be read but not set. ``device`` and the device of ``parameters()``
      read as the CPU, and ``to("cpu")`` and ``cpu()`` leave the model where it is.
    - An exception is raised in the caller, with this process's traceback. If a worker dies during a call, the model
      may see the same input twice.
    - The model draws from this process's random generators, which are not seeded for each batch. Put it in ``eval()``
      mode, and do not train it while workers call it.

    Args:
        model: A function, or any object whose methods the workers call.
        independent_rows: Promises that each row of a result depends only on the same row of the input. Calls that are
            waiting then run as one if they differ only in their rows, so pad to a few fixed lengths. The rows are the
            first axis of all arrays and tensors, or else the items of a list that is the first argument. A call with
            a list of arrays runs alone. Which calls merge depends on timing, so rounding can differ between runs.
        max_rows: The most rows in a merged call, 256 by default. A single larger call runs whole.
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
    server = Server(RequestQueue(model, int(max_rows or DEFAULT_MAX_ROWS) if independent_rows else 0))
    services.register(server)
    client = _owned[server.address] = _Client(server.address, server.pid, server)
    return Shared(client, ())


class _Client:
    """Sends this process's requests to one model. Each thread that is in a call has a connection of its own."""

    def __init__(self, address: str, owner: int, server: Server | None) -> None:
        self.address = address
        self.owner = owner
        self.parts: set[AttributePath] = set()
        """Paths that are known to be callable."""
        self._server = server
        self._idle: dict[int, list[ModelConnection]] = {}
        """Connections that are free, by pid: a fork inherits its parent's, closed."""
        weakref.finalize(self, _hang_up, self._idle).atexit = False

    @property
    def requests(self) -> RequestQueue | None:
        return self._server.requests if self._server is not None and self.owner == os.getpid() else None

    def ask(self, path: AttributePath, arguments: CallArguments | None) -> Any:
        if (requests := self.requests) is not None:
            return requests.ask(path, arguments)
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            connection = idle.pop()
        except IndexError:
            connection = self._connect()
        try:
            connection.send(connection.pack(path, arguments, "(args, kwargs)"))
            while (message := connection.receive(wait=True)) is None:
                if connection.channel.ended:
                    self._unanswered()
        except BaseException:
            connection.close()  # Its answer must not be taken for that of a later call.
            raise
        idle.append(connection)
        error, result = message
        if error is not None:
            raise error.rebuild()
        return codec.decode(*result)

    def _connect(self) -> ModelConnection:
        end, connection = socket.socket(socket.AF_UNIX), None
        try:
            end.settimeout(None)
            end.connect(self.address)
            if not is_own_user(end):
                raise ConnectionRefusedError
            connection = ModelConnection(end, pickle.Pickler)
            connection.handshake()
        except BaseException as error:
            (connection or end).close()
            if isinstance(error, (ConnectionError, FileNotFoundError)):
                self._unanswered()
            raise
        return connection

    def _unanswered(self) -> NoReturn:
        raise StokerError(
            f"The shared model does not answer. Its owner, process {self.owner}, serves it only while workers of "
            "its own stoker loaders or maps run. Call stoker.share() in the process that starts the workers."
        ) from None


def _hang_up(idle: dict[int, list[ModelConnection]]) -> None:
    for each in idle.get(os.getpid(), ()):
        each.close()


class Shared:
    """Passes calls and public attributes on to the model. Its own names are all private, so that it hides none."""

    __slots__ = ("__weakref__", "_client", "_path")

    def __init__(self, client: _Client, path: AttributePath) -> None:
        self._client = client
        self._path = path

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        return self._unwrap(self._client.ask(self._path, (positional, named)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Libraries probe for these, and should find no protocol here.
            raise AttributeError(f"A shared model's stand-in passes on public attributes only, not {name!r}.")
        path = (*self._path, name)
        return Shared(self._client, path) if path in self._client.parts else self._unwrap(self._client.ask(path, None))

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in Shared.__slots__:
            raise AttributeError(f"{name!r} cannot be set on a shared model's stand-in. Set it on the real model.")
        super().__setattr__(name, value)

    def _unwrap(self, answer: Any) -> Any:
        if type(answer) is ModelWeights:
            return (Shared(self._client, path) for path in answer.paths)
        if type(answer) is not ModelPart:
            return answer
        self._client.parts.add(answer.path)
        return Shared(self._client, answer.path)

    def __stoker_fingerprint__(self) -> Any:
        """The real model, for a cache's hash to follow."""
        if (requests := self._client.requests) is None:
            raise StokerError(f"The real model is in process {self._client.owner}. Only its stand-in is here.")
        return requests.find(self._path)

    def __reduce__(self) -> Any:
        if parcel.leaving_machine():
            raise parcel.Refusal(
                'is a stand-in from stoker.share, whose model stays in this process, where executor="ray" cannot '
                "reach it. Pass the model itself: each node then holds one copy, and worker_gpus=True gives each "
                "worker a GPU of its own."
            )
        return _reopen, (self._client.address, self._client.owner, self._path)

    def __getstate__(self) -> dict[str, Any]:
        """Keeps the search for an unpicklable part from going into the model."""
        return {}

    def __repr__(self) -> str:
        return ".".join((f"stoker.share(<model in process {self._client.owner}>)", *self._path))


def _reopen(address: str, owner: int, path: AttributePath) -> Shared:
    return Shared(_owned.setdefault(address, _Client(address, owner, None)), path)
