"""Where one process's summary goes: to stderr, and to a file that no other process of the run writes."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

from stoker.cli.summary.request import Request
from stoker.cli.summary.summary import Summary
from stoker.cli.summary.tally import Entry
from stoker.explain import forms
from stoker.loader import ranks

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class Outlet:
    """Make it at the first loader: by the exit, the process group is gone."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._rank = _rank()
        if request.report or (request.awaited and not request.is_first_process):
            with contextlib.suppress(OSError):
                os.mkdir(request.folder, 0o700)
        self._path = None if request.report is None else self._claim(Path(request.report))

    def _claim(self, path: Path) -> Path:
        path = _tagged(path, f"rank{self._rank}") if self._rank else path
        try:
            Path(self._request.folder, path.name).touch(exist_ok=False)
        except OSError as error:
            if isinstance(error, FileExistsError) or not (self._request.is_first_process or self._rank):
                return _tagged(path, f"pid{os.getpid()}")
        return path

    def deliver(self, entries: list[Entry]) -> None:
        summary = Summary(entries, self._rank, has_peer="torch" in sys.modules or "grain" in sys.modules)
        lines = [] if self._request.quiet else summary.lines()
        try:
            if self._path is not None:
                forms.save(summary, self._path, summary.to_trace)
                lines += [] if self._request.quiet else [f"saved {self._path}"]
        except OSError as error:
            lines.append(f"cannot write {self._path}: {error.strerror}")
        who = "stoker" if self._rank is None else f"stoker, rank {self._rank}"
        text = "".join(f"{who}: {_printable(line)}\n" for line in lines)
        # One write keeps ranks' lines apart, and a failure leaves nothing in a buffer to change the exit status.
        if sys.__stderr__ is not None:  # Started without one, the descriptor may be a file of the program's.
            with contextlib.suppress(OSError):
                os.write(2, text.encode())


def _printable(line: str) -> str:
    """Names come from the program, and must neither break a line nor steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)


def _rank() -> int | None:
    """None if this process is not one of several."""
    if (shard := ranks.current()).world > 1:
        return shard.rank
    for names in _RANK_VARIABLES:
        rank, world = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and world.isdecimal() and int(world) > 1:
            return int(rank)
    return None


def _tagged(path: Path, tag: str) -> Path:
    """The tag goes before the ending, which decides the form."""
    if forms.form_of(path, traces=True) == forms.TRACE and path.suffix.lower() == ".json":
        return path.with_name(f"{path.name[: -len(forms.TRACE)] or 'trace'}.{tag}{forms.TRACE}")
    return path.with_name(f"{path.stem}.{tag}{path.suffix}")
