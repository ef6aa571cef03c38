"""``stoker pack``: turn a folder of images into one LMDB."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from stoker.cli import numbers
from stoker.common.text import printable
from stoker.errors import StokerError, require
from stoker.system.limits import usable_workers

_LARGEST_JPEG_SIDE = 65_500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("src", metavar="SRC", help="a folder with a subfolder for each class, or anything else that Images reads")
    add("dst", metavar="DST", help="the LMDB to make, which stoker.sources.Images then reads")
    add("--labels", metavar="FILE", help="a file with a key and a label on each line (default: the folders' names)")
    add(
        "--max-side",
        type=numbers.whole(1, _LARGEST_JPEG_SIDE),
        metavar="PIXELS",
        help="shrink images with a longer side to this, and store them as JPEG (default: shrink none)",
    )
    add(
        "--quality", type=numbers.whole(1, 100), default=95, help="JPEG quality of shrunk images (default: %(default)s)"
    )
    add("--workers", type=numbers.whole(1, 1024), metavar="N", help="threads to pack with (default: one for each core)")
    add(
        "--on-error",
        choices=("raise", "skip"),
        default="raise",
        help="stop at an image that cannot be read, or name it and go on (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    lmdb = require("lmdb", "images")
    try:
        with _ending_tidily():
            print(_pack(args))
    except KeyboardInterrupt:
        print(f"stoker pack: stopped, and {args.dst} was not made.", file=sys.stderr)
        return 130
    except (OSError, ValueError, lmdb.Error) as error:
        raise StokerError(str(error)) from error
    return 0


def _pack(args: argparse.Namespace) -> str:
    from stoker.sources.images.opening import open_collection
    from stoker.sources.images.packing import Packing, pack

    images, target = open_collection(args.src, args.labels), os.path.abspath(args.dst)
    total = len(images.index.keys)
    how = Packing(args.max_side, args.quality, args.workers or usable_workers())
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress:
        task = progress.add_task("Packing", total=total)

        def report(error: Exception | None) -> None:
            if error is not None:
                text = error.args[0] if isinstance(error, KeyError) else str(error)
                if args.on_error == "raise":
                    raise StokerError(f"{text} Replace it, or pass --on-error skip. {args.dst} was not made.")
                progress.console.out(f"Skipped: {printable(text)}", highlight=False)
            progress.advance(task)

        count = pack(images, target, how, report)
    size = os.path.getsize(os.path.join(target, "data.mdb"))
    skipped = f" Skipped {total - count:,}." if count < total else ""
    return f"Packed {count:,} images into {args.dst} ({size / 1e6:,.1f} MB).{skipped}"


@contextmanager
def _ending_tidily() -> Iterator[None]:
    """A scheduler's SIGTERM removes the partial work, as Ctrl-C does."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
