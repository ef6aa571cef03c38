import io
import random
import subprocess
import tarfile

import pytest

from stoker.errors import ShardError
from tests.streams.formats.reading import opened, read
from tests.streams.shards import compress, tar_bytes, write_bytes

TAR_FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
END = bytes(1024)


def webdataset_rows(path):
    from webdataset.tariterators import group_by_keys, tar_file_expander

    with path.open("rb") as file:
        return list(group_by_keys(tar_file_expander([{"url": str(path), "stream": file}])))


def fields(path, columns=None):
    return {row.pop("__key__"): row for row in read(path, columns) if row.pop("__url__") == str(path)}


def entry(name, data=b"", format=tarfile.PAX_FORMAT, **attributes):
    info = tarfile.TarInfo(name)
    for attribute, value in {"size": len(data), **attributes}.items():
        setattr(info, attribute, value)
    return info.tobuf(format) + data + bytes(-len(data) % 512)


def patched(member, at, value, signed=False):
    header = bytearray(member[:512])
    header[at : at + len(value)], header[148:156] = value, b" " * 8
    header[148:156] = b"%06o\0 " % sum(byte - 256 * (signed and byte > 127) for byte in header)
    return bytes(header) + member[512:]


@pytest.mark.parametrize("format", TAR_FORMATS)
@pytest.mark.parametrize("name", ["a.tar", "a.tgz"])
def test_samples_are_those_of_webdataset(tmp_path, format, name):
    rng, members = random.Random(format), []
    for number in range(200):
        folder = rng.choice(["", "./", "a.b/", "é 猫/", "d" * 120 + "/", "__meta__/", "a/__b__/", "__c/"])
        for field in rng.sample(["jpg", "seg.png", "TXT", "json.gz", ""], rng.randint(1, 4)):
            size = rng.choice([0, 1, 511, 512, 513, 3000, 20_000])
            members.append((f"{folder}{number % 7}{number % 2 * 'x'}.{field}", rng.randbytes(size)))
            members += [("README", b"dotless")] * (rng.random() < 0.1)
    path = write_bytes(tmp_path / name, compress(tar_bytes(members, format), name))
    assert len(expected := webdataset_rows(path)) > 150
    assert read(path) == expected


def test_a_shard_from_webdatasets_own_writer(tmp_path):
    import webdataset

    with (path := tmp_path / "a.tar").open("wb") as file, webdataset.TarWriter(file) as writer:
        for number in range(50):
            writer.write({"__key__": f"{'k' * 3 * number}{number}", "cls": number, "json": {"a": number}})
    assert len(rows := read(path)) == 50
    assert rows == webdataset_rows(path)


@pytest.mark.parametrize("format", ["gnu", "posix", "oldgnu", "ustar", "v7"])
def test_a_folder_packed_by_tar_gives_its_regular_files(tmp_path, format):
    folder = tmp_path / "data"
    for name in ("1.txt", "1.cls", "._1.txt", ".DS_Store", "v1.0/2.txt", "v1.0/LICENSE"):
        write_bytes(folder / name, name.encode())
    (folder / "3.txt").symlink_to("1.txt")
    (folder / "COPY").hardlink_to(folder / "1.txt")
    subprocess.run(
        ["tar", "-cf", tmp_path / "a.tar", "--sort=name", f"--format={format}", "-C", folder, "."], check=True
    )
    assert fields(tmp_path / "a.tar") == {"./1": {"cls": b"1.cls", "txt": b"1.txt"}, "./v1.0/2": {"txt": b"v1.0/2.txt"}}


@pytest.mark.parametrize(
    "member",
    [
        patched(entry("é.txt", b"abc", tarfile.GNU_FORMAT), 124, b"\x80" + (3).to_bytes(11, "big")),
        patched(entry("é.txt", b"abc", tarfile.GNU_FORMAT), 124, b"         3 \0"),
        patched(entry("é.txt", b"abc", tarfile.GNU_FORMAT), 124, b"000000000003"),
        patched(entry("é.txt", b"abc", tarfile.GNU_FORMAT), 0, b"", signed=True),
        entry("é.txt", b"abc", size=0, pax_headers={"size": "3"}),
        tarfile.TarInfo.create_pax_global_header({"comment": "c"}) + entry("é.txt", b"abc", mtime=1.5),
        entry("l" * 200, b"", tarfile.GNU_FORMAT, type=tarfile.SYMTYPE, linkname="t" * 200) + entry("é.txt", b"abc"),
    ],
    ids=["base-256", "spaces", "twelve digits", "signed checksum", "pax size", "global header", "long link"],
)
def test_every_spelling_of_a_header_reads_as_in_tarfile(tmp_path, member):
    data = member + entry("b.txt", b"d") + END
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        assert [archive.extractfile(each).read() for each in archive if each.isfile()] == [b"abc", b"d"]
    assert fields(write_bytes(tmp_path / "a.tar", data)) == {"é": {"txt": b"abc"}, "b": {"txt": b"d"}}


def test_a_key_may_come_again_with_the_same_fields(tmp_path):
    members = [(f"{key}.{field}", b"x") for key in "aba" for field in ("txt", "cls")]
    assert [row["__key__"] for row in read(write_bytes(tmp_path / "a.tar", tar_bytes(members)))] == ["a", "b", "a"]


def test_a_hard_link_that_is_not_chosen_does_no_harm(tmp_path):
    data = entry("a.cls", b"1") + entry("b.cls", type=tarfile.LNKTYPE, linkname="a.cls", size=1) + entry("b.txt", b"t")
    assert read(write_bytes(tmp_path / "a.tar", data + END), ("txt",))[1]["txt"] == b"t"


def test_a_name_need_not_be_utf8(tmp_path):
    path = write_bytes(tmp_path / "a.tar", entry("caf\udce9.txt", b"x", tarfile.GNU_FORMAT) + END)
    assert fields(path) == {"caf\udce9": {"txt": b"x"}}


def test_columns_choose_fields_and_a_sample_needs_one(tmp_path):
    path = write_bytes(
        tmp_path / "a.tar", tar_bytes([("0.jpg", b"ab"), ("1.TXT", b"c"), ("1.jpg", b"d"), ("2.x", b"")])
    )
    lacking, row, _ = read(path, ("txt",))
    assert row["txt"] == b"c"
    with pytest.raises(ShardError, match=r"'0' of .*a\.tar has none of the columns \['txt'\].*'jpg'"):
        raise lacking
    assert fields(path, ("__key__", "txt")) == {"0": {}, "1": {"txt": b"c"}, "2": {}}
    assert fields(path, ("__key__",)) == {"0": {}, "1": {}, "2": {}}
    with opened(path) as contents:
        assert contents.nbytes == 4


@pytest.mark.parametrize("members", [[], [("README", b"x")]])
def test_an_archive_without_samples_has_no_rows(tmp_path, members):
    assert read(write_bytes(tmp_path / "a.tar", tar_bytes(members))) == []


BAD = {
    "is empty": b"",
    "no tar archive": b"<html>" * 200,
    "is cut short": entry("a.txt", b"x"),
    "'b' of .* has the field 'txt' twice": entry("a.txt") + entry("b.txt") + entry("b.x") + entry("b.TXT") + END,
    "'a' are not neighbours.*--sort=name": entry("a.txt") + entry("b.txt") + entry("a.cls") + entry("b.cls") + END,
    "'b.txt' of .* hard link.*--hard-deref": entry("a.txt")
    + entry("b.txt", type=tarfile.LNKTYPE, linkname="a.txt")
    + END,
    "has the field '__url__' twice": entry("a.__url__") + END,
    "at byte 512 has a wrong checksum": entry("a.txt") + b"c" + entry("b.txt")[1:] + END,
    "in place of a number": patched(entry("a.txt"), 124, b"-0000001000") + END,
    "goes on after the zeros": 2 * (entry("a.txt") + END),
    "sparse": entry("a.txt", pax_headers={"GNU.sparse.major": "1"}) + END,
    "broken pax record": entry("é.txt").replace(b"path=", b"path ") + END,
    r"member 'a\.txt' of .* limit of 2": entry("a.txt", size=(2 << 30) + 1) + END,
    "extended header at byte 0 of .* limit of 1": entry("a" * (1 << 20) + ".txt") + END,
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_archive_is_named_with_the_cause(tmp_path, message):
    with pytest.raises(ShardError, match=message) as caught:
        read(path := write_bytes(tmp_path / "a.tar", BAD[message]))
    assert str(path) in str(caught.value)
