import re

import pytest

from benchmarks.page import blocks, rewrite
from tests.support import ROOT, run_script

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
SNIPPETS = [
    pytest.param(code, bool(as_script), id=f"{page.parent.name}-{page.stem}-{number}")
    for page in PAGES
    for number, (as_script, code) in enumerate(
        re.findall(r"```python( script)?\n(.*?)```", page.read_text(), re.DOTALL)
    )
]


@pytest.mark.parametrize(("code", "as_script"), SNIPPETS)
def test_a_snippet_runs_and_its_assertions_hold(code, as_script, tmp_path, monkeypatch):
    assert "assert " in code
    if as_script:
        run_script(tmp_path, code, env={"RAY_ADDRESS": "local"})  # Never a cluster that happens to be up.
        return
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "snippet"}
    exec(code, names)
    names.clear()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_benchmark_has_a_place_for_its_figures():
    programs = {path.parent.name for path in (ROOT / "benchmarks").glob("*/__main__.py")}
    assert {command.split()[0] for command in blocks()} == programs


def test_a_benchmark_rewrites_only_its_own_figures_and_takes_them_as_text(tmp_path):
    page, text = (
        tmp_path / "page.md",
        "a\n<!-- benchmarks.x -->\n{}\n<!-- end -->\nb\n<!-- benchmarks.x -q -->\n{}\n<!-- end -->",
    )
    page.write_text(text.format("old", "other"))
    rewrite(page, "x", "| \\1 |\n")
    assert page.read_text() == text.format("| \\1 |", "other")
