"""fill_batches keeps a batch's size when samples are skipped."""

import numpy as np
import pytest
from PIL import Image
from torchvision import datasets, transforms

import stoker
from stoker.sources import Images
from stoker.torch import DataLoader


@pytest.fixture
def folder(tmp_path):
    for number in range(12):
        path = tmp_path / f"class {number:02}" / f"picture {number}.png"
        path.parent.mkdir()
        Image.fromarray(np.random.default_rng(number).integers(256, size=(32, 32, 3), dtype=np.uint8)).save(path)
        if number == 5:
            path.write_bytes(path.read_bytes()[:1500])
    return tmp_path


def picture_folder(folder):
    return datasets.ImageFolder(folder, transforms.ToTensor())


class Many:
    def __init__(self, folder):
        self.rows = picture_folder(folder)

    def __len__(self):
        return 12

    def __getitems__(self, indices):
        return [self.rows[index] for index in indices]


LOADERS = {
    "samples": lambda folder, **options: DataLoader(picture_folder(folder), num_workers=1, **options),
    "getitems": lambda folder, **options: DataLoader(Many(folder), **options),
    "source": lambda folder, **options: stoker.Loader(Images(folder), **options),
    "transform": lambda folder, **options: stoker.Loader(
        range(12), transform=picture_folder(folder).__getitem__, workers=0, **options
    ),
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize(("fills", "second"), [(False, [4, 6, 7]), (True, [4, 6, 7, 4])])
def test_a_skipped_sample_is_named_by_its_file_and_made_up_for_from_its_batch(folder, name, fills, second):
    loader = LOADERS[name](folder, batch_size=4, drop_last=True, on_error="skip", fill_batches=fills)
    with pytest.warns(stoker.StokerWarning, match=r"Skipped sample 5.*picture 5\.png"):
        batches = list(loader)
    assert [labels.tolist() for _, labels in batches] == [[0, 1, 2, 3], second, [8, 9, 10, 11]]
    assert [len(images) for images, _ in batches] == [4, len(second), 4]
    assert len(loader.report().skipped) == 1


def test_a_sample_that_cannot_be_copied_fills_in_as_it_is():
    loader = stoker.Loader([b"a", None, b"c"], 3, transform=memoryview, collate=b"".join, workers=0)
    loader.on_error, loader.fill_batches = "skip", True
    with pytest.warns(stoker.StokerWarning, match="Skipped sample 1"):
        assert list(loader) == [b"aca"]
