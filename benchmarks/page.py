"""The blocks of figures in docs/performance.md."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"
BLOCK = re.compile(r"<!-- benchmarks\.(?P<command>[^\n]+?) -->\n(?P<figures>.*?)<!-- end -->", re.DOTALL)
"""Figures stand between these marks. The first names a benchmark and its arguments."""
MACHINE = re.compile(r"(?<=<!-- machine -->\n).*")
"""What the figures were measured on, unless their block ends with another machine."""
OWN_MACHINE = re.compile(r"\n\nMeasured on: (.*)\n?\Z")


def blocks(page: Path = PAGE) -> dict[str, str]:
    """Each block's figures by its command, in the page's order."""
    return {block["command"]: block["figures"] for block in BLOCK.finditer(page.read_text())}


def rewrite(page: Path, command: str, figures: str) -> None:
    _save(page, _with(page.read_text(), command, figures))


def record(page: Path, command: str, figures: str, machine: str) -> None:
    """Rewrite a block. The machine of most blocks is stated once, and each other block states its own."""
    text, measured = page.read_text(), {}
    for name, old in blocks(page).items():
        if old.strip() and not name.startswith("gpu"):  # Those always state their card.
            own = OWN_MACHINE.search(old)
            measured[name] = (old[: own.start()], own[1]) if own else (old, MACHINE.search(text)[0])
    measured[command] = (figures, machine)
    [(usual, _)] = Counter(each for _, each in measured.values()).most_common(1)
    for name, (body, each) in measured.items():
        text = _with(text, name, body if each == usual else f"{body.strip()}\n\nMeasured on: {each}")
    _save(page, MACHINE.sub(lambda _: usual, text))


def _with(text: str, command: str, figures: str) -> str:
    new = f"<!-- benchmarks.{command} -->\n{figures.strip()}\n<!-- end -->"
    return BLOCK.sub(lambda block: new if block["command"] == command else block[0], text)


def _save(page: Path, text: str) -> None:
    """An interrupt leaves the old page or the new one."""
    partial = page.with_suffix(".partial")
    partial.write_text(text)
    partial.replace(page)
