"""The release's other pickles and its files."""

import contextlib
import json
import os
import re
import shutil
import time
from pathlib import Path

import pytest

import stoker
from tests.released import results, sources
from tests.released.stored import ARTEFACTS, leaves, recorded, unpickled

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")  # Of skipped samples.


@pytest.mark.parametrize("name", sources.SOURCES)
def test_a_source_gives_the_same_batches_when_made_and_when_unpickled(name):
    expected = recorded("sources")[name]
    assert sources.contents(sources.SOURCES[name]()) == expected
    for moment in ("fresh", "used"):
        assert sources.contents(unpickled(f"sources/{name}/{moment}")) == expected


@pytest.mark.parametrize("name", results.PICKLED)
def test_a_pickled_result_keeps_its_values(name):
    _, as_data = results.PICKLED[name]
    old, new = leaves(recorded("results")[name]), leaves(as_data(unpickled(f"results/{name}")))
    assert {path: new.get(path) for path in old} == old


@pytest.mark.parametrize("name", ["report", "memory-report"])
def test_a_pickled_report_can_be_shown(name):
    report = unpickled(f"results/{name}")
    code = recorded("results")[name]["findings"][0]["code"]
    assert code in str(report)
    assert code in report.to_html()


def test_the_pickled_result_of_a_map_reads_its_files():
    shutil.copytree(ARTEFACTS / "rows", Path("rows", ".stoker", recorded("results")["rows"]))
    assert list(unpickled("results/rows")) == ["0", "1", "2"]


def test_reports_and_plans_keep_their_keys():
    new = results.report_keys()
    for name, keys in recorded("files")["keys"].items():
        assert set(keys) <= set(new[name]), name


def test_a_pack_has_the_rows_of_the_folder_that_was_packed():
    packed = sources.images("pack")
    assert (list(packed.keys), packed.classes) == (sources.PICTURES, ["cat", "dog"])
    assert sources.contents(packed)[1:] == recorded("sources")["images-folder"][1:]


def test_a_saved_graph_has_the_same_edges_data_and_samples():
    assert results.graph_text(stoker.graph.Graph.load(ARTEFACTS / "graph")) == recorded("results")["graph"]


def test_token_indexes_are_used_and_not_built_again():
    def indexes():
        return {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*") if path.is_file()}

    shutil.copytree(ARTEFACTS / "cache", "cache")
    for path in indexes():
        os.utime(path, ns=(0, 0))
    before = indexes()
    assert results.indexed_shards() == recorded("files")["indexed"]
    assert indexes() == before
    assert len(before) == 4


def test_a_loader_leaves_the_cores_that_a_released_one_claims_in_the_ledger():
    def first_count():
        with stoker.Loader(range(10_000), transform=abs) as loader, contextlib.closing(iter(loader)):
            return loader.report().workers

    if first_count() < 2:
        pytest.skip("with one core, a loader takes one worker whatever the ledger says")
    cpus = sorted(os.sched_getaffinity(0))
    entry = {**recorded("files")["ledger"], "cpus": cpus, "trainer_cores": len(cpus), "time": time.monotonic()}
    Path(os.environ["STOKER_LEDGER_DIR"], f"stoker-{entry['process']}-00000000").write_text(json.dumps(entry))
    assert first_count() == 1


def test_a_released_loader_can_read_todays_entry_in_the_ledger():
    old, (name, new) = recorded("files")["ledger"], results.ledger_entry()
    assert re.fullmatch(rf"stoker-\d*-{os.getpid()}-\d+-[^-.]+", name)
    assert new["version"] == old["version"]
    assert abs(new["time"] - time.monotonic()) < 60
    for key, value in old.items():
        assert isinstance(new[key], (int, float) if isinstance(value, (int, float)) else type(value)), key
