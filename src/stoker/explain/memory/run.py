"""``with stoker.explain() as run``."""

from __future__ import annotations

import contextlib
import re
import sys
import threading
from collections.abc import Iterator
from types import FrameType

from stoker.common.units import parse_size
from stoker.common.user_code import is_library
from stoker.errors import StokerError
from stoker.explain.memory import variables
from stoker.explain.memory.account import Account
from stoker.explain.memory.recorder import Recorder
from stoker.explain.memory.report import MemoryReport
from stoker.explain.memory.summary import summarise
from stoker.explain.memory.tracer import variables_of


class MemoryRun:
    """Watch what each step of a program does to host and GPU memory, inside ``with stoker.explain() as run:``.

    It follows torch, JAX and DGL. Unless you name steps with ``run.step``, each line of your code is a step, and counts
    only what happens outside the lines that it calls. Until the run ends:

    - ``torch.compile`` runs eagerly, and a debugger or coverage tool is set aside.
    - The kernel's record of the process's peak memory (``ru_maxrss``) is reset as lines go by. torch's is left alone.
    - Threads that began before the run are not followed. Other threads' tensors count towards the current line.
    - A compiled JAX function that is given NumPy arrays takes JAX's slower Python path, where the copies are counted.
      On JAX's CPU backend, its arrays count as the device's.

    With ``pretend_gpu``, ``torch.cuda`` reports one card. Tensors stay on the CPU, and stoker follows which of them
    would be on the card. Modules, backward passes, optimizers, autocast, ``GradScaler``, pinned loaders, CUDA streams,
    checkpoints, ``DataParallel`` and a single ``DistributedDataParallel`` rank run unchanged. Some things differ from a
    real card:

    - Copies and live tensors are counted. The cache is a model of torch's allocator with its default settings, and the
      context is a guess of 400 MiB. Lines that touch the card count only their arrays as host memory.
    - Attention with dropout, RNNs and operators that autocast keeps in float32 save other tensors than on CUDA. Peaks
      leave out the workspaces of cuDNN and cuBLAS.
    - An operator that mixes host and device tensors is not refused. ``untyped_storage().device`` says CPU, and what
      ``torch.equal`` and ``nonzero`` read back is not counted.
    - ``torch.device(0)`` with a bare number works only in the script's own files, on its main thread.
    - Checkpoints are written as the CPU's, and return to the card only with ``map_location`` or ``load_state_dict``.
    - Random numbers are the CPU's, and the profiler records only the CPU.

    Args:
        pretend_gpu: Run CUDA code on the CPU, as if on a card with this much memory: bytes, or a size such as
            ``"16GB"``, which means 16 GiB as on a card's box. None uses the machine's own devices.
    """

    def __init__(self, *, pretend_gpu: int | str | None = None, script: str | None = None) -> None:
        self._capacity = capacity_of(pretend_gpu)
        self._script = script
        self._open: tuple[Recorder, Account] | None = None
        self._report: MemoryReport | None = None
        self._frame: FrameType | None = None

    def __enter__(self) -> MemoryRun:
        if self._open is not None or self._report is not None:
            raise StokerError("This run has been used. Call stoker.explain() again for a new one.")
        self._frame = None if self._script else _users_frame()
        recorder = Recorder.current
        if recorder is None:
            recorder = Recorder(self._script or (self._frame or sys._getframe(1)).f_code.co_filename, self._capacity)
        else:
            self._join(recorder)
        self._open = recorder, Account(recorder.ledger, recorder.meter)
        recorder.accounts.append(self._open[1])
        if Recorder.current is None:
            recorder.start(self._frame)
        return self

    def __exit__(self, *error: object) -> None:
        assert self._open is not None
        recorder, account = self._open
        try:
            if recorder is Recorder.current:
                self._report = self.report()
        finally:
            self._open = self._frame = None
            recorder.accounts.remove(account)
            if not recorder.accounts and recorder is Recorder.current:
                recorder.stop()

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Count a ``with`` block as a step. Steps of one name are added up. A step inside another counts in both."""
        if self._open is None:
            raise StokerError("run.step() belongs inside `with stoker.explain() as run:`.")
        recorder, account = self._open
        recorder.cut(None)
        step = account.open_step(str(name), recorder.meter.level)
        entry = account.open[-1]
        recorder.ledger.steps += (step,)
        try:
            yield
        finally:
            if recorder is Recorder.current:
                recorder.cut(None)
            account.open.remove(entry)
            recorder.ledger.steps = tuple(each for each in recorder.ledger.steps if each is not step)

    def report(self) -> MemoryReport:
        """The ``MemoryReport`` of what has happened so far, or up to the end of the ``with`` block."""
        if self._report is not None:
            return self._report
        if self._open is None:
            raise StokerError("Nothing has been watched yet. Use `with stoker.explain() as run:`, then run.report().")
        recorder, account = self._open
        recorder.cut(None, exact=True)
        names = variables_of(self._frame) if self._frame else vars(sys.modules["__main__"]).copy()
        names = {name: value for name, value in names.items() if value is not self}
        variables.name_arrays(names, recorder.ledger, adopt=False, rename=True)
        return summarise(recorder, account)

    def _join(self, recorder: Recorder) -> None:
        if recorder.thread is not threading.current_thread():
            raise StokerError("Another thread is inside stoker.explain(). One run covers the whole process.")
        if self._capacity is not None and recorder.ledger.card is None:
            raise StokerError("pretend_gpu= cannot begin inside another run. Give it to the outer one.")
        recorder.cut(None, exact=True)


def capacity_of(size: int | str | None) -> int | None:
    """A card that is sold as 16GB has 16 GiB."""
    binary = re.sub(r"(?i)([kmgt])b?\s*$", r"\1iB", size) if isinstance(size, str) else size
    try:
        return parse_size(binary)
    except ValueError:
        raise ValueError(f'pretend_gpu must be the card\'s memory, in bytes or like "16GB", not {size!r}.') from None


def _users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame
