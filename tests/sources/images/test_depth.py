"""Images of more than 8 bits a channel."""

import io
import pickle
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import stoker
from stoker.cli.main import main
from stoker.sources import Images
from tests.sources.images.pictures import WHOLE, encoded, opened, photograph, write
from tests.support import run_script

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")

FLOATS = {**WHOLE, "dtype": "float32"}
RAMP = np.arange(256, dtype=np.uint16).reshape(16, 16)
NOISE = np.random.default_rng(0).integers(0, 1 << 16, (9, 14, 4), np.uint16)


def png(values):
    """Pillow writes no 16-bit colour. Each row is stored as its difference from the one above."""
    height, width, channels = values.shape
    rows = values.astype(">u2").view(np.uint8).reshape(height, -1)
    lines = np.insert(np.diff(rows, axis=0, prepend=np.zeros_like(rows[:1])), 0, 2, axis=1)
    header = struct.pack(">IIBBBBB", width, height, 16, (0, 4, 2, 6)[channels - 1], 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(lines.tobytes()), b"IEND")
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, photometric="rgb" if values.ndim > 2 else "minisblack", **options)
    return file.getvalue()


def source(tmp_path, data, **options):
    return Images(write(tmp_path, {"a.png": data, "b.png": data}), **options)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_png_keeps_its_sixteen_bits_in_every_mode(tmp_path, channels):
    pixels, _ = source(tmp_path, png(NOISE[..., :channels].copy()), **FLOATS)[0]
    assert (np.rint(pixels * 65535) == NOISE[..., : 3 if channels > 2 else 1]).all()


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize(
    "options", [{"compression": "zlib", "predictor": True}, {"rowsperstrip": 2}, {"tile": (16, 16)}]
)
def test_a_colour_tiff_keeps_them_however_it_is_stored(tmp_path, options, byteorder):
    pixels, _ = source(tmp_path, tiff(NOISE[..., :3], byteorder=byteorder, **options), **FLOATS)[0]
    assert (np.rint(pixels * 65535) == NOISE[..., :3]).all()


@pytest.mark.parametrize(("dtype", "white"), [("uint8", 255), ("uint16", 65535), ("float32", 1)])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_tiff_whose_least_value_is_white_is_not_inverted(tmp_path, dtype, white, compression):
    stored = ((255 - RAMP) * (white / 255)).astype(dtype)
    tifffile.imwrite(file := io.BytesIO(), stored, photometric="miniswhite", compression=compression)
    assert np.allclose(source(tmp_path, file.getvalue(), **FLOATS)[0][0], RAMP[..., None] / 255, atol=1e-6)


def test_colour_that_pillow_cuts_is_said_and_what_it_misreads_is_refused(tmp_path):
    rgb = NOISE[..., :3]
    planes, ppm = rgb.transpose(2, 0, 1), b"P6 14 9 65535\n" + rgb.astype(">u2").tobytes()
    for data in (tiff(planes, planarconfig="separate", compression="zlib"), ppm):
        with pytest.warns(stoker.StokerWarning, match="reads only 8 bits"):
            assert np.abs(source(tmp_path, data, **FLOATS)[0][0] - rgb / 65535).max() < 1 / 255
    with pytest.raises(ValueError, match="cannot be used: Pillow misreads"):
        source(tmp_path, tiff(planes, planarconfig="separate"), **FLOATS)[0]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("crop", ["random", "center", None])
def test_crops_flips_turns_and_normalisation_are_those_of_eight_bits(tmp_path, crop, orientation):
    tags, grey, batches = Image.Exif(), photograph(1, (101, 77)).convert("L"), []
    tags[0x0112] = orientation
    for image in (grey, Image.fromarray(np.asarray(grey, np.uint16))):
        options = {"size": (24, 40), "crop": crop, "exif_rotate": True, "value_range": (0, 255)}
        np.random.seed(0)
        batches.append(source(tmp_path, encoded(image, "PNG", exif=tags), **options)[[0] * 8][0])
    assert np.abs(batches[0] - batches[1]).max() < 2.5 / 255 / 0.224


def test_a_resize_keeps_levels_that_eight_bits_would_merge(tmp_path):
    data = png(RAMP[..., None])
    pixels, _ = source(tmp_path, data, **{**FLOATS, "size": 11, "crop": "center"})[0]
    expected = ImageOps.fit(opened(data).convert("F"), (11, 11), Image.Resampling.BILINEAR)
    assert np.abs(pixels[..., 0] * 65535 - np.asarray(expected)).max() < 0.01


@pytest.mark.parametrize("options", [WHOLE, {**FLOATS, "dtype": "float16"}, {**FLOATS, "transform": np.copy}])
def test_fewer_bits_get_one_warning_unless_the_range_is_given(tmp_path, options):
    images = source(tmp_path, png(RAMP[..., None] + 1000), **options)
    with pytest.warns(stoker.StokerWarning, match=r"a\.png has more than 8 bits.*value_range=") as caught:
        images[:], images[:]
    assert len(caught) == 1
    pixels, _ = pickle.loads(pickle.dumps(Images(tmp_path, value_range=(1000, 1255), **options)))[0]
    assert (np.rint(pixels[..., 0] * (1.0 if pixels.dtype == np.uint8 else 255.0)) == RAMP).all()


def test_worker_processes_warn_once_between_them_over_all_epochs(tmp_path):
    write(tmp_path / "deep", {f"{at}.png": png(RAMP[..., None]) for at in range(8)})
    script = """
        import numpy, stoker
        with stoker.Loader(stoker.sources.Images("deep", size=8, transform=numpy.copy), workers=2) as loader:
            list(loader), list(loader)
        """
    assert run_script(tmp_path, script).stderr.count("more than 8 bits") == 1


def test_values_outside_a_given_range_are_clipped_and_others_are_not(tmp_path):
    data = tiff(np.array([[-1000, 0, 500, 70_000]], np.int32))
    assert source(tmp_path, data, value_range=(-500, 500), **FLOATS)[0][0][0, :, 0].tolist() == [0, 0.5, 1, 1]
    assert np.rint(source(tmp_path, data, **FLOATS)[0][0][0, :, 0] * 65535).tolist() == [-1000, 0, 500, 70_000]


@pytest.mark.parametrize(
    ("stored", "expected", "doubt"), [([0, 255], [0, 1], "floats above 1"), ([np.nan, np.inf], [0, 1], "NaN")]
)
def test_what_is_assumed_of_floats_is_said(tmp_path, stored, expected, doubt):
    with pytest.warns(stoker.StokerWarning, match=doubt):
        assert source(tmp_path, tiff(np.array([stored], np.float32)), **FLOATS)[0][0][0, :, 0].tolist() == expected


@pytest.mark.parametrize("channels", [1, 3])
def test_a_truncated_one_is_named(tmp_path, channels):
    with pytest.raises(ValueError, match=r"a\.png cannot be used: it is truncated"):
        source(tmp_path, png(NOISE[..., :channels].copy())[:-100], **FLOATS)[0]


@pytest.mark.parametrize("wrong", [255, (1, 1), (2, 1), (0, np.inf), (0, 1, 2), "01"])
def test_a_wrong_range_is_refused(tmp_path, wrong):
    with pytest.raises(ValueError, match="value_range must be"):
        Images(tmp_path, value_range=wrong)


def test_pack_does_not_shrink_one_into_a_jpeg(tmp_path):
    write(tmp_path / "in", {"a.png": png(RAMP[..., None])})
    with pytest.warns(stoker.StokerWarning, match="not shrunk"):
        assert main(["pack", str(tmp_path / "in"), str(tmp_path / "out"), "--max-side", "8"]) == 0
    assert (np.rint(Images(tmp_path / "out", **FLOATS)[0][0][..., 0] * 65535) == RAMP).all()
