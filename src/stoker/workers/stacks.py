"""A worker's Python stack, written when it crashes or is asked, even from inside C code."""

from __future__ import annotations

import faulthandler
import linecache
import os
import re
import signal
import traceback
from typing import NoReturn

from stoker.system import libc
from stoker.workers import sampler

DUMP_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGXFSZ + 1) - 1

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FRAME = re.compile(r'\s*File "(.*)", line (\d+|\?+) in (.*)')
_OTHER_THREADS_SHOWN = 4


def record_to(fd: int) -> None:
    """In a worker: write the stack to ``fd`` on a fatal signal, on ``os._exit`` and on ``DUMP_SIGNAL``."""
    faulthandler.enable(fd, all_threads=False)
    faulthandler.unregister(DUMP_SIGNAL)
    faulthandler.register(DUMP_SIGNAL, fd, all_threads=True)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [DUMP_SIGNAL])
    # On the working thread the signal would cut short a sleep or a poll inside the user's C code.
    if libc.park_thread():
        signal.pthread_sigmask(signal.SIG_BLOCK, [DUMP_SIGNAL])
    real_exit, pid = os._exit, os.getpid()

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() == pid:
            faulthandler.dump_traceback(fd, all_threads=False)
        real_exit(status)

    os._exit = exit_with_stack


def record_exception(fd: int, error: BaseException) -> None:
    """Write, in faulthandler's form, the stack of an exception that ends the worker."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    os.write(
        fd,
        "".join(f'  File "{each.filename}", line {each.lineno} in {each.name}\n' for each in frames).encode(),
    )


def readable(dump: str) -> str:
    """faulthandler's text as a traceback: oldest call first, with source lines, without stoker's frames."""
    threads = [frames for block in dump.split("\n\n") if (frames := _frames(block))]
    if not threads:
        return ""
    *others, main = threads  # faulthandler lists the oldest thread last.
    others = [frames for frames in others if frames[-1][0] != sampler.__file__]
    lines = _describe(_called_by_stoker(main))
    for frames in others[-_OTHER_THREADS_SHOWN:]:
        lines += ["  Another thread of the worker:", *_describe(frames[:3])]
    return "\n".join(lines)


def _frames(block: str) -> list[tuple[str, ...]]:
    return [match.groups() for line in block.splitlines() if (match := _FRAME.match(line))]


def _called_by_stoker(frames: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Newest first. Beneath stoker's frames a forked worker still has those of the trainer."""
    frames = [frame for frame in frames if frame[2] != "exit_with_stack"]
    ours = next((at for at, frame in enumerate(frames) if frame[0].startswith(_PACKAGE)), len(frames))
    return frames[: max(ours, 1)]


def _describe(frames: list[tuple[str, ...]]) -> list[str]:
    lines = []
    for path, number, function in reversed(frames):
        lines.append(f'  File "{path}", line {number}, in {function}')
        if number.isdigit() and (source := linecache.getline(path, int(number)).strip()):
            lines.append(f"    {source}")
    return lines
