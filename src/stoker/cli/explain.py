"""``stoker explain``: run an unchanged script and say what each of its lines did to memory."""

from __future__ import annotations

import argparse
import os

from stoker.cli import script
from stoker.explain.memory.run import MemoryRun, capacity_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "stoker explain [--pretend-gpu SIZE] [--json FILE] [--html FILE] SCRIPT [ARGS ...]"
    parser.epilog = (
        "It follows torch, JAX and DGL. The steps are the lines of the script and of the modules in and below its "
        "folder. A script that fails or is interrupted keeps its traceback and exit status, and still gets a report."
    )
    parser.add_argument(
        "--pretend-gpu",
        type=_size,
        metavar="SIZE",
        help="run a CUDA script on the CPU, as if on a GPU with this much memory, such as 16GB (which means 16 GiB)",
    )
    script.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    words = script.program(args)
    watching = MemoryRun(pretend_gpu=args.pretend_gpu, script=os.path.abspath(words[0]) if words else None)
    return script.run(args, watching, watching.report)


def _size(text: str) -> int:
    try:
        size = capacity_of(text) or 0
    except ValueError:
        size = 0
    if size < 1024:  # "16" is a slip for 16GB.
        raise argparse.ArgumentTypeError(f"expected the card's memory with a unit, such as 16GB, not {text!r}")
    return size
