import os
import random
from pathlib import Path

import pytest
from braceexpand import braceexpand

from stoker.errors import ShardError
from stoker.streams.listing import MAX_NAMES, is_remote, list_local, patterns_of, public_name
from tests.support import run_script


def is_tar(name):
    return name.endswith(".tar")


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.fsencode(name))


def found(folder, pattern):
    shards = [shard for each in patterns_of(f"{folder}/{pattern}") for shard in list_local(each, is_tar)]
    return [os.path.relpath(shard.name, folder) for shard in shards]


def test_braces_expand_as_in_webdataset():
    rng = random.Random(0)
    pieces = [
        "a",
        "-",
        ".tar",
        "/",
        "{0..3}",
        "{08..11}",
        "{000..002}",
        "{9..11}",
        "{3..1}",
        "{x,y}",
        "{,z}",
        "{1..01}",
    ]
    for _ in range(300):
        pattern = "s3://b/" + "".join(rng.choices(pieces, k=4))
        assert patterns_of(pattern) == list(braceexpand(pattern))


@pytest.mark.parametrize(
    ("paths", "patterns"),
    [
        ("a::b-{1..2}", ["a", "b-1", "b-2"]),
        ([Path("a"), b"b", "c::d"], ["a", "b", "c", "d"]),
        ({"b", "a"}, ["a", "b"]),
        (iter(["a"]), ["a"]),
        ("{name}.tar", ["{name}.tar"]),
        ("file:///no/a%20b.tar::FILE://localhost/no/c", ["/no/a b.tar", "/no/c"]),
        ("~/no.tar", [os.path.expanduser("~/no.tar")]),
        ("http://u:p::w@[::1]:80/a?s=x::y::s3://b/c", ["http://u:p::w@[::1]:80/a?s=x::y", "s3://b/c"]),
        ("s3://b/a?.tar::local.tar", ["s3://b/a?.tar", "local.tar"]),
        ("s3://b/a::x@y.tar", ["s3://b/a", "x@y.tar"]),
    ],
)
def test_paths_become_patterns(paths, patterns):
    assert patterns_of(paths) == patterns


@pytest.mark.parametrize(
    ("paths", "kind", "words"),
    [
        ("pipe:curl -H secret x", ValueError, "runs none"),
        ("a.tar::PIPE:cat secret", ValueError, "runs none"),
        ("", ValueError, "empty"),
        ("a::", ValueError, "empty"),
        ("a.tar\n", ValueError, "line break"),
        ("s3://b/a.tar\r\n", ValueError, "line break"),
        ("{a,{b,c}}", ValueError, "braces within braces"),
        (f"http://u:secret@h/{{0..{MAX_NAMES}}}?sig=secret", ValueError, "1,000,000 names"),
        ("{0..999}" * 40, ValueError, "1,000,000 names"),
        ("{0.." + "9" * 30 + "}", ValueError, "1,000,000 names"),
        (3, TypeError, "not int"),
        (["a", None], TypeError, "not NoneType"),
    ],
)
def test_bad_paths_are_refused(paths, kind, words):
    with pytest.raises(kind, match=words) as caught:
        patterns_of(paths)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("HTTPS://user:p@ss@host:8/a.tar?sig=1", "https://host:8/a.tar"),
        ("https://token@host/a.tar?bare", "https://host/a.tar"),
        ("s3://key:se/cr+et@bucket/a?.tar", "s3://bucket/a?.tar"),
        ("az://box/a.tar?sv=1&sig=2", "az://box/a.tar"),
        ("hf://datasets/me/set@main/a", "hf://datasets/me/set@main/a"),
        ("http://host:80/a@b", "http://host:80/a@b"),
        ("abfs://box@account.dfs.example/a", "abfs://box@account.dfs.example/a"),
    ],
)
def test_a_public_name_has_no_credentials(url, name):
    assert is_remote(url)
    assert public_name(url) == name


def test_a_file_url_is_local():
    assert not any(map(is_remote, ["file:///a", "/a/s3://b", "a:b"]))


def test_a_folder_gives_its_wanted_files_in_order(tmp_path):
    make(tmp_path, "b.tar", "a/z.tar", "a/deep/y.tar", "README.md", "._b.tar", ".cache/c.tar")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "link.tar").symlink_to("b.tar")
    assert found(tmp_path, "") == ["a/deep/y.tar", "a/z.tar", "b.tar", "link.tar"]


def test_a_glob_gives_each_match_once(tmp_path):
    make(tmp_path, "b.bin", "a.bin", ".c.bin", "d/e.bin", "d/f.tar")
    assert found(tmp_path, "*.bin") == ["a.bin", "b.bin"]
    assert found(tmp_path, "**/*.bin") == ["a.bin", "b.bin", "d/e.bin"]
    assert found(tmp_path, "?") == ["d/f.tar"]
    assert found(tmp_path, "**") == ["a.bin", "b.bin", "d/e.bin", "d/f.tar"]


@pytest.mark.parametrize("name", ["a[1].tar", "a{1,2}.tar", "a*.tar", "a::b.tar", "a\nb.tar", os.fsdecode(b"\xff.tar")])
def test_a_name_that_exists_is_no_pattern(tmp_path, name):
    make(tmp_path, name, "a1.tar", "a2.tar")
    assert found(tmp_path, name) == [name]


@pytest.mark.parametrize("folder", ["[v1]", "{a,b}"])
def test_a_pattern_may_be_in_a_folder_with_such_a_name(tmp_path, folder):
    make(tmp_path / folder, "1.tar", "2.tar")
    assert found(tmp_path / folder, "*.tar") == found(tmp_path / folder, "{1..2}.tar") == ["1.tar", "2.tar"]


def test_a_shard_has_an_absolute_name_and_changes_with_its_file(tmp_path, monkeypatch):
    make(tmp_path, "a.bin")
    monkeypatch.chdir(tmp_path)
    (shard,) = list_local("./a.bin", is_tar)
    assert (shard.name, shard.size, shard.address) == (str(tmp_path / "a.bin"), 5, "")
    os.utime("a.bin", ns=(1, 1))
    assert list_local("a.bin", is_tar) != [shard]


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("{1..2}.tar", r"2\.tar does not exist"),
        ("1.tar/x", "does not exist"),
        ("*.parquet", r"No shard matches .*\*\.parquet"),
        ("none/*.tar", "No shard matches"),
        ("texts", "texts holds no shards"),
        ("links", r"gone\.tar is a link to a file that does not exist"),
        ("fifo", "pipe or a device"),
    ],
)
def test_what_is_not_there_is_named(tmp_path, pattern, words):
    make(tmp_path, "1.tar", "texts/a.txt", "links/a.tar")
    (tmp_path / "links/gone.tar").symlink_to("nowhere")
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises((FileNotFoundError, ValueError), match=words):
        found(tmp_path, pattern)


def test_no_client_is_imported_before_a_url_is_used(tmp_path):
    source = """
        import sys, stoker.streams.listing
        from stoker.streams.remote.store import RemoteStore
        RemoteStore({}, "cache", None, print)
        print([name for name in ("fsspec", "aiohttp", "botocore") if name in sys.modules])
    """
    assert run_script(tmp_path, source).stdout == "[]\n"


def test_a_name_with_a_leading_underscore_must_be_asked_for(tmp_path):
    make(folder := tmp_path / "_data", "a_.tar", "_b.tar", "_temporary/0/a.tar")
    for pattern in "", "*", "**", "*.tar", "**/*.tar":
        assert found(folder, pattern) == ["a_.tar"], pattern
    assert found(folder, "_*.tar") == found(folder, "_b.tar") == ["_b.tar"]
    assert found(folder, "_temporary") == found(folder, "**/_temporary/*/*") == ["_temporary/0/a.tar"]


def test_a_delta_table_is_refused_but_not_its_files(tmp_path):
    make(tmp_path, "t/a.tar", "t/_delta_log/0.json")
    for pattern in "", "t", "*":
        with pytest.raises(ShardError, match=r"/t is a Delta table.*file_uris"):
            found(tmp_path, pattern)
    assert found(tmp_path, "t/a.tar") == ["t/a.tar"]
