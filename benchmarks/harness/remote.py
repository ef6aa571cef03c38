"""An object that lives in a fresh interpreter and runs only while it is being called."""

import os
import pkgutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness.cache import environment

ROOT = Path(__file__).parents[2]
CALL_TIMEOUT = 600.0
CLOSE_TIMEOUT = 20.0


class ContenderFailed(RuntimeError):
    """A remote object raised, died or did not answer."""


class Remote:
    """Build ``factory(*args)``, named as ``"module:callable"``, in a process of its own.

    Between calls the process and all its descendants are stopped by signal, so a contender that is not being
    timed neither takes CPU from another nor prefetches for its next turn. Nor does it claim cores in another's
    ledger, unless they are given the same one.
    """

    def __init__(self, factory: str, *args: Any, python: str = sys.executable, ledger: str | None = None) -> None:
        self._own_ledger = tempfile.TemporaryDirectory()
        ours, theirs = socket.socketpair()
        with theirs:
            # Not multiprocessing: its spawned children would start their own workers by spawn too.
            self._process = subprocess.Popen(
                [python, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                cwd=ROOT,
                env={**environment(), "STOKER_LEDGER_DIR": ledger or self._own_ledger.name},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
            )
        self.pid = self._process.pid
        self._connection = Connection(ours.detach())
        self._tree = [psutil.Process(self.pid)]
        try:
            self.call(factory, *args)
        except BaseException:
            self._kill()
            raise

    def call(self, method: str, *args: Any, timeout: float = CALL_TIMEOUT) -> Any:
        self._signal(signal.SIGCONT)
        try:
            self._connection.send((method, args))
            if not self._connection.poll(timeout):
                raise ContenderFailed(f"{method} did not return within {timeout:.0f} s.")
            error, value = self._connection.recv()
        except (EOFError, ConnectionError) as cause:
            raise ContenderFailed(f"The process died during {method}.") from cause
        finally:
            self._freeze()
        if error:
            raise ContenderFailed(f"{method} raised:\n{error}")
        return value

    def close(self) -> None:
        """Let the object's ``close()`` run, then kill whatever is left of the tree."""
        self._signal(signal.SIGCONT)
        self._connection.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(CLOSE_TIMEOUT)
        finally:
            self._kill()

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _freeze(self) -> None:
        root = self._tree[0]
        with suppress(psutil.NoSuchProcess):
            root.suspend()
            self._tree = [root, *root.children(recursive=True)]
        self._signal(signal.SIGSTOP)

    def _kill(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.wait()
        self._own_ledger.cleanup()

    def _signal(self, number: int) -> None:
        for process in self._tree:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


@contextmanager
def launched(makers: Mapping[Any, Callable[[], Remote]]) -> Iterator[dict[Any, Remote]]:
    """Start contenders all at once, and close them so too. Both are mostly the interpreter's work, and not timed."""
    with ThreadPoolExecutor(len(makers) or 1) as pool:
        futures = {name: pool.submit(make) for name, make in makers.items()}
        try:
            wait(futures.values())
            yield {name: future.result() for name, future in futures.items()}
        finally:
            list(pool.map(Remote.close, [each.result() for each in futures.values() if not each.exception()]))


def serve(descriptor: int) -> None:
    """The remote side: the first request builds the object, and each later one calls a method."""
    # If the driver is killed, the kernel hangs up on an orphaned group whose members are stopped.
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    connection = Connection(descriptor)
    target = None
    with suppress(EOFError, ConnectionError):
        while True:
            method, args = connection.recv()
            try:
                if target is None:
                    target, value = pkgutil.resolve_name(method)(*args), None
                else:
                    value = getattr(target, method)(*args)
                reply = (None, value)
            except Exception:
                reply = (traceback.format_exc(), None)
            connection.send(reply)
    if hasattr(target, "close"):
        target.close()
