import gc
import io
import os
import tarfile
import threading
import zipfile

import lmdb
import pytest

import stoker
from stoker.errors import StokerWarning
from stoker.sources import Images
from stoker.sources.images import environments
from tests.sources.images.pictures import WHOLE, places, shades, write, write_lmdb
from tests.support import run_script

pytestmark = pytest.mark.filterwarnings("ignore:Skipped sample")
FILES = shades(["Zebra/b.JPG", "cat/10.jpeg", "cat/2.PNG", "cat/z.webp", "cat/a/1.jpg", "cat dog/é 1.JPEG"])
EXPECTED = list(enumerate([0, 1, 1, 1, 1, 2]))
JUNK = dict.fromkeys(
    ["cat/._2.PNG", "cat/Thumbs.db", ".DS_Store", "README.txt", "__MACOSX/cat/1.jpg", ".ipynb_checkpoints/1.jpg"], b"x"
)


def write_tar(path, files, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in reversed(files.items()):
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path


def write_zip(path, files, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in reversed(files.items()):
            archive.writestr(name, data)
    return path


def under(prefix, files):
    return {prefix + name: data for name, data in files.items()}


STORES = {
    "folder": write,
    "tar": write_tar,
    "tar of a parent": lambda path, files: write_tar(path, under("./data/train/", files)),
    "zip": write_zip,
    "deflated zip": lambda path, files: write_zip(path, under("train/", files), zipfile.ZIP_DEFLATED),
}
DATABASES = {"lmdb": write_lmdb, "lmdb in one file": lambda path, files: write_lmdb(path, files, subdir=False)}


@pytest.mark.parametrize("store", STORES)
def test_classes_and_files_come_sorted_and_junk_is_ignored(tmp_path, store):
    images = Images(STORES[store](tmp_path / "data", FILES | JUNK), **WHOLE)
    assert (images.classes, list(images.keys), places(images)) == (["Zebra", "cat", "cat dog"], list(FILES), EXPECTED)


@pytest.mark.parametrize("store", STORES | DATABASES)
def test_a_label_file_chooses_the_rows_and_a_missing_key_is_named_or_skipped(tmp_path, store):
    (tmp_path / "labels").write_text("gone.jpg 1\ncat dog/e\u0301 1.JPEG 7\ncat\\2.PNG 5\n./cat/a/1.jpg 6\n")
    images = Images((STORES | DATABASES)[store](tmp_path / "data", FILES), tmp_path / "labels", **WHOLE)
    with pytest.raises((KeyError, FileNotFoundError), match=r"gone\.jpg"):
        images[0]
    with stoker.Loader(images, 4, workers=1, on_error="skip") as loader:
        ((pixels, labels),) = loader
    assert (pixels[:, 0, 0, 0].tolist(), labels.tolist()) == ([50, 20, 40], [7, 5, 6])


@pytest.mark.parametrize("store", STORES)
def test_images_outside_classes_have_no_label_or_are_left_out_with_a_warning(tmp_path, store):
    if store in ("folder", "tar", "zip"):
        flat = Images(STORES[store](tmp_path / "flat", shades(["a.jpg", "b.jpg"])), **WHOLE)
        assert (flat.classes, places(flat)) == ([], [(0, -1), (1, -1)])
    with pytest.warns(StokerWarning, match=r"cover\.jpg"):
        assert places(Images(STORES[store](tmp_path / "mixed", FILES | {"cover.jpg": b""}), **WHOLE)) == EXPECTED


def test_an_empty_class_keeps_its_number_and_links_are_followed_once(tmp_path):
    root = write(tmp_path / "root", shades(["b/0.jpg"]))
    (root / "a").mkdir()
    (root / "b/up").symlink_to(root)
    (root / "c").symlink_to(write(tmp_path / "elsewhere", shades(["0.jpg"])))
    os.link(root / "b/0.jpg", root / "b" / os.fsdecode(b"\xff.jpg"))
    assert places(Images(root, **WHOLE)) == [(0, 1), (0, 1), (0, 2)]
    (root / "b/up").unlink()
    with tarfile.open(tmp_path / "linked.tar", "w") as archive:
        archive.add(root / "a", "a")
        archive.add(root / "b", "b")
    assert places(Images(tmp_path / "linked.tar", **WHOLE)) == [(0, 1), (0, 1)]


def test_several_archives_are_one_collection(tmp_path):
    parts = list(FILES.items())
    shards = [write_tar(tmp_path / "1.tar", dict(parts[::2])), write_zip(tmp_path / "0.zip", dict(parts[1::2]))]
    assert places(Images(shards, **WHOLE)) == places(Images(tmp_path, **WHOLE)) == EXPECTED
    with pytest.raises(ValueError, match=r"is in both .*0\.zip and .*2\.tar"):
        Images([*shards, write_tar(tmp_path / "2.tar", FILES)])


def test_flat_archives_take_labels_from_their_names_or_from_files_beside_the_images(tmp_path):
    files = shades(["0.jpg", "1.jpg"])
    images = Images([write_tar(tmp_path / name, files) for name in ("dog.tar", "cat.tar")], **WHOLE)
    assert (images.classes, places(images)) == (["cat", "dog"], [(0, 0), (1, 0), (0, 1), (1, 1)])
    shards = [
        write_tar(tmp_path / f"{at}.tar", {f"{at}.jpg": files[f"{at}.jpg"], f"{at}.cls": b"%d\n" % (9 - at)})
        for at in (0, 1)
    ]
    assert places(Images(shards, **WHOLE)) == [(0, 9), (1, 8)]


def test_a_label_beside_an_image_is_its_own_or_an_error(tmp_path):
    files = shades(["x.0.jpg", "x.1.jpg"])
    dotted = write_tar(tmp_path / "dotted.tar", files | {"x.0.cls": b"5", "x.1.cls": b"6"})
    assert places(Images(dotted, **WHOLE)) == [(0, 5), (1, 6)]
    with pytest.raises(ValueError, match=r"x\.0\.jpg"):
        Images(write_tar(tmp_path / "first.tar", files | {"x.1.cls": b"6"}))
    shards = [write_tar(tmp_path / f"{kind}.tar", {f"0.{kind}": b"", "0.cls": b"1"}) for kind in ("jpg", "png")]
    with pytest.raises(ValueError, match=r"0\.cls' is in both"):
        Images(shards)


def test_keys_need_not_name_the_folder_that_holds_all_images_of_an_archive(tmp_path):
    (tmp_path / "labels").write_text("b.jpg 4\na.jpg 2\n")
    archive = write_zip(tmp_path / "val.zip", under("data/val/", shades(["a.jpg", "b.jpg"])))
    assert places(Images(archive, tmp_path / "labels", **WHOLE)) == [(1, 4), (0, 2)]


def cut(path, size):
    os.truncate(path / "data.mdb" if path.is_dir() else path, size)
    return path


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path, "does not exist"),
        (lambda path: write(path, JUNK), "holds no images"),
        (lambda path: write(path.parent, {path.name: b"plain text"}) / path.name, "not a whole tar or zip"),
        (lambda path: write_tar(path, FILES, "w:gz"), "compressed with gzip"),
        (lambda path: cut(write_tar(path, FILES), 3 * 1024), "not a whole tar"),
        (lambda path: cut(write_tar(path, FILES), 3 * 1024 + 520), "not a whole tar"),
        (lambda path: cut(write_zip(path, FILES), 400), "not a whole tar or zip"),
        (lambda path: write_zip(path, FILES, zipfile.ZIP_BZIP2), "zip -0"),
        (lambda path: write_lmdb(path, FILES), "pass labels="),
        (lambda path: cut(write_lmdb(path, {"big": bytes(1 << 20)}), 1 << 16), "cut short|cannot be opened"),
    ],
)
def test_what_cannot_be_read_is_refused_at_once_by_name(tmp_path, make, cause):
    with pytest.raises((ValueError, FileNotFoundError), match=rf"data\b.*({cause})"):
        Images(make(tmp_path / "data"))


@pytest.mark.parametrize("version", [0, 1])
@pytest.mark.parametrize("unwritten", [1 << 20, 8 << 20])
def test_an_lmdb_may_lack_last_pages_only_if_they_are_free(tmp_path, version, unwritten):
    path, image = tmp_path / "data", FILES["cat/2.PNG"] + bytes(30_000)
    with lmdb.open(str(path), map_size=1 << 26, lib_version=version) as environment:
        for key in (b"a", b"b", b"c", b"d", b"e"):
            with environment.begin(write=True) as writing:
                writing.put(key, image)
                if key == b"e":
                    writing.put(b"gone", bytes(unwritten))
                    writing.delete(b"gone")
        page = environment.stat()["psize"]
    size = (path / "data.mdb").stat().st_size
    assert size < unwritten
    (tmp_path / "labels").write_text("a 0\nb 1\nc 2\nd 3\ne 4\n")
    expected = [(2, label) for label in range(5)]
    assert places(Images(path, tmp_path / "labels", **WHOLE)) == expected
    for shorter in range(size - page, page, -page):
        with pytest.raises(ValueError, match=r"cut short|cannot be opened"):
            Images(cut(path, shorter), tmp_path / "labels")


def test_a_file_too_large_to_be_an_image_is_not_read(tmp_path):
    cut(write(tmp_path, {"a/film.jpg": b""}) / "a/film.jpg", 1 << 40)
    with pytest.raises(ValueError, match=r"film\.jpg has 1,099,511,627,776 bytes"):
        Images(tmp_path)[0]


@pytest.fixture
def database(tmp_path):
    (tmp_path / "labels").write_text(
        "".join(f"{key} {label}\n" for key, (_, label) in zip(FILES, EXPECTED, strict=True))
    )
    return write_lmdb(tmp_path / "data", FILES), tmp_path / "labels"


def test_sources_share_an_lmdb_under_any_name_and_then_leave_it_to_the_user(tmp_path, database):
    (tmp_path / "alias").symlink_to(database[0])
    sources = Images(*database, **WHOLE), Images(tmp_path / "alias", database[1], **WHOLE)
    with stoker.Loader(sources[0], 1, workers=3) as one, stoker.Loader(sources[1], 1, workers=3) as other:
        for _ in range(10):
            assert [(a[1][0], b[1][0]) for a, b in zip(one, other, strict=True)] == [(x, x) for _, x in EXPECTED]
    with lmdb.open(str(database[0])) as environment:
        assert environment.stat()["entries"] == len(FILES)


def test_the_users_own_handle_is_shared_wherever_it_is_kept_and_is_never_closed(tmp_path, database):
    script = """
        import sys, types
        import lmdb, stoker
        from stoker.sources import Images

        def check(images, **options):
            with stoker.Loader(images, 2, workers=2, **options) as loader:
                assert [int(label) for _, labels in loader for label in labels] == [0, 1, 1, 1, 1, 2]

        def in_a_local():
            environment = lmdb.open(sys.argv[1])
            check(earlier, executor="thread")
            check(Images(*sys.argv[1:], size=8))
            assert environment.stat()["entries"] == 6

        earlier = Images(*sys.argv[1:], size=8)
        check(earlier)
        in_a_local()
        for keep in (lambda env: types.SimpleNamespace(env=env), lambda env: {"train": (env,)}):
            kept = keep(lmdb.open(sys.argv[1], readonly=True))
            check(earlier, start="fork")
            check(earlier)
            del kept
        environment = lmdb.open(sys.argv[1])
        check(earlier)
        environment.close()
        check(earlier)
        transaction = lmdb.open(sys.argv[1]).begin()
        try:
            earlier[0]
        except ValueError as error:
            print(error)
        """
    assert "keep the environment in a variable" in run_script(tmp_path, script, *database).stdout


def test_a_loaders_threads_do_not_search_the_trainers_variables_for_a_handle(database, monkeypatch):
    images, searchers, locals_in = Images(*database, **WHOLE), set(), environments._locals_in
    monkeypatch.setattr(environments, "_locals_in", lambda at: searchers.add(threading.get_ident()) or locals_in(at))
    environment = lmdb.open(str(database[0]))
    with environment, stoker.Loader(images, 1, workers=2, executor="thread") as loader:
        assert [labels[0] for _, labels in loader] == [label for _, label in EXPECTED]
    assert searchers == {threading.get_ident()}


def test_a_handle_that_only_garbage_holds_is_no_obstacle(tmp_path):
    write_lmdb(path := str(tmp_path / "db"), shades(["a.png"]))
    (tmp_path / "labels").write_text("a.png 1\n")
    cycle = [lmdb.open(path, readonly=True, lock=False)]
    cycle.append(cycle)
    gc.collect()  # In the oldest generation, it outlasts the small collections.
    del cycle
    assert Images(path, tmp_path / "labels").labels.tolist() == [1]
