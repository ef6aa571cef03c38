import json
import pickle
import shutil

import numpy as np
import pytest
import torch

import stoker
from stoker.sources import Images, Mix
from stoker.torch import DataLoader
from tests.sources.images.pictures import WHOLE, shades, write, write_lmdb

pytestmark = pytest.mark.filterwarnings("ignore:Skipped sample")
NAMES = [f"{at}.png" for at in range(6)]
BESIDE = {"caption": ".txt", "meta": ".json", "raw": ".bin"}


def stored(folder, kind, **changes):
    files = shades(NAMES)
    for at in range(6):
        files |= {
            f"{at}.txt": f"café {at}\n".encode(),
            f"{at}.json": json.dumps({"at": at}).encode(),
            f"{at}.bin": b"\xff",
        }
    write(folder / "data", {name: data for name, data in (files | changes).items() if data is not None})
    return folder / "data" if kind == "folder" else shutil.make_archive(folder / "shard", kind, folder, "data")


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("kind", ["folder", "tar", "zip"])
def test_files_beside_the_images_are_read_by_their_suffix(tmp_path, kind, labelled):
    labels = write(tmp_path, {"labels": "".join(f"{name} 0\n" for name in NAMES).encode()}) / "labels"
    source = Images(stored(tmp_path, kind), labels if labelled else None, fields=BESIDE, **WHOLE)
    assert pickle.loads(pickle.dumps(source))[4][2] == {"caption": "café 4", "meta": {"at": 4}, "raw": b"\xff"}
    assert source[[5, 0]][2]["caption"] == ["café 5", "café 0"]


@pytest.mark.parametrize("kind", ["folder", "tar"])
def test_a_missing_or_damaged_file_is_named_and_costs_only_its_sample(tmp_path, kind):
    path = stored(tmp_path, kind, **{"1.txt": None, "2.json": b"{", "3.png": b""})
    source = Images(path, fields={**BESIDE, "row": range(6)}, **WHOLE)
    with pytest.raises(FileNotFoundError, match=r"\.txt file of .*1\.png"):
        source[1]
    with pytest.raises(ValueError, match=r"\.json file of .*2\.png"):
        source[2]
    with stoker.Loader(source, 6, on_error="skip") as loader:
        ((pixels, _, fields),) = loader
        assert (pixels[:, 0, 0, 0] // 10).tolist() == fields["row"].tolist() == [0, 4, 5]
        assert fields["caption"] == ["café 0", "café 4", "café 5"]


def test_values_by_row_and_by_key_follow_their_images(tmp_path):
    fields = {
        "caption": {name: f"of {name}" for name in reversed(NAMES)},
        "weight": [at / 2 for at in range(6)],
        "vector": torch.arange(12).reshape(6, 2),
        "name": np.array(NAMES),
        "boxes": [np.zeros((at, 4)) for at in range(6)],
    }
    source = Images(write(tmp_path, shades(NAMES)), fields=fields, **WHOLE)
    for data in (source, torch.utils.data.Subset(source, [5, 1, 2]), Mix([source, source], [1, 2])):
        for pixels, _, got in DataLoader(data, 4, shuffle=True, num_workers=1):
            rows = pixels[:, 0, 0, 0].long() // 10
            assert got["caption"] == [f"of {name}" for name in got["name"]] == [f"of {row}.png" for row in rows]
            assert (got["weight"] * 2).tolist() == (got["vector"][:, 0] // 2).tolist() == rows.tolist()
            assert list(map(len, got["boxes"])) == rows.tolist()
    source[1][2]["boxes"][:] = source[1][2]["vector"][:] = 7
    assert (source[1][2]["boxes"].sum(), source[1][2]["vector"].sum()) == (0, 5)


def test_a_map_sees_a_caption_that_was_rewritten(tmp_path):
    def captions():
        source = Images(tmp_path / "data", fields={"caption": ".txt"}, **WHOLE)
        return stoker.map(source, lambda row: {"text": row[2]["caption"]}, output=tmp_path / "mapped")[0]["text"]

    stored(tmp_path, "folder")
    assert captions() == "café 0"
    (tmp_path / "data/0.txt").write_text("other")
    assert captions() == "other"


def test_fields_that_cannot_be_given_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"LMDB .* has no \.txt files"):
        Images(write_lmdb(tmp_path / "a.lmdb", shades(NAMES)), fields={"caption": ".txt"})
    with pytest.raises(ValueError, match="'crop', which return_crop"):
        Images(stored(tmp_path, "folder"), fields={"crop": NAMES}, return_crop=True)
