"""A map is redone whenever a value or a file that it reaches has changed, and only then."""

import collections
import contextvars
import dataclasses
import gzip
import importlib
import json
import os
import random
import sys
import threading
import types
import zipfile

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet

import stoker
from stoker.mapping import fingerprint, journal
from stoker.sources import Images, Mix, Table, TokenShards, write_tokens
from tests.sources.images import pictures
from tests.support import run_script

HOLDERS = """
import collections, dataclasses, functools, importlib, string, sys, threading, types
import numpy as np, torch

class Plain:
    def __init__(self, held): self.held = held

class Slotted:
    __slots__ = ("held",)
    def __init__(self, held): self.held = held
    def __getstate__(self): return {}

class Tagged(np.ndarray): pass
class Counts(collections.Counter): pass

def attached(owner, held):
    owner.held = held
    return owner

def by_default(held): return lambda held=held: held
def by_keyword(held): return lambda *, held=held: held
def same(held): return held
"""
# Each is an expression that wraps `x`, and one that unwraps it.
WRAPPERS = [
    ("[0, x]", "x[1]"),
    ("{'k': (x,)}", "x['k'][0]"),
    ("collections.deque([x])", "x[0]"),
    ("frozenset([Plain(x)])", "next(iter(x)).held"),
    ("Plain(x)", "x.held"),
    ("Slotted(x)", "getattr(x, 'he' + 'ld')"),
    ("types.SimpleNamespace(held=x)", "vars(x)['held']"),
    ("attached(threading.local(), x)", "x.held"),
    ("attached(types.ModuleType('made'), x)", "x.held"),
    ("attached(types.ModuleType('made'), x)", "x.__dict__['held']"),
    ("attached(np.zeros(1).view(Tagged), x)", "x.held"),
    ("attached(Counts(), x)", "x.held"),
    ("attached(torch.nn.Identity(), x)", "x.held"),
    ("attached(torch.zeros(1), x)", "x.held"),
    ("attached(lambda: 0, x)", "x.held"),
    ("type('Made', (), {'held': [x]})()", "x.held[0]"),
    ("type('Meta', (type,), {'held': [x]})('Made', (), {})", "x.held[0]"),
    ("(lambda y: lambda: y)(x)", "x()"),
    ("by_default(x)", "x()"),
    ("by_keyword(x)", "x()"),
    ("functools.partial(same, x)", "x()"),
    ("functools.partial(getattr, Plain(x), 'held')", "x()"),
]
# How a function may reach `HELD`, which is one of its globals, of the module `own_config`, and of `fn_kwargs`.
ROUTES = [
    "HELD",
    "given",
    "globals()['HELD']",
    "globals().get('HELD', None)",
    "own_config.HELD",
    "getattr(own_config, 'HELD')",
    "getattr(own_config, 'HELD', None)",
    "getattr(own_config, 'absent', own_config).HELD",
    "getattr(own_config, 'HELD' if row == 0 else 'SCALE')",
    "vars(own_config)['HE' + str('LD')]",
    "same(own_config).HELD",
    "(lambda module: getattr(module, 'HELD'))(own_config)",
    "importlib.import_module('own_config').HELD",
    "__import__('own_config').HELD",
    "sys.modules['own_config'].HELD",
    "imported()",
]
PAIRS = [
    (1, 2),
    (1, 1.0),
    (1, True),
    (0.0, -0.0),
    (float("nan"), None),
    ("a", b"a"),
    ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
    (np.float32(1), np.float64(1)),
    (np.zeros(2), -np.zeros(2)),
    (np.ma.masked_equal([1, 2], 1), np.ma.masked_equal([1, 2], 2)),
    (torch.zeros(2), torch.zeros(2, dtype=torch.int32)),
]


def mapped(items, function, output, **arguments):
    return stoker.map(items, function, output=output, num_proc=0, progress=False, **arguments)


def results_in(output):
    return {path: path.stat().st_mtime_ns for path in output.glob(".stoker/*/*.arrow")}


def defined(source, **names):
    scope = {"__name__": "__main__", **names}
    exec(source, scope)
    return scope


@pytest.fixture
def config(tmp_path, monkeypatch):
    (tmp_path / "own_config.py").write_text("SCALE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("own_config")
    del sys.modules["own_config"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("route", ROUTES)
def test_one_changed_value_gives_a_new_result_and_none_gives_the_old(route, seed, config, tmp_path):
    rng, output = random.Random(f"{route} {seed}"), tmp_path / "out"
    chains = [rng.choices(WRAPPERS, k=rng.randrange(4)) for _ in range(4)]
    pairs, chosen = rng.choices(PAIRS, k=len(chains)), [0] * len(chains)
    lines = [f"def f(row, given=None):\n held, seen = {route}, []"]
    for at, chain in enumerate(chains):
        lines += [f" x = held[{at}]", *(f" x = {unwrap}" for _, unwrap in reversed(chain)), " seen.append(repr(x))"]
    lines += [" return seen", "def imported():\n import own_config as module\n return getattr(module, 'HELD')"]

    def check():
        scope, held = defined(HOLDERS + "\n".join(lines), own_config=config), []
        for chain, pair, at in zip(chains, pairs, chosen, strict=True):
            value = pair[at]
            for wrap, _ in chain:
                value = eval(f"lambda x: {wrap}", scope)(value)
            held.append(value)
        scope["HELD"] = config.HELD = held
        keywords = {"given": held} if route == "given" else {}
        expected = [repr(pair[at]) for pair, at in zip(pairs, chosen, strict=True)]
        assert mapped([0], scope["f"], output, fn_kwargs=keywords) == [expected], chains

    check()
    for at in rng.sample(range(len(chains)), len(chains)):
        chosen[at] = 1
        check()
        before = results_in(output)
        check()
        chosen[at] = 0
        check()
        assert results_in(output) == before


@pytest.mark.parametrize(
    "source",
    [
        "import json; f = lambda _: json.decoder.NaN",
        "import json; from json import JSONEncoder; f = lambda _, e=JSONEncoder(): e.item_separator",
        "import numpy; f = lambda _, module=numpy: getattr(module, 'euler_gamma')",
        "f = lambda _: OWN_BUILTIN",
    ],
)
def test_plain_data_of_an_installed_package_counts_if_the_function_reads_it(source, tmp_path, monkeypatch):
    function = defined(source)["f"]
    for value in ("a", "b"):
        for name in ("json.decoder.NaN", "json.JSONEncoder.item_separator", "numpy.euler_gamma"):
            monkeypatch.setattr(name, value)
        monkeypatch.setattr("builtins.OWN_BUILTIN", value, raising=False)
        digest = fingerprint.of(function)
        monkeypatch.undo()
        assert digest != fingerprint.of(function)


@pytest.mark.parametrize("statement", ["import own_late", "own_late = __import__('own_late')"])
def test_a_module_that_is_not_loaded_yet_may_read_one_that_is(statement, config, tmp_path):
    (tmp_path / "own_late.py").write_text("from own_config import SCALE")
    importlib.invalidate_caches()
    function = defined(f"def f(_):\n {statement}\n return own_late.SCALE")["f"]
    for config.SCALE in (1, 2):
        result = mapped([0], function, tmp_path / "out")
        del sys.modules["own_late"]
        assert result == [config.SCALE]


def test_the_name_of_a_function_counts_if_it_is_read(tmp_path):
    for name in ("first", "second"):
        scope = defined(f"def {name}(): pass\nSTEPS = [{name}]\nf = lambda _: STEPS[0].__name__")
        assert mapped([0], scope["f"], tmp_path) == [name]


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("globals()[name]", r"f looks up names in globals\(\)"),
        ("eval(name)", "f calls eval"),
        ("(name or 'other') in globals() and SCALE", r"f looks up names in globals\(\)"),
        ("int(pandas.eval(name))", "f calls pandas.eval"),
        ("run(name)", "holds eval"),
        ("f.__globals__[name]", "f reads __globals__"),
        ("importlib.import_module('own_' + name[:0] + 'config').SCALE", "f finds a module with importlib.import_m"),
        ("variable.get()", "holds a _contextvars.ContextVar"),
        ("getattr(own_config, 'variable').get()", r"ContextVar \(through own_config.variable\)"),
    ],
)
def test_where_the_hash_cannot_be_sure_the_map_is_redone_and_says_why(expression, words, config, tmp_path):
    variable = contextvars.ContextVar("scale")
    if "own_config" in expression:
        config.variable = variable
    source = f"import importlib, own_config, pandas\ndef f(name): return {expression}"
    scope = defined(source, variable=variable, run=eval)
    for scale in (1, 2):
        scope["SCALE"] = config.SCALE = scale
        variable.set(scale)
        with pytest.warns(stoker.StokerWarning, match=words):
            assert mapped(["SCALE"], scope["f"], tmp_path / "out") == [scale]


@pytest.mark.parametrize(
    ("setup", "expression", "change"),
    [
        ("d = pandas.DataFrame({'a': [1, 2]}); T = 0", "len(d.query('a > @T'))", "T = 1"),
        ("d = pandas.DataFrame({'a': [1, 2]}); T = 0; Q = 'a + @T'", "int(d.eval(Q)[0])", "T = 1"),
        ("d = datasets.Dataset.from_dict({'a': [1]}); d.k = 1", "d.k", "d.k = 2"),
        ("d = datasets.Dataset.from_dict({'a': [1]})", "d.info.description", "d.info.description = 'b'"),
        ("class D(datasets.Dataset): pass\nd = D(pyarrow.table({'a': [1]})); d._k = 1", "d._k", "d._k = 2"),
        ("d = type('P', (list,), {'__module__': 'tqdm_utils'})([1])", "d[0]", "d[0] = 2"),
        ("d = type('P', (), {'__module__': 'tqdm_utils'})(); d.k = 1", "d.k", "d.k = 2"),
        ("builtins.OWN = types.SimpleNamespace(k=1)", "OWN.k", "OWN.k = 2"),
        ("builtins.OWN = types.SimpleNamespace(k=1)", "builtins.OWN.k", "OWN.k = 2"),
        ("", "'K' in globals()", "K = 1"),
        ("", "hasattr(own_config, 'K')", "own_config.K = 1"),
        ("", "getattr(own_config, 'K', 0)", "own_config.K = 1"),
        ("", "sys.argv[-1]", "sys.argv.append('b')"),
    ],
)
def test_a_value_that_is_reached_in_a_roundabout_way_counts(setup, expression, change, config, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.OWN", None, raising=False)
    monkeypatch.setattr("sys.argv", ["a"])
    imports = "import builtins, sys, types, datasets, pandas, pyarrow, own_config"
    scope = defined(f"{imports}\n{setup}\nf = lambda _: {expression}")
    old = list(mapped([0], scope["f"], tmp_path / "out"))
    exec(change, scope)
    assert old != list(mapped([0], scope["f"], tmp_path / "out")) == [scope["f"](0)]


@pytest.mark.parametrize(
    "expression",
    [
        "sys.argv[0]",
        "getattr(own_config, 'SCALE')",
        "hasattr(own_config, 'SCALE')",
        "getattr(Image, 'Resampling', Image).BILINEAR",
        "'SCALE' in globals()",
        "print, open, IOError, exit, NotImplemented",
    ],
)
def test_what_lies_beside_the_value_that_is_read_does_not_count(expression, config, monkeypatch):
    function, found = defined(f"import sys, own_config\nf = lambda _: ({expression})", Image=Image)["f"], []
    for config.START in ("a", "b"):
        monkeypatch.setattr("sys.argv", ["train.py", config.START])
        monkeypatch.setattr(Image, "ID", [config.START])
        found.append(fingerprint.of(function))
    assert found[0] == found[1]
    assert not found[0][1]
    assert not found[0][0].settings or expression.startswith("getattr(own_config")


def test_ordinary_functions_leave_nothing_to_the_second_stage(config):
    @dataclasses.dataclass(slots=True)
    class Point:
        x: int

    class Net(torch.nn.Linear):
        pass

    config.unread = contextvars.ContextVar("unread")
    held = [Point(1), Net(2, 2), collections.OrderedDict(a=1), types.SimpleNamespace(a=1), threading.Lock()]
    source = """
import os, sys, own_config
def f(row, eval=False):
    from own_config import SCALE
    import own_config as again
    return own_config.SCALE, SCALE, again.SCALE, held, eval, "torch" in sys.modules, os.environ.get("A")
"""
    key, opaque = fingerprint.of(defined(source, held=held)["f"])
    assert (key.settings, opaque) == ((), [])


def rewrite(path, data):
    """In place, and with the time restored."""
    before = path.stat() if path.exists() else None
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    if before is not None:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def picture(folder, value, name="pictures/a/0.bmp"):
    Image.new("RGB", (4, 4), (value,) * 3).save(folder / "draft.bmp")
    rewrite(folder / name, (folder / "draft.bmp").read_bytes())
    return str(folder / name)


def npy_table(folder, value):
    np.save(folder / "draft.npy", np.full(3, value))
    rewrite(folder / "table/x.npy", (folder / "draft.npy").read_bytes())
    return Table(folder / "table")


def arrow_table(folder, value):
    with pa.ipc.new_file(folder / "table.arrow", (table := pa.table({"x": [value]})).schema) as writer:
        writer.write_table(table)
    return Table(folder / "table.arrow")


def parquet_table(folder, value):
    parquet.write_table(pa.table({"x": [value]}), folder / "table.parquet")
    return Table(folder / "table.parquet", cache_dir=folder / "cache")


def token_shard(folder, value):
    """Its two ends stay the same."""
    write_tokens(folder / "a.bin", np.r_[np.zeros(5000, int), value, np.zeros(5000, int)])
    return torch.utils.data.Subset(TokenShards(folder / "a.bin", 1000, "stream"), [5])


def image_folder(folder, value):
    picture(folder, value)
    return Images(folder / "pictures", **pictures.WHOLE)


def image_archive(folder, value):
    with zipfile.ZipFile(folder / "pictures.zip", "w") as archive:
        archive.write(picture(folder, value), "a/0.bmp")
    return Images(folder / "pictures.zip", **pictures.WHOLE)


def first_number(sample):
    while not np.isscalar(sample):
        if isinstance(sample, Image.Image) or hasattr(sample, "shape"):
            return int(np.asarray(sample).flat[0])
        sample = next(iter(sample.values() if hasattr(sample, "values") else sample))
    return int(sample)


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        npy_table,
        arrow_table,
        parquet_table,
        token_shard,
        image_folder,
        image_archive,
        lambda *given: Mix([npy_table(*given)], [1]),
    ],
)
def test_a_source_whose_file_was_rewritten_is_mapped_again(make, held, tmp_path):
    output = tmp_path / "out"

    def run(source):
        if held:
            return mapped([0], lambda row: first_number(source[row]), output)[0]
        return mapped(source, first_number, output)[0]

    assert [run(make(tmp_path, value)) for value in (1, 2)] == [1, 2]
    before = results_in(output)
    assert [run(make(tmp_path, value)) for value in (1, 2)] == [1, 2]
    assert make is image_archive or results_in(output) == before  # A zip file holds the time.
    assert len({path.name[11:] for path in output.glob("part-*")}) == 1


def test_a_source_that_was_rewritten_while_open_is_refused(tmp_path):
    source = npy_table(tmp_path, 1)
    mapped(source, first_number, tmp_path / "out")
    npy_table(tmp_path, 2)
    with pytest.raises(ValueError, match="has changed since the source was made"):
        mapped(source, first_number, tmp_path / "out")


@pytest.mark.parametrize("place", ["output", "cache_file_name", "beside the input"])
@pytest.mark.parametrize("nest", [lambda x: x, lambda x: [x], lambda x: {"a": [{"b": x}]}])
def test_the_files_that_an_image_column_names_count(nest, place, tmp_path):
    features = datasets.Features({"image": nest(datasets.Image())})
    rows = [nest(picture(tmp_path, 0, name)) for name in ("other.bmp", "0.bmp")]
    dataset = datasets.Dataset.from_dict({"image": rows}, features)
    with pa.ipc.new_stream(tmp_path / "input.arrow", dataset.data.schema) as writer:
        writer.write_table(dataset.data.table)
    dataset = datasets.Dataset.from_file(str(tmp_path / "input.arrow")).select([1, 1], keep_in_memory=True)
    arguments = {"output": {place: tmp_path / "out"}, "cache_file_name": {place: tmp_path / "out.arrow"}}.get(place, {})

    def run():
        result = stoker.map(
            dataset, lambda row: {"n": first_number(row)}, remove_columns="image", num_proc=0, **arguments
        )
        return result.map(lambda row: {"m": row["n"]})["m"][0], result._fingerprint

    names = []
    for value in (1, 2, 1):
        picture(tmp_path, value, "0.bmp")
        picture(tmp_path, len(names), "other.bmp")
        number, name = run()
        names.append(name)
        assert number == value
    assert names[0] == names[2] != names[1]


@pytest.mark.parametrize("opener", [lambda path: open(path, "rt"), lambda path: open(path, "r+"), gzip.open])  # noqa: SIM115, UP015
def test_an_open_file_counts_by_its_contents_and_its_position(opener, tmp_path):
    keys = []
    for text in (b"ab", b"ac"):
        (tmp_path / "file").write_bytes(gzip.compress(text, mtime=0) if opener is gzip.open else text)
        with opener(tmp_path / "file") as file:
            for _ in range(2):
                key, opaque = fingerprint.of(file)
                keys.append(object() if opaque else key)
                file.read(1)
    assert len(set(keys)) == 4


def test_a_large_file_that_was_rewritten_between_its_samples_is_mapped_again(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "LARGE_FILE", 0)

    def run():
        array = np.memmap(tmp_path / "large", mode="r")
        return mapped([0], lambda _: int(array[-1]), tmp_path / "out")

    rewrite(tmp_path / "large", bytes(1 << 20))
    assert run() == run() == [0]
    rewrite(tmp_path / "large", bytes((1 << 20) - 1) + b"\1")
    with pytest.warns(stoker.StokerWarning, match="large was written, copied"):
        assert run() == [1]
    assert run() == [1]


def forget_claims(output):
    """The folders are then as they were before they had a record of the whole hash."""
    for path in output.glob(f".stoker/*/{journal.CLAIM}"):
        path.unlink()


def test_a_folder_without_a_record_is_trusted_only_if_its_files_are_older(tmp_path):
    source, output = npy_table(tmp_path, 1), tmp_path / "out"
    mapped(source, first_number, output)
    (manifest,) = output.glob(".stoker/*/map.json")
    while manifest.stat().st_mtime_ns <= (tmp_path / "table/x.npy").stat().st_ctime_ns:
        manifest.touch()
    forget_claims(output)
    before = results_in(output)
    assert mapped(source, first_number, output)[0] == 1
    assert results_in(output) == before
    forget_claims(output)
    with pytest.warns(stoker.StokerWarning, match="a source's file changed after that map began"):
        assert mapped(npy_table(tmp_path, 2), first_number, output)[0] == 2
    assert mapped(npy_table(tmp_path, 2), first_number, output)[0] == 2


def test_only_the_rows_of_a_folder_without_a_record_keep_its_name_as_their_fingerprint(tmp_path):
    def name(**arguments):
        rows = datasets.Dataset.from_dict({"i": [1]})
        return mapped(rows, lambda _: {"i": np.pi}, tmp_path, **arguments)._fingerprint

    whole = name()
    forget_claims(tmp_path)
    (manifest,) = tmp_path.glob(".stoker/*/map.json")
    manifest.write_text(json.dumps({key: json.loads(manifest.read_text())[key] for key in ("rows", "roots", "format")}))
    assert name() == name() == manifest.parent.name[:16] != whole
    assert name(load_from_cache_file=False) == name() == whole


def test_a_folder_without_a_record_is_not_trusted_for_values(config, tmp_path):
    function, output = (lambda _, settings: settings.SCALE), tmp_path / "out"
    mapped([0], function, output, fn_kwargs={"settings": config})
    forget_claims(output)
    config.SCALE = 2
    with pytest.warns(stoker.StokerWarning, match="no record of the module own_config"):
        assert mapped([0], function, output, fn_kwargs={"settings": config}) == [2]


def test_an_uncached_map_does_not_go_on_from_rows_of_other_values(config, cut, tmp_path):
    cut(1)
    dataset, broken = datasets.Dataset.from_dict({"i": range(4)}), tmp_path / "broken"

    def scaled(row, settings=config):
        if row["i"] == 3 and broken.exists():
            raise KeyError
        return {"i": settings.SCALE}

    broken.touch()
    with pytest.raises(KeyError):
        stoker.map(dataset, scaled, num_proc=0)
    broken.unlink()
    config.SCALE = 2
    assert list(stoker.map(dataset, scaled, num_proc=0)["i"]) == [2] * 4


def test_maps_of_one_name_that_start_together_get_a_folder_each(tmp_path):
    local, barrier, results = threading.local(), threading.Barrier(4), {}

    def scaled(_):
        return local.scale

    def run(scale):
        local.scale = scale
        barrier.wait()
        results[scale] = list(mapped([0], scaled, tmp_path))

    threads = [threading.Thread(target=run, args=[scale]) for scale in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {scale: [scale] for scale in range(4)}


def test_a_folder_that_may_not_be_written_is_refused_with_the_cure(tmp_path):
    source = """
        import os, tempfile, shutil
        import datasets, stoker

        def refusal(items, function=None, **arguments):
            try:
                stoker.map(items, function, num_proc=0, progress=False, **arguments)
            except PermissionError as error:
                return str(error)

        rows, root = datasets.Dataset.from_dict({"i": [1]}), tempfile.mkdtemp()
        splits = datasets.DatasetDict(a=rows)
        os.chmod(root, 0o777)
        for items in ([1], rows):
            assert refusal(items, output=f"{root}/used") is None
        for folder in ("empty", "closed"):
            os.mkdir(f"{root}/{folder}")
        os.system(f"chmod -R a+rX,a-w {root}/used {root}/empty; chmod 0 {root}/closed")
        os.seteuid(os.getuid() or 65534)
        try:
            for items in ([1], [2], rows, splits):
                for folder in ("used", "empty", "empty/new/deeper", "closed", "closed/new"):
                    assert "a folder of your own" in refusal(items, output=f"{root}/{folder}"), (items, folder)
            assert "a folder of your own" in refusal(rows, cache_file_name=f"{root}/empty/a.arrow")
            assert "your own" not in refusal([1], lambda _: open(f"{root}/empty/x", "w"), output=f"{root}/mine")
        finally:
            os.seteuid(os.getuid())
            os.system(f"chmod -R u+rwx {root}")
            shutil.rmtree(root)
    """
    run_script(tmp_path, source)
