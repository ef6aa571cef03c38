"""``stoker run``: become the user's program, with stoker behind torch's and Grain's loaders.

The options travel in the environment, so they also reach the processes that the program starts.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from typing import Any, NoReturn, get_args

from stoker.cli import script
from stoker.cli.summary.request import VARIABLE, Request
from stoker.engine import options
from stoker.errors import StokerError
from stoker.explain import forms

_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "run_site")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "stoker run [--report FILE] [--quiet] [engine options] (SCRIPT | -m MODULE | LAUNCHER) [ARGS ...]"
    parser.allow_abbrev = False  # Or a flag of the script's could be refused as an ambiguous one of ours.
    parser.set_defaults(refuse=parser.error)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument(
        "--report",
        type=_report,
        metavar="FILE",
        help="save the loaders' reports; the name's ending chooses the form: .html, .json, .trace.json or .txt",
    )
    parser.add_argument("--quiet", action="store_true", help="print no summary when the program ends")
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT ARGS",
        help="a script, or a launcher such as torchrun, and its own arguments; stoker's options go before it",
    )
    about = "They apply to every loader of the program, as the options of the same names do in Python."
    add = parser.add_argument_group("engine options", about, argument_default=argparse.SUPPRESS).add_argument
    add("--workers", type=_count, metavar="N|auto", help="workers for each loader (default: its own num_workers)")
    add("--threads-per-worker", type=_count, metavar="N|auto", help="size of a worker's thread pools (default: auto)")
    add(
        "--executor",
        choices=get_args(options.ExecutorName),
        help="whether workers are processes, threads, or processes on a Ray cluster (default: auto)",
    )
    add(
        "--start",
        choices=get_args(options.StartMethod),
        help="whether workers are forks of the program, or come from a new interpreter (default: auto)",
    )
    add("--worker-gpus", action=argparse.BooleanOptionalAction, help="let workers see the GPUs, or hide them")
    add("--memory-limit", metavar="SIZE", help="the most memory for a loader's workers and batches, such as 8GB")
    add(
        "--seeding",
        choices=get_args(options.Seeding),
        help="seed each batch, so that the worker count changes nothing; or seed each worker, "
        "which gives torch's own random numbers (default: batch)",
    )
    add(
        "--on-error",
        choices=get_args(options.OnError),
        help="stop at a sample that fails, or go on without it (default: raise)",
    )
    add("--fill-batches", action="store_true", help="keep a batch's size when samples are skipped")
    add(
        "--reseed-generators",
        action="store_true",
        help="reseed the random generators that the dataset holds, for each batch",
    )
    add(
        "--no-check-replays",
        dest="check_replays",
        action="store_false",
        help="go on if an iterable dataset gives other data when it is read again, after a crash or a resume",
    )
    add(
        "--no-replace-transforms",
        dest="replace_transforms",
        action="store_false",
        help="run torchvision's own transforms in place of stoker's faster ones",
    )
    add("--retries", type=int, metavar="N", help="how often a batch is tried again if its worker dies (default: 2)")
    add("--timeout", type=float, metavar="SECONDS", help="fail after this long a wait for a batch (default: never)")


def run(args: argparse.Namespace) -> int:
    chosen = {name: value for name, value in vars(args).items() if name in options.LoaderOptions.__annotations__}
    try:
        options.Options(**chosen)
        command = _command(args.program, is_module=args.is_module)
    except (TypeError, ValueError) as error:
        args.refuse(str(error))
    _become(command, _environment(chosen, args.report, quiet=args.quiet))


def _command(program: list[str], *, is_module: bool) -> list[str]:
    program = program[1:] if program[:1] == ["--"] else program
    if not program:
        raise ValueError("name the script to run, as in: stoker run train.py --epochs 3")
    python = [sys.executable, *_interpreter_flags()]
    name = program[0]
    if is_module:
        return [*python, "-m", *program]
    if name.endswith((".py", ".pyc", ".pyz")) or os.path.exists(os.path.join(name, "__main__.py")):
        if not os.path.exists(name):
            raise ValueError(f"there is no script {name!r} in {os.getcwd()}")
        return [*python, *program]
    if os.path.isfile(name):
        return [os.path.abspath(name), *program[1:]] if os.access(name, os.X_OK) else [*python, *program]
    # This environment's launcher comes first: another one's Python may not have stoker.
    launcher = shutil.which(name, path=os.path.dirname(sys.executable)) or shutil.which(name)
    if launcher is None:
        raise ValueError(f"{name!r} is neither a script in {os.getcwd()} nor a command on PATH")
    return [launcher, *program[1:]]


def _interpreter_flags() -> list[str]:
    """Those of ``python -u -m stoker``, unless they would hide ``PYTHONPATH`` or ``sitecustomize``."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        return []
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags and (last := re.fullmatch(r"-([bBdiOPqsuvx]*)[mc]", flags[-1])):
        flags[-1:] = [f"-{last[1]}"] if last[1] else []
    return flags


def _environment(chosen: dict[str, Any], report: str | None, *, quiet: bool) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [_SITE, os.environ.get("PYTHONPATH")]))
    folder = os.path.join(tempfile.gettempdir(), f"stoker-run-{os.urandom(8).hex()}")
    summary = "" if quiet and report is None else json.dumps(Request(os.getpid(), folder, report, quiet))
    return {**os.environ, "PYTHONPATH": path, "STOKER_RUN_OPTIONS": json.dumps(chosen), VARIABLE: summary}


def _become(command: list[str], environment: dict[str, str]) -> NoReturn:
    """With no process in between, signals and the exit status are the program's own."""
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, and a shell script would inherit that.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execve(command[0], command, environment)
    except OSError as error:
        raise StokerError(f"cannot run {command[0]}: {error.strerror}") from error


def _report(text: str) -> str:
    path = script.output_path(text)
    try:
        forms.form_of(text, traces=True)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return str(path)


def _count(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number or auto, not {text!r}")
    return text if text == "auto" else int(text)
