"""Parse the command line and hand over to one command.

A command is a module of this package, or the ``command`` module of a folder, with ``add_arguments(parser)`` and
``run(args) -> int``. A folder's ``__init__`` imports nothing, since measured processes import their part of it.
"""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Collection, Sequence
from types import ModuleType

from stoker import __version__
from stoker.errors import StokerError

COMMANDS = {
    "demo": "What would I gain? Trains a small CNN with torch's loader, then with stoker's, and compares them.",
    "run": "Is my script faster with stoker? Runs it unchanged, with stoker behind torch's and Grain's loaders.",
    "doctor": "What is wrong with this script or machine? Watches the first batches, and names each fault or hang.",
    "explain": "Where did the memory go? Runs a script, and says which line took which host and GPU memory.",
    "tune": "How many workers should I use? Times a script's loader with several counts, and prints the best.",
    "pack": "Are many small image files slow to read? Turns a folder of images into one LMDB.",
}
_EPILOG = (
    "Why is loading slow? In a program that uses stoker, print(loader.report()) says what limits the loader. "
    "'stoker doctor' gives that report without a change to the script, also for torch's own loader. "
    "'stoker COMMAND --help' describes a command's arguments."
)


def build_parser(complete: Collection[str] = tuple(COMMANDS)) -> argparse.ArgumentParser:
    """The whole parser, from which the manual's reference is made.

    Only the commands in ``complete`` are imported and get their arguments.
    """
    parser = argparse.ArgumentParser(
        prog="stoker", description="A fast data loader that does not hang.", epilog=_EPILOG
    )
    parser.add_argument("--version", action="version", version=f"stoker {__version__}", help="print the version")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in complete:
            _module_of(name).add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    args = build_parser(arguments[:1]).parse_args(arguments)
    try:
        return int(_module_of(args.command).run(args))
    except StokerError as error:
        print(f"stoker {args.command}: {error}", file=sys.stderr)
        return 1


def _module_of(command: str) -> ModuleType:
    module = importlib.import_module(f"stoker.cli.{command}")
    return importlib.import_module(".command", module.__name__) if hasattr(module, "__path__") else module
