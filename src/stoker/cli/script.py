"""Run a user's script in this process as ``__main__``, and deliver a report however it ends."""

from __future__ import annotations

import argparse
import builtins
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from stoker.explain import forms


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # Or a flag of the script's could be refused as an ambiguous one of ours.
    parser.set_defaults(refuse=parser.error)
    parser.add_argument("--json", type=output_path, metavar="FILE", help="also write the report to this file, as JSON")
    parser.add_argument(
        "--html", type=output_path, metavar="FILE", help="also write the report to this file, as one HTML page"
    )
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT ARGS",
        help="a Python script and its own arguments; stoker's options go before it",
    )


def program(args: argparse.Namespace) -> list[str]:
    """The script and its arguments, or an empty list if none was named."""
    words: list[str] = args.program[1:] if args.program[:1] == ["--"] else args.program
    if words and not os.path.isfile(words[0]):
        args.refuse(f"there is no script {words[0]!r} in {os.getcwd()}")
    if words and any(path and path.exists() and path.samefile(words[0]) for path in (args.json, args.html)):
        args.refuse(f"the report would overwrite the script {words[0]!r}; name another file")
    return words


def run(args: argparse.Namespace, watching: AbstractContextManager[Any], report: Callable[[], forms.Reportable]) -> int:
    """Run the script inside ``watching``, deliver ``report()``, and return the script's exit code."""
    words = program(args)
    if not words:
        args.refuse(f"name the script to run, as in: stoker {args.command} train.py --epochs 3")
    pid = os.getpid()
    with _before_termination(lambda: deliver(args, report())), watching:
        error = execute(words)
    code = announce(error)
    if os.getpid() == pid:  # A child that the script forked ends here too.
        code = deliver(args, report(), code)
    if isinstance(error, KeyboardInterrupt):
        sys.excepthook = lambda *_: None
        raise error  # Python then ends by SIGINT, which tells a calling shell to stop too.
    return code


def deliver(args: argparse.Namespace, report: forms.Reportable, code: int = 0) -> int:
    """Write the files that ``--json`` and ``--html`` name, and print the text. Return ``code``, or 1 for a failure."""
    for path, ending in ((args.json, ".json"), (args.html, ".html")):
        try:
            if path is not None:
                forms.write(path, forms.FORMS[ending](report))
        except OSError as error:
            print(f"stoker {args.command}: cannot write {path}: {error.strerror}", file=sys.stderr)
            code = code or 1
    with contextlib.suppress(OSError, ValueError):  # The script may have closed it, or the reader has left.
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(str(report).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    return code


def output_path(text: str) -> Path:
    """Checked before the script runs, and absolute because the script may change directory."""
    path = Path(text).absolute()
    if path.suffix == ".py":
        raise argparse.ArgumentTypeError(f"expected a file for the report before the script, not {text!r}")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text!r}; name a file in a writable folder that exists")
    return path


def execute(words: list[str]) -> BaseException | None:
    """Run a script with its arguments, and return what it raised.

    The module stays in place afterwards: exit handlers, pickles and the report need its variables.
    """
    path = os.path.abspath(words[0])
    main = ModuleType("__main__")
    vars(main).update(__file__=path, __cached__=None, __builtins__=builtins)
    main.__loader__ = SourceFileLoader("__main__", path)
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:  # The script's name in what spawned workers send back.
        sys.modules["__mp_main__"] = main
    sys.argv = list(words)
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[:1] = [os.path.dirname(os.path.realpath(path))]
    try:
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        exec(code, vars(main))
    except BaseException as error:
        return error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
    return None


def announce(error: BaseException | None) -> int:
    """Print what Python would, and return its exit code."""
    if error is None:
        return 0
    if not isinstance(error, SystemExit):
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    if error.code is None or isinstance(error.code, int):
        return error.code or 0
    print(error.code, file=sys.stderr)
    return 1


@contextlib.contextmanager
def _before_termination(action: Callable[[], object]) -> Iterator[None]:
    """A scheduler's SIGTERM still ends the process by that signal, after ``action``."""

    def restore() -> None:
        if signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def handle(number: int, frame: Any) -> None:
        if signal.getsignal(signal.SIGTERM) is not handle:
            return  # The script's own handler is passing the signal on to what it takes for the default.
        restore()
        try:
            action()
        finally:
            signal.raise_signal(signal.SIGTERM)

    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, handle)
        os.register_at_fork(after_in_child=restore)
    try:
        yield
    finally:
        restore()
