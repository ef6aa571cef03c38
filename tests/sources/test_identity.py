"""Every source that reads files, after they were replaced or rewritten."""

import io
import itertools
import os
import pickle
import shutil
import time
import zipfile
from pathlib import Path

import grain
import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import feather, parquet
from tensordict import TensorDict
from torch.utils import data

import stoker
from stoker.sources import Images, Mix, Table, TokenShards, identity, write_tokens
from tests.sources.images import pictures
from tests.sources.tokens.megatron_files import write_megatron
from tests.support import run_script

ROWS = 70
CHANGED = "has changed since the source was made"


def values(value):
    """One row differs between the versions, far from both ends."""
    return np.where(np.arange(ROWS) == 37, value, 1)


def files_of(value):
    encoded = (pictures.encoded(Image.new("L", (4, 4), int(each)), "BMP") for each in values(value))
    return {f"cat/{at:02}.bmp": picture for at, picture in enumerate(encoded)}


def write_zip(folder, value):
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        for name, picture in files_of(value).items():
            archive.writestr(zipfile.ZipInfo(name), picture)


def write_lmdb(folder, value):
    pictures.write_lmdb(str(folder / "db"), files_of(value))
    (folder / "db/lock.mdb").unlink(missing_ok=True)
    (folder / "labels.txt").write_text("".join(f"{name} 0\n" for name in files_of(value)))


def images(path, labels=None):
    return Images(path, labels, **pictures.WHOLE)


KINDS = {
    "npy": (lambda folder, value: np.save(folder / "x.npy", values(value)), Table),
    "arrow": (
        lambda folder, value: feather.write_feather(pa.table({"x": values(value)}), folder / "t", "uncompressed"),
        lambda folder: Table(folder / "t"),
    ),
    "parquet": (lambda folder, value: parquet.write_table(pa.table({"x": values(value)}), folder / "t.pq"), Table),
    "tensordict": (lambda folder, value: TensorDict({"x": torch.tensor(values(value))}, [ROWS]).memmap_(folder), Table),
    "tokens": (
        lambda folder, value: write_tokens(folder / "a.bin", values(value).repeat(100)),
        lambda folder: TokenShards(folder, 99, "stream"),
    ),
    "megatron": (
        lambda folder, value: write_megatron(folder / "a", [[each] * 100 for each in values(value)]),
        lambda folder: TokenShards(folder, 99, "bos"),
    ),
    "folder": (lambda folder, value: pictures.write(folder, files_of(value)), images),
    "zip": (write_zip, images),
    "lmdb": (write_lmdb, lambda folder: images(folder / "db", folder / "labels.txt")),
    "mix": (lambda folder, value: np.save(folder / "x.npy", values(value)), lambda folder: Mix([Table(folder)], [1])),
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def written(folder, kind, value):
    folder.mkdir()
    KINDS[kind][0](folder, value)
    return folder


def change(folder, newer, how):
    time.sleep(0.02)  # File times advance in ticks.
    if how == "folder swapped":
        folder.rename(folder.with_name("old"))
        newer.rename(folder)
        return
    for path in [path for path in newer.rglob("*") if path.is_file()]:
        if (target := folder / path.relative_to(newer)).read_bytes() != path.read_bytes():
            path.replace(target) if how == "replaced" else target.write_bytes(path.read_bytes())


def largest(source, **options):
    with stoker.Loader(source, 16, **options) as loader:
        parts = [
            batch["x"] if isinstance(batch, dict) else batch[0] if type(batch) is tuple else batch for batch in loader
        ]
    return max(int(part.max()) for part in parts)


def old_or_refused(read):
    try:
        assert read() == 2
    except (ValueError, stoker.StokerError) as error:
        assert CHANGED in str(error)


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("how", ["replaced", "rewritten"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_file_gives_the_old_values_or_an_error(tmp_path, monkeypatch, kind, how, sampled):
    if sampled:  # As for a large file, whose samples miss the change.
        monkeypatch.setattr(identity, "_WHOLE_FILE", 0)
        monkeypatch.setattr(identity, "_SAMPLE_BYTES", 8)
    newer, folder = written(tmp_path / "newer", kind, 3), tmp_path / "data"
    time.sleep(0.02)
    source = KINDS[kind][1](written(folder, kind, 2))
    assert largest(source) == 2
    change(folder, newer, how)
    old_or_refused(lambda: largest(source, workers=0))
    old_or_refused(lambda: largest(source, workers=1, executor="process", start="fork"))
    old_or_refused(lambda: largest(pickle.loads(pickle.dumps(source)), workers=0))
    assert largest(KINDS[kind][1](folder)) == 3


@pytest.mark.parametrize("kind", ["npy", "zip"])
def test_a_clean_worker_names_a_replaced_file(tmp_path, kind):
    source = KINDS[kind][1](folder := written(tmp_path / "data", kind, 2))
    change(folder, written(tmp_path / "newer", kind, 3), "replaced")
    with pytest.raises((ValueError, stoker.StokerError), match=rf"(x\.npy|a\.zip) {CHANGED}"):
        largest(source, workers=1, executor="process", start="clean")


@pytest.mark.parametrize("kind", ["npy", "tokens"])
def test_a_mapped_file_that_is_rewritten_within_an_epoch_is_noticed_at_the_next_batch(tmp_path, kind):
    source = KINDS[kind][1](folder := written(tmp_path / "data", kind, 2))
    source[[0]]
    change(folder, written(tmp_path / "newer", kind, 3), "rewritten")
    with pytest.raises(ValueError, match=CHANGED):
        source[[37]]


def test_a_folder_of_old_images_that_takes_the_place_of_an_open_one_is_refused(tmp_path):
    pictures.write(tmp_path / "newer", dict.fromkeys(files_of(3), files_of(3)["cat/37.bmp"]))
    source = images(written(tmp_path / "data", "folder", 2))
    change(tmp_path / "data", tmp_path / "newer", "folder swapped")
    with pytest.raises(ValueError, match=CHANGED):
        source[1]


@pytest.mark.parametrize("kind", KINDS)
def test_new_permissions_and_links_change_no_file(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(identity, "_WHOLE_FILE", 0)
    source = KINDS[kind][1](folder := written(tmp_path / "data", kind, 2))
    time.sleep(0.02)
    shutil.copytree(folder, tmp_path / "links", copy_function=os.link)
    for path in folder.rglob("*"):
        path.chmod(0o755)
    assert largest(source) == largest(pickle.loads(pickle.dumps(source))) == 2


def test_a_pickle_whose_maker_has_ended_takes_copies_of_large_files_and_no_other_contents(tmp_path):
    (folder := tmp_path / "data").mkdir()
    np.save(folder / "x.npy", column := np.full(1 << 20, 2))
    script = "import pickle, sys, stoker; pickle.dump(stoker.sources.Table(sys.argv[1]), open(sys.argv[2], 'wb'))"
    run_script(tmp_path, script, str(folder), str(tmp_path / "pickle"))
    np.save(folder / "x.npy", column)
    assert pickle.loads((tmp_path / "pickle").read_bytes())[5]["x"] == 2
    np.save(folder / "x.npy", column + 1)
    with pytest.raises(ValueError, match=CHANGED):
        pickle.loads((tmp_path / "pickle").read_bytes())


LOADERS = {
    "Loader": lambda source, **options: stoker.Loader(source, 16, shuffle=True, workers=0, **options),
    "torch": lambda source, **options: stoker.torch.DataLoader(
        data.StackDataset(data.ConcatDataset([type("Own", (data.Subset,), {})(source, range(50))])), 16, **options
    ),
    "grain": lambda source, **options: stoker.grain.DataLoader(
        data_source=source, sampler=grain.samplers.IndexSampler(50, num_epochs=1), **options
    ),
}


@pytest.mark.parametrize(("kind", "door"), [*itertools.product(KINDS, ["Loader"]), ("npy", "torch"), ("npy", "grain")])
def test_a_state_resumes_over_a_copy_and_is_refused_over_other_contents(tmp_path, monkeypatch, kind, door):
    monkeypatch.setattr("stoker.sources.images.folder_files._NOTED", ROWS)
    make, source_of = LOADERS[door], KINDS[kind][1]
    loader = make(source_of(folder := written(tmp_path / "data", kind, 2)))
    next(batches := iter(loader))
    within, rest = loader.state_dict(), len(list(batches))
    copy = make(source_of(Path(shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile))))
    copy.load_state_dict(within)
    assert len(list(copy)) == rest

    other = source_of(written(tmp_path / "other", kind, 3))
    with pytest.raises(stoker.StateError, match="other files"):
        make(other).load_state_dict(within)
    if door != "grain":
        make(other, check_replays=False).load_state_dict(within)
    make(other).load_state_dict(loader.state_dict())


def test_a_link_that_leads_to_another_image_is_refused(tmp_path):
    source = images(folder := written(tmp_path / "data", "folder", 2))
    time.sleep(0.02)
    (folder / "cat/01.bmp").unlink()
    (folder / "cat/01.bmp").symlink_to("37.bmp")
    with pytest.raises(ValueError, match=CHANGED):
        source[1]


def test_a_state_resumes_with_its_columns_in_another_order_and_a_subclass_keeps_its_attributes(tmp_path):
    class Own(Table):
        def __init__(self, *arguments):
            self._cache = {1: 2}
            super().__init__(*arguments)
            self._files = ["mine"]

    np.save((folder := written(tmp_path / "data", "npy", 2)) / "y.npy", values(5))
    first, second = (stoker.Loader(Own(folder, list(names)), 64, workers=0) for names in ("xy", "yx"))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert [list(batch) for batch in second] == [["y", "x"]]


def test_a_state_is_refused_under_other_labels(tmp_path):
    folder = written(tmp_path / "data", "lmdb", 2)
    loader = stoker.Loader(KINDS["lmdb"][1](folder), 16, workers=0)
    next(iter(loader))
    (folder / "labels.txt").write_text((folder / "labels.txt").read_text().replace("37.bmp 0", "37.bmp 1"))
    with pytest.raises(stoker.StateError, match="other files"):
        stoker.Loader(KINDS["lmdb"][1](folder), 16).load_state_dict(loader.state_dict())


def test_a_rank_with_files_of_its_own_takes_the_state_of_rank_0(tmp_path):
    written(tmp_path / "0", "npy", 2), written(tmp_path / "1", "npy", 3)
    script = """
        import os, stoker, torch.distributed as group

        rank = int(not os.fork())
        group.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
        loader = stoker.Loader(stoker.sources.Table(str(rank)), 16, workers=0, shard=None)
        next(iter(loader))
        group.broadcast_object_list(states := [loader.state_dict()])
        loader.load_state_dict(states[0])
        os.write(1, b"%d:%d " % (rank, sum(batch["x"].sum() for batch in loader)))
        group.barrier()
        os._exit(0) if rank else os.wait()
    """
    printed = run_script(tmp_path, script, env={"GLOO_SOCKET_IFNAME": "lo"}).stdout
    assert sorted(printed.split()) == [f"{rank}:{values(2 + rank)[16:].sum()}" for rank in range(2)]


@pytest.mark.parametrize("where", ["pixels", "directory"])
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_member_with_a_wrong_crc_is_refused(tmp_path, where, compression):
    picture, buffer = pictures.encoded(Image.new("L", (8, 8), 77), "BMP"), io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression, compresslevel=0) as archive:
        archive.writestr("cat/a.bmp", picture)
        archive.writestr("cat/b.bmp", picture)
    raw = bytearray(buffer.getvalue())
    raw[raw.index(bytes([77] * 64)) + 9 if where == "pixels" else raw.index(b"PK\1\2") + 16] ^= 1
    (tmp_path / "a.zip").write_bytes(raw)
    source = images(tmp_path / "a.zip")
    with pytest.raises(ValueError, match=r"a\.bmp.*CRC"):
        source[0]
    assert (source[1][0] == 77).all()
