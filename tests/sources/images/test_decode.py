import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

import stoker
from stoker.sources import Images
from stoker.sources.images.decode import Picture
from stoker.sources.images.render import painter
from tests.sources.images.pictures import CENTRE, WHOLE, encoded, error, fitted, opened, photograph, write

pytestmark = pytest.mark.filterwarnings("ignore:Skipped sample")


def load(tmp_path, data, **options):
    return Images(write(tmp_path, {"class/image.JPEG": data}), **options)[0][0]


def small():
    return photograph(1, (301, 227))


@pytest.mark.parametrize("number", range(10))
def test_centre_crops_agree_with_pillow_at_every_scale_of_the_decoder(tmp_path, number):
    data = encoded(photograph(number))
    side = min(photograph(number).size)
    for size in (224, 128, side // 4, side * 2 // 7, side // 7, side // 14):
        assert error(load(tmp_path, data, size=size, **CENTRE), fitted(opened(data), (size, size))) < 1.5


KINDS = {
    "grey": ("L", "JPEG", {}),
    "CMYK": ("CMYK", "JPEG", {}),
    "progressive": ("RGB", "JPEG", {"progressive": True}),
    "4:4:4": ("RGB", "JPEG", {"subsampling": 0}),
    "4:2:2": ("RGB", "JPEG", {"subsampling": 1}),
    "stored as RGB": ("RGB", "JPEG", {"keep_rgb": True}),
    "restart markers": ("RGB", "JPEG", {"restart_marker_rows": 1}),
    "PNG": ("RGB", "PNG", {}),
    "palette": ("P", "PNG", {}),
    "palette with alpha": ("P", "PNG", {"transparency": bytes(range(256))}),
    "alpha": ("RGBA", "PNG", {}),
    "grey with alpha": ("LA", "PNG", {}),
    "one bit": ("1", "PNG", {}),
    "WebP": ("RGBA", "WEBP", {}),
    "GIF": ("P", "GIF", {}),
    "BMP": ("RGB", "BMP", {}),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_image_comes_out_as_in_pillow_whatever_its_name(tmp_path, kind):
    mode, container, options = KINDS[kind]
    data = encoded(small().convert(mode), container, **options)
    expected = opened(data).convert("RGBA").convert("RGB")
    assert error(load(tmp_path, data, **WHOLE), expected) < 0.05
    assert error(load(tmp_path, data, size=(60, 150), **CENTRE), fitted(expected, (150, 60))) < 1.5


@pytest.mark.parametrize(
    ("container", "dtype", "white"), [("PNG", "u2", 65535), ("TIFF", ">u2", 65535), ("TIFF", "f4", 1)]
)
def test_deep_greys_are_scaled_and_not_clipped(tmp_path, container, dtype, white):
    grey = np.asarray(small().convert("L"))
    data = encoded(Image.fromarray((grey / 255 * white).astype(dtype)), container, quality=None)
    with pytest.warns(stoker.StokerWarning, match="more than 8 bits"):
        assert (load(tmp_path, data, **WHOLE) == grey[..., None]).all()


@pytest.mark.parametrize("container", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [(1, 1), (1, 900), (900, 1), (2, 3)])
@pytest.mark.parametrize("crop", ["random", "center", None])
def test_the_thinnest_images_fill_the_sample(tmp_path, container, size, crop):
    data = encoded(Image.new("RGB", size, (200, 90, 30)), container)
    assert np.abs(load(tmp_path, data, **{**CENTRE, "crop": crop}) - np.array([200, 90, 30])).max() <= 2


@pytest.mark.parametrize("container", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_only_when_asked(tmp_path, container, orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    data = encoded(small(), container, exif=tags)
    upright = ImageOps.exif_transpose(opened(data))
    assert error(load(tmp_path, data, **WHOLE), opened(data)) < 0.05
    assert error(load(tmp_path, data, exif_rotate=True, **WHOLE), upright) < 0.05
    out, box = np.empty((30, 40, 3), np.uint8), (11.0, 20.0, 131.0, 99.0)
    painter().paint(Picture(data, 1 << 30), box, orientation, out)
    assert error(out, upright.resize((40, 30), Image.Resampling.BILINEAR, box)) < 1.5


def test_a_jpeg_is_decoded_no_larger_and_no_further_down_than_needed():
    picture = Picture(encoded(photograph(1, (640, 480))), 1 << 30)
    whole, factor = picture.decode(reduction=5.9)
    assert (whole.shape, factor) == ((120, 160 * 4), 4)
    whole = whole.copy()
    top, _ = picture.decode(reduction=5.9, bottom=200)
    assert len(top) == 50
    assert (top == whole[:50]).all()


@pytest.mark.parametrize("container", ["JPEG", "PNG"])
def test_any_box_agrees_with_pillow_to_its_last_row_and_column(container):
    data, rng = encoded(photograph(2), container), np.random.default_rng(0)
    image = opened(data).convert("RGB")
    for _ in range(60):
        (left, right), (top, bottom) = (np.sort(rng.choice(side + 1, 2, replace=False)) * 1.0 for side in image.size)
        out = np.empty((*rng.integers(20, 90, 2), 3), np.uint8)
        painter().paint(Picture(data, 1 << 30), (left, top, right, bottom), 1, out)
        expected = np.asarray(image.resize(out.shape[1::-1], Image.Resampling.BILINEAR, (left, top, right, bottom)))
        assert max(error(out[at], expected[at]) for at in (..., 0, -1, np.s_[:, 0], np.s_[:, -1])) < 2.5


@pytest.mark.parametrize("size", [100, 49, 24])
def test_a_random_crop_at_the_smallest_scale_stays_near_pillows(tmp_path, size):
    data = encoded(photograph(2, (400, 400)))
    whole = load(tmp_path, data, **{**CENTRE, "crop": "random"}, size=size, scale=(1, 1), ratio=(1, 1))
    assert error(whole, fitted(opened(data), (size, size))) < 4


def test_fine_detail_is_averaged_and_not_aliased(tmp_path):
    board = Image.fromarray((np.indices((1000, 1000)).sum(0) % 2 * 255).astype(np.uint8))
    assert np.abs(load(tmp_path, encoded(board, "PNG"), **CENTRE) - 127.5).max() < 4


def bad_files():
    jpeg, png = encoded(small()), encoded(small(), "PNG")
    cmyk = encoded(small().convert("CMYK"))
    frame = jpeg.index(b"\xff\xc0") + 5
    return {
        "empty": (b"", "empty"),
        "text": (b"<html>Not found</html>", "no image"),
        "header": (jpeg[:100], "truncated|damaged"),
        "half": (jpeg[: len(jpeg) // 2], "truncated"),
        "tail": (jpeg[:-200], "truncated"),
        "half with an end": (jpeg[: len(jpeg) // 20] + b"\xff\xd9", "truncated"),
        "progressive": (encoded(small(), progressive=True)[:-2000], "truncated"),
        "png": (png[: len(png) // 2], "truncated"),
        "png with a hole": (png[:5000] + b"\xff" * 5000 + png[10_000:], "damaged"),
        "CMYK with an end": (cmyk[: len(cmyk) // 2] + b"\xff\xd9", "truncated"),
        "CMYK filled with zeros": (cmyk[: len(cmyk) // 2] + bytes(4 * len(cmyk)), "truncated"),
        "huge": (jpeg[:frame] + b"\xf0\x00\xf0\x00" + jpeg[frame + 4 :], "61,440 x 61,440 pixels"),
    }


@pytest.mark.parametrize("kind", bad_files())
def test_a_bad_file_is_named_whatever_the_crop_or_skipped(tmp_path, kind):
    data, cause = bad_files()[kind]
    good = encoded(small())
    images = Images(write(tmp_path, {"a/good.jpg": good, "b/bad.jpg": data, "c/good.jpg": good}), size=32)
    for _ in range(10):
        with pytest.raises(ValueError, match=rf"b/bad\.jpg cannot be used: .*({cause})"):
            images[1]
    images = Images(tmp_path, exif_rotate=True, **CENTRE)
    with stoker.Loader(images, 3, workers=0, on_error="skip") as loader:
        ((pixels, labels),) = loader
    assert labels.tolist() == [0, 2]
    assert (pixels == images[0][0]).all()


def test_the_pixel_limit_holds_for_every_format(tmp_path):
    for container in ("JPEG", "PNG"):
        assert load(tmp_path, encoded(small(), container), max_pixels=301 * 227).any()
        with pytest.raises(ValueError, match="301 x 227 pixels, and max_pixels is 68,326"):
            load(tmp_path, encoded(small(), container), max_pixels=301 * 227 - 1)


def test_harmless_oddities_of_a_jpeg_are_tolerated_as_in_pillow(tmp_path):
    jpeg = encoded(small())
    tables = jpeg.index(b"\xff\xdb")
    for odd in (jpeg + b"trailer", jpeg[:-2] + bytes(50) + jpeg[-2:], jpeg[:tables] + b"\xff\xff" + jpeg[tables:]):
        assert error(load(tmp_path, odd, **WHOLE), opened(jpeg)) < 0.05


def test_a_damaged_jpeg_never_shows_the_pixels_of_the_image_before_it():
    jpeg, rng = encoded(photograph(1, (96, 96))), np.random.default_rng(0)
    before = [Picture(encoded(Image.new("L", (200, 200), grey)), 1 << 30) for grey in (0, 255)]
    decoded = 0
    for _ in range(400):
        data = bytearray(jpeg)
        data[rng.integers(len(data) if rng.random() < 0.5 else 640)] = rng.choice([0xFF, rng.integers(256)])
        results = []
        for picture in before:
            picture.decode()
            try:
                results.append(Picture(bytes(data), 1 << 16).decode(bottom=60)[0].copy())
            except ValueError:
                break
        else:
            decoded += 1
            assert np.array_equal(*results)
    assert decoded > 100


@pytest.mark.parametrize("kind", KINDS)
def test_truncation_is_found_even_if_pillow_was_told_to_overlook_it(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    mode, container, options = KINDS[kind]
    data = encoded(small().convert(mode), container, **options)
    for exif_rotate in (False, True):
        assert load(tmp_path, data, exif_rotate=exif_rotate).any()
        with pytest.raises(ValueError, match="truncated"):
            load(tmp_path, data[: len(data) * 3 // 4], exif_rotate=exif_rotate)


@pytest.mark.parametrize("orientation", [3, 6])
def test_a_tiff_which_pillow_turns_itself_is_not_turned_twice(tmp_path, orientation):
    data = encoded(small(), "TIFF", quality=None, tiffinfo={0x0112: orientation})
    assert error(load(tmp_path, data, exif_rotate=True, **WHOLE), ImageOps.exif_transpose(opened(data))) < 0.05


def test_a_png_whose_pixels_fail_their_crc_is_refused(tmp_path):
    def chunk(kind, data):
        return len(data).to_bytes(4, "big") + kind + data + zlib.crc32(kind + data).to_bytes(4, "big")

    pixels = zlib.compress((b"\0" + bytes([77] * 8)) * 8, 0)
    head = encoded(Image.new("L", (8, 8)), "PNG")[:33]
    whole = head + chunk(b"IDAT", pixels[:-4]) + chunk(b"IDAT", pixels[-4:])  # Pillow stops before zlib's checksum.
    files = {"a.png": whole + chunk(b"IEND", b""), "b.png": whole, "c.png": whole.replace(b"MMMM", b"MMNM", 1)}
    write(tmp_path, files)
    source = Images(tmp_path, **WHOLE)
    assert (source[[0, 1]][0] == 77).all()
    with pytest.raises(ValueError, match=r"c\.png.*CRC"):
        source[2]
