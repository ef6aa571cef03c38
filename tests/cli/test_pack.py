import json
import signal
import subprocess
import sys

import lmdb
import numpy as np
import pytest
from PIL import Image, ImageOps

from stoker.cli.main import main
from stoker.sources import Images
from stoker.sources.images import packing
from tests.sources.images.pictures import WHOLE, encoded, error, opened, photograph, places, shades, write, write_lmdb
from tests.support import wait_until

FILES = shades(["b/1.jpg", "b/deep/é 2.PNG", "c/0.JPEG"])


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source/a").mkdir(parents=True)
    return write(tmp_path / "source", FILES | {"b/._1.jpg": b"junk"})


def pack(*arguments):
    return main(["pack", *map(str, arguments)])


def stored(path, key):
    with lmdb.open(str(path), readonly=True, lock=False) as environment, environment.begin() as reading:
        return reading.get(key.encode())


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_pack_opens_with_no_further_argument_as_its_folder_did(tmp_path, source, capsys, monkeypatch):
    monkeypatch.setattr(packing, "_COMMIT_BYTES", 100)
    assert pack(source, tmp_path / "new/packed", "--workers", 3) == 0
    assert "Packed 3 images" in capsys.readouterr().out
    images = Images(tmp_path / "new/packed", **WHOLE)
    assert (images.classes, images.keys, places(images)) == (["a", "b", "c"], list(FILES), [(0, 1), (1, 1), (2, 2)])
    assert {key: stored(tmp_path / "new/packed", key) for key in FILES} == FILES
    assert names(tmp_path / "new") == ["packed"]


def test_a_pack_inside_its_source_does_not_become_a_class(source):
    assert pack(source, source / "all.lmdb") == 0
    assert Images(source).classes == ["a", "b", "c"]


def test_a_label_file_chooses_what_is_packed(tmp_path, source):
    (tmp_path / "labels.csv").write_text("file,label\nc/0.JPEG,owl\nb/1.jpg,ant\n")
    assert pack(source, tmp_path / "packed", "--labels", tmp_path / "labels.csv") == 0
    images = Images(tmp_path / "packed", **WHOLE)
    assert (images.classes, places(images)) == (["ant", "owl"], [(2, 1), (0, 0)])


def test_only_larger_images_are_shrunk_and_they_keep_their_orientation(tmp_path, source):
    tags = Image.Exif()
    tags[0x0112] = 6
    large = encoded(photograph(1, (600, 400)), exif=tags)
    write(source, {"a/large.jpg": large, "a/thin.png": encoded(Image.new("L", (1, 900)), "PNG")})
    assert pack(source, tmp_path / "packed", "--max-side", 150) == 0
    assert [opened(stored(tmp_path / "packed", key)).size for key in ("a/large.jpg", "a/thin.png")] == [
        (150, 100),
        (1, 150),
    ]
    assert stored(tmp_path / "packed", "b/1.jpg") == FILES["b/1.jpg"]
    expected = ImageOps.exif_transpose(opened(large)).resize((100, 150), Image.Resampling.BILINEAR)
    assert error(Images(tmp_path / "packed", exif_rotate=True, **WHOLE)[0][0], expected) < 2.5


def test_a_bad_image_stops_it_with_nothing_left_or_is_skipped_by_name(tmp_path, source, capsys):
    write(source, {"b/[red]cut.jpg": encoded(photograph())[:-500]})
    assert pack(source, tmp_path / "packed") == 1
    assert "[red]cut.jpg cannot be used: it is truncated" in capsys.readouterr().err
    assert names(tmp_path) == ["source"]
    assert pack(source, tmp_path / "packed", "--on-error", "skip") == 0
    output = capsys.readouterr()
    assert ("[red]cut.jpg" in output.err, "Skipped 1." in output.out) == (True, True)
    assert places(Images(tmp_path / "packed", **WHOLE)) == [(0, 1), (1, 1), (2, 2)]


def test_nothing_is_overwritten_and_a_wrong_source_is_named(tmp_path, source, capsys):
    write(tmp_path, {"taken/notes": b"mine", "bad/a/1.jpg": b""})
    for arguments, cause in [
        ((source, tmp_path / "taken"), "taken exists already"),
        ((source, tmp_path / "taken/notes"), "notes exists already"),
        ((tmp_path / "absent", tmp_path / "packed"), "absent does not exist"),
        ((tmp_path / "taken", tmp_path / "packed"), "holds no images"),
        ((tmp_path / "bad", tmp_path / "packed", "--on-error", "skip"), "No image of"),
    ]:
        assert pack(*arguments) == 1
        assert cause in capsys.readouterr().err
    assert (names(tmp_path), (tmp_path / "taken/notes").read_bytes()) == (["bad", "source", "taken"], b"mine")
    with pytest.raises(SystemExit, match="2"):
        pack(source, tmp_path / "packed", "--max-side", 0)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_pack_that_is_stopped_leaves_nothing_that_looks_whole(tmp_path, number):
    write(tmp_path, {"source/0.jpg": encoded(photograph()), "labels": b"0.jpg 0\n" * 200_000})
    command = [sys.executable, "-m", "stoker", "pack", "source", "packed", "--labels", "labels", "--workers", "1"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: [each for each in tmp_path.glob(".packed.*/data.mdb") if each.stat().st_size], 60)
        finally:
            process.send_signal(number)
    assert not (tmp_path / "packed").exists()
    left = list(tmp_path.glob(".packed.*"))
    assert len(left) == (number == signal.SIGKILL)
    for partial in left:
        with pytest.raises(ValueError, match="not written by `stoker pack`"):
            Images(partial)


def test_format_1_stays_readable_and_a_later_one_is_refused_by_name(tmp_path):
    def packed(version):
        index = {
            ".stoker/header": json.dumps({"format": version, "classes": ["b", "c"]}).encode(),
            ".stoker/keys": b"c/0.JPEG\0b/1.jpg\0",
            ".stoker/labels": np.array([1, 0], "<i8").tobytes(),
        }
        return write_lmdb(tmp_path / str(version), FILES | index)

    assert places(Images(packed(1), **WHOLE)) == [(2, 1), (0, 0)]
    with pytest.raises(ValueError, match="packed in format 2"):
        Images(packed(2))
