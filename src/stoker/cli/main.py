"""Parse the command line and hand over to one command.

A command is a module of this package, or the ``command`` module of a folder, with ``add_arguments(parser)`` and
``run(args) -> int``. A folder's ``__init__`` imports nothing, since measured processes import their part of it.
"""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from stoker import __version__
from stoker.errors import StokerError

COMMANDS = {
    "demo": "train a small CNN with torch's loader, then with stoker's, and compare",
    "explain": "run an unchanged script and say which of its lines took which memory",
    "doctor": "check the machine, or watch a script's first batches and say what is wrong",
    "pack": "turn a folder of images into one LMDB",
    "run": "run an unchanged script with stoker behind torch's and Grain's loaders",
    "tune": "sweep worker and thread counts for a loader and print the best",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="stoker", description="A fast data loader that does not hang.")
    parser.add_argument("--version", action="version", version=f"stoker {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if arguments[:1] == [name]:
            module = importlib.import_module(f"stoker.cli.{name}")
            if hasattr(module, "__path__"):
                module = importlib.import_module(".command", module.__name__)
            module.add_arguments(command)
    args = parser.parse_args(arguments)
    try:
        return int(module.run(args))
    except StokerError as error:
        print(f"stoker {args.command}: {error}", file=sys.stderr)
        return 1
