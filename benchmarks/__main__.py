"""Rerun every benchmark that needs no GPU, and rewrite its figures where the docs have them."""

import argparse
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import headlines

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"<!-- benchmarks\.(?P<command>[^\n]+?) -->\n.*?<!-- end -->", re.DOTALL)
"""A page's figures stand between these marks. The first names a benchmark and its arguments."""


def rewrite(page: Path, command: str, figures: str) -> None:
    def replace(block: re.Match) -> str:
        if block["command"] != command:
            return block[0]
        return f"<!-- benchmarks.{command} -->\n{figures.strip()}\n<!-- end -->"

    page.write_text(BLOCK.sub(replace, page.read_text()))


def blocks() -> list[tuple[Path, str]]:
    pages = sorted((ROOT / "docs").glob("*.md"))
    return [(page, block["command"]) for page in pages for block in BLOCK.finditer(page.read_text())]


def main() -> int:
    names = sorted({command.split()[0] for _, command in blocks()} - {"gpu"})  # That one writes its own page.
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--case", help="only the tables whose mark names this case")
    args, failed = parser.parse_args(), []
    for page, command in blocks():
        if command.split()[0] not in args.only or args.case not in (None, *command.split()):
            continue
        began = time.monotonic()
        arguments = [sys.executable, "-m", *shlex.split(f"benchmarks.{command}")]
        done = subprocess.run(arguments, stdout=subprocess.PIPE, text=True, cwd=ROOT)
        if done.returncode:
            failed.append(command)
        else:
            rewrite(page, command, done.stdout)
        print(f"benchmarks.{command} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    headlines.draw()
    if failed:
        print(f"These failed, and keep their old figures: {', '.join(failed)}.", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
