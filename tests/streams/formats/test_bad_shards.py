"""Bad shards as a user meets them: in a loop over a stream, and in a loader."""

import io
import json
import os
import pickle
import re
import tarfile

import numpy as np
import pyarrow as pa
import pytest
import zstandard

import stoker
from tests.streams.corpus import id_of, rows, write_corpus
from tests.streams.shards import compress, tar_bytes, write_bytes, write_parquet, write_tar
from tests.support import run_script

SIZES = (20, 20, 20)
MIB = 1 << 20


def loaded(stream, **options):
    with stoker.Loader(stream.shuffle(0), 8, collate=list, workers=1, **options) as loader:
        return [row for batch in loader for row in batch]


def assert_refused(stream, shard, cause):
    for read in (list, loaded):
        with pytest.raises(stoker.ShardError, match=cause) as caught:
            read(stream)
        caught.match(re.escape(str(shard)))


def cut(data):
    return data[: len(data.rstrip(b"\0")) - 10]


def overwritten(at):
    return lambda data: data[:at] + b"\xff" * 8 + data[at + 8 :]


@pytest.mark.parametrize(
    ("kind", "spoil", "cause"),
    [
        ("parquet", cut, "is cut short"),
        ("parquet", overwritten(4), "cannot be read as Parquet"),
        ("tar", cut, "is cut short"),
        ("tar", overwritten(1024), "header at byte 1024 has a wrong checksum"),
        ("tar.gz", lambda data: data[:-8] + bytes(4) + data[-4:], "is damaged"),
        ("jsonl", cut, "Line 20 of .* is not JSON"),
        ("jsonl.zst", cut, "is cut short"),
        ("jsonl.gz", lambda data: b"", "is empty"),
    ],
)
def test_a_cut_or_damaged_shard_is_named(tmp_path, kind, spoil, cause):
    shard = write_corpus(tmp_path, kind, SIZES) / f"001.{kind}"
    shard.write_bytes(spoil(shard.read_bytes()))
    assert_refused(stoker.stream(tmp_path), shard, cause)


@pytest.mark.parametrize("kind", ["parquet", "tar", "jsonl.zst"])
def test_a_skipped_shard_is_named_and_the_others_are_read(tmp_path, kind):
    shard = write_corpus(tmp_path, kind, SIZES) / f"001.{kind}"
    shard.write_bytes(cut(shard.read_bytes()))
    with pytest.warns(Warning, match=shard.name):
        found = loaded(stoker.stream(tmp_path), on_error="skip")
    assert sorted(map(id_of, found)) == [*range(20), *range(40, 60)]


def test_the_message_for_a_shard_holds_no_traceback(tmp_path):
    path = write_bytes(tmp_path / "a.tar", b"")
    assert_refused(stoker.stream(path), path, r"^/.*a\.tar is empty, [^\n]*leave it out\.$")


def test_a_bad_line_is_named_or_skipped_alone(tmp_path):
    lines = [json.dumps(row).encode() for row in rows(20, 40)]
    lines[6] = b'{"id": 26, "text": '
    shard = write_corpus(tmp_path, "jsonl.gz", SIZES) / "001.jsonl.gz"
    shard.write_bytes(compress(b"\n".join(lines), shard))
    for stream in (stoker.stream(tmp_path), stoker.stream(tmp_path).filter(bool)):
        assert_refused(stream, shard, "Line 7 of .* is not JSON")
        with pytest.warns(Warning, match=shard.name):
            assert sorted(map(id_of, loaded(stream, on_error="skip"))) == [*range(26), *range(27, 60)]


def test_a_schema_that_differs_is_named_with_both_shards(tmp_path):
    write_corpus(tmp_path, "parquet", SIZES)
    shard = write_parquet(tmp_path / "001.parquet", [{"id": 20, "text": 1.5}])
    for stream in (stoker.stream(tmp_path), stoker.stream(tmp_path).filter(bool)):
        assert_refused(stream, shard, r"'text' is double in .*001\.parquet, but string in .*000\.parquet")
    assert [row["id"] for row in stoker.stream(tmp_path, columns="id")] == [*range(21), *range(40, 60)]


def with_hole(path, start, size):
    os.truncate(write_bytes(path, start), size)


def huge_member(path):
    member = tarfile.TarInfo("a.bin")
    member.size = 4 << 30
    with_hole(path, member.tobuf(), member.size + 1536)


def repeated(data):
    return lambda path: write_bytes(path, zstandard.compress(data * (16 * MIB // len(data))) * 1000)


def repeated_values(nested):
    def write(path):
        column = pa.DictionaryArray.from_arrays(np.zeros(3000, np.int32), ["x" * MIB])
        column = pa.ListArray.from_arrays([0] * 5000 + [3000], column) if nested else column
        write_parquet(path, pa.table({"text": column}), store_schema=False, compression="zstd")

    return write


OVERSIZED = {
    "line.jsonl": (lambda path: with_hole(path, b"{}\n", 4 << 30), "longer than the limit of 64"),
    "line.jsonl.zst": (repeated(b"x"), "longer than the limit of 64"),
    "lines.jsonl.zst": (repeated(b'{"text": "%s"}\n' % (b"x" * 1000)), "grows from"),
    "member.tar": (huge_member, "larger than the limit of 2"),
    "zeros.tar.zst": (repeated(b"\0"), "grows from"),
    "values.parquet": (repeated_values(nested=False), "grows from"),
    "list.parquet": (repeated_values(nested=True), "grows from"),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_gigabytes_past_a_limit_are_refused_in_bounded_memory(tmp_path, name):
    write, cause = OVERSIZED[name]
    write(tmp_path / name)
    script = """
        import resource, sys
        import stoker

        stream = stoker.stream(sys.argv[1], cache_dir="cache")
        with stoker.Loader(stream.shuffle(0), 8, workers=0) as loader:
            for rows in (stream, loader):
                try:
                    list(rows)
                except stoker.ShardError as error:
                    print(repr(error))
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10)
    """
    *errors, readers_peak = run_script(tmp_path, script, name).stdout.splitlines()
    assert [cause in error and name in error for error in errors] == [True, True]
    assert 0 < int(readers_peak) < 1500 * MIB


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def payload(tmp_path):
    """A pickle that must not be loaded."""
    marker = tmp_path / "unpickled"
    yield (data := pickle.dumps(MakesFolder(marker)))
    assert not marker.exists()
    pickle.loads(data)
    assert marker.exists()


def test_pickles_in_a_tar_stay_bytes(tmp_path, payload):
    fields = dict.fromkeys(["pkl", "pickle", "pyd", "pth", "pt"], payload)
    path = write_tar(tmp_path / "a.tar", [{"__key__": "a", **fields}])
    stream = stoker.stream(path).decode()
    assert list(stream) == loaded(stream) == [{"__key__": "a", "__url__": str(path), **fields}]


def test_an_array_of_objects_is_refused(tmp_path, payload):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "|O", "fortran_order": False, "shape": (1,)})
    path = write_tar(tmp_path / "a.tar", [{"__key__": "a", "npy": file.getvalue() + payload}])
    assert_refused(stoker.stream(path).decode(), path, "npy")


def test_a_pickled_arrow_type_is_read_as_its_storage(tmp_path, payload):
    metadata = {"ARROW:extension:name": "arrow.py_extension_type", "ARROW:extension:metadata": payload}
    table = pa.table({"id": [1]}, pa.schema([pa.field("id", pa.int64(), metadata=metadata)]))
    stream = stoker.stream(write_parquet(tmp_path / "a.parquet", table))
    assert list(stream) == loaded(stream) == [{"id": 1}]


def test_names_are_never_run_or_written_to(tmp_path, monkeypatch):
    (folder := tmp_path / "inner").mkdir()
    monkeypatch.chdir(folder)
    name, keys = "pipe:touch a; $(touch b) `touch c` |.tar.gz", ["../up", f"{tmp_path}/absolute"]
    with pytest.raises(ValueError, match="is a command"):
        stoker.stream(name)
    write_bytes(folder / name, compress(tar_bytes([(f"{key}.txt", b"x") for key in keys]), name))
    for read in (list, loaded):
        assert sorted(row["__key__"] for row in read(stoker.stream(name))) == keys
    assert sorted(tmp_path.rglob("*")) == [folder, folder / name]
