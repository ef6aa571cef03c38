import numpy as np
import pytest
from PIL import Image, ImageOps
from torch.utils.data import default_collate
from torchvision.transforms import InterpolationMode, v2

import stoker
from stoker.sources import Images, Mix
from stoker.sources.images import decode
from stoker.torch import DataLoader
from tests.sources.images.pictures import CENTRE, PLAIN, encoded, error, opened, photograph, write

FLIPPED = {**PLAIN, "flip": True}
FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


def followed(image, size, crop, flipped, kind=Image.Resampling.NEAREST):
    part = np.asarray(image.resize(size, kind, tuple(crop)))
    return part[:, ::-1] if flipped else part


def tagged(image, orientation, kind):
    tags = Image.Exif()
    tags[decode.ORIENTATION_TAG] = orientation
    return encoded(image, kind, exif=tags.tobytes())


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_reported_crop_and_flip_give_each_views_pixels(tmp_path, orientation, interpolation):
    data = tagged(photograph(1, (130, 90)), orientation, "JPEG")
    upright = ImageOps.exif_transpose(opened(data))
    views = [{"size": (60, 70)}, {"size": 50, "crop": "center", "center_fraction": 0.7}]
    options = {"views": views, "interpolation": interpolation, "exif_rotate": True, "return_crop": True}
    np.random.seed(orientation)
    images, _, info = Images(write(tmp_path, {"0.jpg": data}), **options, **FLIPPED)[[0] * 16]
    assert info["original_size"].tolist() == [[upright.height, upright.width]] * 16
    assert info["orientation"].tolist() == [orientation] * 16
    for view, crops, flips in zip(images, info["crop"], info["flipped"], strict=True):
        assert 0 < flips.sum() < 16
        for pixels, crop, flipped in zip(view, crops, flips, strict=True):
            assert error(pixels, followed(upright, pixels.shape[1::-1], crop, flipped, FILTERS[interpolation])) < 0.5


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_mask_and_a_box_follow_the_crop(tmp_path, kind):
    box, mask = np.array([300, 200, 620, 440]), Image.new("L", (1000, 700))
    mask.paste(255, tuple(box))
    source = Images(write(tmp_path, {"0.jpg": encoded(mask, kind)}), size=64, return_crop=True, **FLIPPED)
    np.random.seed(0)
    for pixels, _, info in (source[0] for _ in range(20)):
        white, crop = pixels[..., 0] > 127, info["crop"]
        assert (white != (followed(mask, (64, 64), crop, info["flipped"]) > 0)).mean() < 0.02
        corners = ((box.reshape(2, 2) - crop[:2]) * 64 / (crop[2:] - crop[:2])).clip(0, 64)
        if info["flipped"]:
            corners[:, 0] = 64 - corners[::-1, 0]
        if (corners[1] - corners[0] > 2).all():
            np.testing.assert_allclose(Image.fromarray(white).getbbox(), corners.ravel(), atol=1)


def test_bicubic_is_pillows(tree, files, tmp_path):
    ours = Images(tree, size=200, interpolation=InterpolationMode.BICUBIC, **CENTRE)[0][0]
    assert np.array_equal(ours, ImageOps.fit(opened(files["a/00.jpg"]), (200, 200), FILTERS["bicubic"]))
    large, deep = encoded(photograph(1, (1203, 901))), np.random.default_rng(0).random((9, 9), np.float32)
    write(tmp_path, {"0.jpg": large})
    Image.fromarray(deep).save(tmp_path / "1.tif")
    source = Images(tmp_path, None, 32, None, False, None, channels_last=True, interpolation="bicubic")
    assert error(source[0][0] * 255, opened(large).resize((32, 32), FILTERS["bicubic"])) < 1.5
    assert error(source[1][0][..., 0], Image.fromarray(deep).resize((32, 32), FILTERS["bicubic"])) < 1e-6


def test_views_share_one_decode_and_differ(tree, monkeypatch):
    calls, real = [], decode.Picture.decode
    monkeypatch.setattr(decode.Picture, "decode", lambda *given: calls.append(1) or real(*given))
    (first, second), labels = Images(tree, size=32, views=2)[:]
    assert len(calls) == len(labels) == 12
    assert (first != second).any(axis=(1, 2, 3)).all()


def test_a_transform_that_reads_another_image_leaves_later_views_alone(tree):
    other = Images(tree, size=64, **CENTRE)
    (first, second), _ = Images(tree, size=64, views=[{"transform": lambda _: other[1][0]}, {}], **CENTRE)[0]
    assert np.array_equal([first, second], other[[1, 0]][0])


@pytest.mark.filterwarnings("ignore:Skipped sample")
def test_views_with_their_own_settings_stay_in_step_when_one_fails(tree):
    def picky(rgb):
        return rgb if rgb.mean() != bad else 1 / 0

    plain = [Images(tree, size=size, **CENTRE)[:][0] for size in (64, 60)]
    bad = plain[1][3].mean()
    views = [{"transform": v2.RandomInvert(1)}, {"size": 60, "transform": picky}]
    source = Images(tree, size=64, views=views, return_crop=True, **CENTRE)
    with stoker.Loader(source, 12, workers=1, on_error="skip") as loader:
        (((first, second), labels, info),) = loader
        assert np.array_equal(first, 255 - np.delete(plain[0], 3, 0))
        assert np.array_equal(second, np.delete(plain[1], 3, 0))
        assert info["original_size"][:, 1].tolist() == [150 + at for at in range(12) if at != 3]
        assert len(labels) == len(info["crop"][1]) == 11


def test_every_way_of_reading_gives_the_same_structure(tree):
    source = Images(tree, views=[{"size": 16}, {"size": 8}], return_crop=True)
    loaders = (
        stoker.Loader(Mix([source, source], [1, 1]), 4),
        DataLoader(source, 4),
        DataLoader(source, 4, collate_fn=lambda rows: default_collate(rows)),
    )
    for (first, second), labels, info in (next(iter(each)) for each in loaders):
        shapes = [tuple(each.shape) for each in (first, second, labels, *info["crop"], *info["flipped"])]
        assert shapes == [(4, 3, 16, 16), (4, 3, 8, 8), (4,), (4, 4), (4, 4), (4,), (4,)]
    assert source[[]][2]["crop"][1].shape == (0, 4)
