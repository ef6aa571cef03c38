"""The page of figures, and the chart that is drawn from it."""

import sys

import pytest

from benchmarks import __main__ as command
from benchmarks import headlines, page
from benchmarks.graph.__main__ import speed_table
from benchmarks.harness import CANNOT_RUN, Figure, Row, Target, markdown


@pytest.fixture
def copy(tmp_path):
    """The page without its figures."""
    path = tmp_path / "performance.md"
    path.write_text(page.BLOCK.sub(r"<!-- benchmarks.\g<command> -->\n<!-- end -->", page.PAGE.read_text()))
    return path


def chosen(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments])
    return list(command.chosen().values())


def test_the_chart_takes_stokers_first_figure_and_the_fastest_peer_of_a_cases_rows(copy):
    ours = [Figure("stoker", "auto", [1500]), Figure("stoker", "2 workers", [1700])]
    peers = [Figure("torch", "4 workers", [500]), Figure("spdl", "2 threads, OpenCV", [2000])]
    rows = [Row("500 x 375 JPEGs, 64 kB", "images/s", Target(peer.name), [peer], ours) for peer in peers]
    page.rewrite(copy, "images --case small", markdown(rows))
    [result] = headlines.results(copy)
    assert (result.stoker, result.peers, result.fastest) == (1500, {"torch": 500, "spdl": 2000}, "spdl")
    assert "SPDL 2,000 (stoker is 0.75x)" in headlines.table([result])


def test_the_chart_takes_the_drop_ins_column_of_the_graph_table(copy):
    peers = [Figure("DGL", "2 threads", [49.6]), Figure("PyG", "1 thread", [51.3])]
    rows = [
        Row("directed-fanout-features", "batches/s", Target("DGL", 2), peers, [Figure("stoker", "", [rate])])
        for rate in (235, 178, 242)
    ]
    page.rewrite(copy, "graph --case directed-fanout-features", "\n".join(speed_table(rows)))
    [result] = headlines.results(copy)
    assert (result.stoker, result.peers) == (178, {"DGL": 49.6, "PyG": 51.3})


def test_the_usual_machine_is_stated_once_and_any_other_under_its_table(copy):
    for name in ("table", "tokens", "counters"):
        page.record(copy, name, "old", "a laptop")
    page.record(copy, "table", "new", "a server")
    assert page.blocks(copy)["table"] == "new\n\nMeasured on: a server\n"
    assert copy.read_text().count("a laptop") == 1
    page.record(copy, "tokens", "new", "a server")
    assert page.blocks(copy)["counters"] == "old\n\nMeasured on: a laptop\n"
    assert copy.read_text().count("a server") == 1


def test_a_full_run_begins_with_the_charts_cases(monkeypatch):
    first = chosen(monkeypatch, "--headlines")
    assert set(first) == headlines.COMMANDS
    assert first + chosen(monkeypatch, "--start", str(len(first) + 1)) == chosen(monkeypatch)


def test_the_graph_case_is_skipped_without_its_peers_and_keeps_its_figures(monkeypatch, copy):
    monkeypatch.delenv("STOKER_DGL_PYTHON", raising=False)
    monkeypatch.setattr(command, "PAGE", copy)
    before = copy.read_text()
    assert command.run("graph --case directed-fanout-features") == CANNOT_RUN
    assert copy.read_text() == before
