"""Write ``artefacts`` anew. Run it with the released commit's code, and only to add a case:

    git worktree add ../released 704b5fe
    PYTHONPATH=../released/src python -m tests.released.write

A test in this folder that fails means that a user's code or stored data would break. Mend the code, not the artefact.
"""

import contextlib
import itertools
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import stoker
from stoker.cli.main import main as command_line
from tests.released import interface, loaders, maps, results, sources
from tests.released.stored import ARTEFACTS, seed_globals

RELEASE = "704b5fe"


def save(name, cases, depth=2):
    """What lies below ``depth`` stays on one line."""

    def text(value, level):
        if level == depth or not isinstance(value, dict) or not value:
            return json.dumps(value)
        lines = (f"{' ' * (level + 1)}{json.dumps(key)}: {text(part, level + 1)}" for key, part in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{' ' * level}}}"

    (ARTEFACTS / f"{name}.json").write_bytes(portable(f"{text(cases, 0)}\n".encode()))


def save_zip(name, files):
    with zipfile.ZipFile(ARTEFACTS / f"{name}.zip", "w") as archive:
        for member, data in files.items():
            archive.writestr(zipfile.ZipInfo(member), portable(data), zipfile.ZIP_DEFLATED)


def portable(data):
    for path in (os.getcwd(), ARTEFACTS.parent, Path(stoker.__file__).parent, sys.prefix):
        assert os.fsencode(path) not in data, f"an artefact holds {path}"
    return data


def write_loaders(pickles):
    batches, states = {}, {}
    for name, make in loaders.LOADERS.items():
        with contextlib.closing(make()) as loader:
            batches[name] = loaders.epochs(loader, 0, loaders.EPOCHS if name in loaders.RESUMABLE else 2)
    for name, make in loaders.RESUMABLE.items():
        assert len(batches[name][1]) > loaders.TAKEN, name
        with make() as loader:
            loaders.epochs(loader, 0, 1)
            states[name], used = {"finished": loader.state_dict()}, name in loaders.PICKLED and pickle.dumps(loader)
            seed_globals(1)
            iterator = iter(loader)
            list(itertools.islice(iterator, loaders.TAKEN))
            states[name]["mid-epoch"] = loader.state_dict()
            if name in loaders.GRAIN_ITERATORS:
                states[name]["get_state"] = iterator.get_state().decode()
        if used:
            pending = make()
            pending.load_state_dict(states[name]["mid-epoch"])
            moments = {"fresh": pickle.dumps(make()), "used": used, "pending": pickle.dumps(pending)}
            pickles.update({f"loaders/{name}/{moment}": data for moment, data in moments.items()})
    save("batches", batches, 1)
    save("states", states)


def write_sources(pickles):
    contents = {}
    for name, make in sources.SOURCES.items():
        pickles[f"sources/{name}/fresh"] = pickle.dumps(source := make())
        contents[name] = sources.contents(source)
        pickles[f"sources/{name}/used"] = pickle.dumps(source)
    save("sources", contents, 1)


def write_results(pickles):
    values = {}
    for name, (make, as_data) in results.PICKLED.items():
        pickles[f"results/{name}"] = pickle.dumps(value := make())
        values[name] = as_data(value)
    pickles["results/rows"] = pickle.dumps(results.stored_rows())
    shutil.copytree(maps.folder_in("rows"), ARTEFACTS / "rows", ignore=shutil.ignore_patterns("locks", "*.json"))
    save("results", {**values, "rows": maps.folder_in("rows").name}, 1)


def write_files():
    loaders.small_graph().save(ARTEFACTS / "graph")
    indexed = results.indexed_shards()
    shutil.copytree("cache", ARTEFACTS / "cache")
    _, entry = results.ledger_entry()
    entry.update(process="1-2-3", cpus=[0, 1], quota=float("inf"), quota_group="", memory_limit=1 << 33, time=0.0)
    save("files", {"indexed": indexed, "ledger": entry, "keys": results.report_keys()})


def write_maps():
    cases, files, failing = {}, {}, {maps.FAILING_ROW: str(maps.LAST_ROW)}

    def keep(name, stage, output):
        folder = maps.folder_in(output)
        found = (path for path in sorted(folder.rglob("*")) if path.is_file())
        files.update({f"{name}/{stage}/{path.relative_to(folder)}": path.read_bytes() for path in found})
        seed_globals(1)
        cases[name][stage] = maps.outcome(name, output)

    for name, run in maps.MAPS.items():
        seed_globals(0)
        whole = run(f"{name}-whole")
        cases[name] = {"names": maps.names_in(f"{name}-whole"), "versions": maps.versions(name)}
        if name in maps.STORED:
            keep(name, "finished", f"{name}-whole")
            seed_globals(0)
            with mock.patch.dict(os.environ, failing), contextlib.suppress(InterruptedError):
                run(f"{name}-half")
            keep(name, "half-finished", f"{name}-half")
            half, finished = cases[name]["half-finished"], cases[name]["finished"]
            assert half["results"] == finished["results"] == whole
            assert len(finished["called"]) == 0 < len(half["called"]) < len(whole), "run it again on an idle machine"
    save("maps", cases)
    save_zip("maps", files)


def main():
    if subprocess.run(["git", "diff", "--quiet", RELEASE, "--", "."], cwd=Path(stoker.__file__).parent).returncode:
        sys.exit(f"{stoker.__file__} is not the code of {RELEASE}. Point PYTHONPATH at a checkout of that.")
    shutil.rmtree(ARTEFACTS, ignore_errors=True)
    ARTEFACTS.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["STOKER_LEDGER_DIR"] = os.path.abspath("ledger")
        sources.write_pictures()
        assert command_line(["pack", "pictures", str(ARTEFACTS / "pack")]) == 0
        sources.write_inputs()
        save("names", {name: interface.listing(name) for name in (*interface.MODULES, *interface.OBJECTS)}, 3)
        save("flags", {command: interface.flags_of(command) for command in interface.COMMANDS})
        pickles = {}
        for write in (write_loaders, write_sources, write_results):
            write(pickles)
        save_zip("pickles", pickles)
        write_files()
        write_maps()


if __name__ == "__main__":
    main()
