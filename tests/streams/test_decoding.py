import copy
import gzip
import io
import pickle
import random
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest

from stoker.engine.job import TURNED_OFF
from stoker.errors import ShardError
from stoker.streams import decoding
from stoker.streams.decoding import decode
from stoker.vision.hooks import Replacement

pytest.importorskip("torchvision")
pytest.importorskip("simplejpeg")

import torch
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.vision import chains

PICTURE = chains.picture(random.Random(0), 90, 70)
JPEG = chains.encoded(PICTURE, "420")


def saved(save, *values, **named):
    save(file := io.BytesIO(), *values, **named)
    return file.getvalue()


def by_pillow(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def image_of(data=JPEG):
    return decode({"jpg": data})["jpg"]


def seen(value):
    return (value.mode, value.size, value.tobytes()) if isinstance(value, Image.Image) else value


@pytest.fixture
def pillow_decodes(monkeypatch):
    from stoker.vision import encoded

    calls, original = [], encoded._by_pillow
    monkeypatch.setattr(encoded, "_by_pillow", lambda data: calls.append(data) or original(data))
    return calls


def test_a_sample_is_decoded_as_webdataset_decodes_it():
    autodecode = pytest.importorskip("webdataset.autodecode")
    sample = {
        "__key__": "a/b",
        "txt": "na\N{LATIN SMALL LETTER I WITH DIAERESIS}ve\n".encode(),
        "cls": b"17\n",
        "meta.json": b'{"a": [1, null, 2.5]}',
        "json.gz": gzip.compress(b"[1]"),
        "npy": saved(np.save, np.asfortranarray(np.eye(2, 3, dtype=">f4"))),
        "npz": saved(np.savez_compressed, a=np.arange(3), b=np.array("x")),
        "flac": b"unknown",
        **{f"{form}.jpg": chains.encoded(PICTURE, form) for form in chains.FORMS},
        **{name: saved(PICTURE.save, name) for name in ("png", "webp", "bmp", "gif", "tiff", "ppm")},
    }
    theirs = autodecode.Decoder([autodecode.imagehandler("pil")])(dict(sample))
    np.testing.assert_equal(*({name: seen(each) for name, each in row.items()} for row in (decode(sample), theirs)))


def test_letter_case_and_byte_order_marks_do_not_matter():
    mark = "\ufeff".encode()
    row = {"TXT": mark + b"a", "Cls": mark + b"3\r\n", "x.JSON.GZ": gzip.compress(mark + b"{}")}
    assert decode(row) == {"TXT": "a", "Cls": 3, "x.JSON.GZ": {}}


def test_values_that_are_not_bytes_and_the_given_row_stay_as_they_are():
    row = {"txt": b"a", "cls": 3, "json": "[]", "jpg": None, "tags": [{"a": [1]}], 5: b"x"}
    assert decode(row) == {**row, "txt": "a"}
    assert row["txt"] == b"a"


def test_nothing_is_unpickled():
    data = pickle.dumps([1])
    row = dict.fromkeys(("pkl", "pickle", "pyd", "pth"), data)
    assert decode({**row, "pkl.gz": gzip.compress(data)}) == {**row, "pkl.gz": data}
    objects = np.array([{}], object)
    for field, data in (("npy", saved(np.save, objects)), ("npz", saved(np.savez, a=objects))):
        with pytest.raises(ShardError, match="never unpickled"):
            decode({field: data})


@pytest.mark.parametrize(
    ("field", "data"),
    [
        ("txt", b"\xff"),
        ("cls", b"cat"),
        ("a.json", b"{"),
        ("json", b"[" * 100_000),
        ("npy", saved(np.save, np.arange(9))[:-1]),
        ("npz", b"PK"),
        ("txt.gz", gzip.compress(b"text")[:-3]),
        ("jpg", JPEG[:-200]),
        ("jpg", b""),
        ("png", b"<html>Not found"),
        ("png", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_field_is_named(field, data):
    with pytest.raises(ShardError, match=f"The field '{field}' cannot be decoded: .+on_error"):
        decode({"__key__": "a", field: data})


def test_a_row_that_is_no_dict_is_refused():
    with pytest.raises(TypeError, match="dicts, not tuple"):
        decode((JPEG, 1))


def test_a_field_that_would_grow_past_the_limit_is_refused_in_little_memory(monkeypatch):
    monkeypatch.setattr(decoding, "MOST_BYTES", 1 << 20)
    header = {"descr": "|u1", "fortran_order": False, "shape": (1 << 40,)}
    fields = [
        ("txt.gz", gzip.compress(bytes(1 << 20)) * 64, "limit of 1 MiB"),
        ("npz", saved(np.savez_compressed, a=np.zeros(16 << 20, np.uint8)), "limit of 1 MiB"),
        ("npy", saved(np.lib.format.write_array_header_1_0, header), "header claims"),
    ]
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.npy", saved(np.save, np.zeros(9)))
    tracemalloc.start()
    try:
        for field, data, words in [*fields, ("npz", file.getvalue(), "NumPy does not write")]:
            with pytest.raises(ShardError, match=words):
                decode({field: data})
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    assert len(decode({"gz": gzip.compress(bytes(1 << 20))})["gz"]) == 1 << 20


def test_a_depth_map_keeps_its_sixteen_bits():
    depths = np.array([[0, 300, 65_535]], np.uint16)
    image = decode({"depth.png": saved(Image.fromarray(depths).save, "png")})["depth.png"]
    assert np.asarray(image).tolist() == depths.tolist()


def test_images_in_parquet_are_decoded_as_datasets_decodes_them():
    datasets = pytest.importorskip("datasets")
    exif = Image.Exif()
    exif[0x0112] = 6
    for data in (
        JPEG,
        saved(PICTURE.save, "jpeg", exif=exif),
        chains.encoded(PICTURE, "grey"),
        saved(PICTURE.save, "png"),
    ):
        file = {"bytes": data, "path": None}
        row = decode({"image": file, "frames": [None, file], "pair": {"left": file}})
        expected = seen(datasets.Image(mode="RGB").decode_example(file))
        assert seen(row["image"]) == seen(row["frames"][1]) == seen(row["pair"]["left"]) == expected


def test_other_files_in_parquet_stay_and_paths_are_not_followed():
    row = {"audio": {"bytes": b"RIFF0000WAVE", "path": "a.wav"}}
    assert decode(row) == row
    with pytest.raises(ShardError, match=r"'image'.*only the path 'a\.jpg'"):
        decode({"image": {"bytes": None, "path": "a.jpg"}})


def changed(change):
    return lambda image: (change(image), image)[1]


USES = {
    "array": lambda image: np.array(image).tolist(),
    "pixel": lambda image: image.getpixel((3, 4)),
    "access": lambda image: image.load()[3, 4],
    "crop": lambda image: image.crop((1, 2, 30, 40)),
    "resize": lambda image: image.resize((9, 9)),
    "same size": lambda image: image.resize(image.size),
    "rotate": lambda image: image.rotate(30),
    "grey": lambda image: image.convert("L"),
    "rgb": lambda image: image.convert("RGB"),
    "filter": lambda image: image.filter(ImageFilter.BLUR),
    "split": lambda image: image.split()[1],
    "histogram": lambda image: image.histogram(),
    "upright": ImageOps.exif_transpose,
    "save": lambda image: saved(image.save, "png"),
    "pickle": lambda image: pickle.loads(pickle.dumps(image)),
    "copy": copy.copy,
    "deep copy": copy.deepcopy,
    "equal": lambda image: (image == by_pillow(JPEG), by_pillow(JPEG) == image_of(), image_of() == image_of()),
    "attributes": lambda image: (image.size, image.mode, image.info, image.format, image.getbands()),
    "blend": lambda image: Image.blend(PICTURE, image, 0.5),
    "pasted": lambda image: changed(lambda onto: onto.paste(image, (5, 5)))(PICTURE.copy()),
    "thumbnail": changed(lambda image: image.thumbnail((20, 20))),
    "draw": changed(lambda image: ImageDraw.Draw(image).line((0, 0, 50, 50))),
    "putpixel": changed(lambda image: image.putpixel((0, 0), (1, 2, 3))),
    "putalpha": changed(lambda image: image.putalpha(9)),
    "changed copy": changed(lambda image: image.copy().paste(0, (0, 0, 9, 9))),
    "tensor": lambda image: v2.functional.to_image(image).tolist(),
}


@pytest.mark.parametrize("use", USES)
def test_a_decoded_jpeg_behaves_as_an_image_from_pillow(use):
    assert seen(USES[use](image_of())) == seen(USES[use](by_pillow(JPEG)))


def test_the_size_of_a_jpeg_is_known_without_decoding_it(pillow_decodes):
    assert decode({"image": {"bytes": JPEG, "path": None}})["image"].size == image_of().size == (90, 70)
    assert not pillow_decodes


def test_a_jpeg_that_fails_only_at_its_first_use_names_its_field():
    at = JPEG.index(b"\xff\xc4")
    image = image_of(JPEG[: at + 5] + b"\xff" * 16 + JPEG[at + 21 :])
    with pytest.raises(OSError, match="broken") as raised:
        image.load()
    assert "the field 'jpg'" in str(getattr(raised.value, "__notes__", raised.value))


STEPS = v1.Compose([v1.RandomResizedCrop(32), v1.ToTensor(), v1.Normalize(chains.MEAN, chains.STD)])
V2_STEPS = v2.Compose([v2.RandomResizedCrop(32), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])


class Holder:
    def __init__(self):
        self.steps = copy.deepcopy(STEPS)

    def __call__(self, row):
        return self.steps(row["jpg"])


def closed_over(steps):
    return lambda row: steps(row["jpg"])


MAPS = {
    "global": [lambda row: STEPS(row["jpg"])],
    "closure": [closed_over(copy.deepcopy(STEPS))],
    "attribute": [Holder()],
    "given directly": [lambda row: row["jpg"], STEPS],
    "converted first": [lambda row: STEPS(row["jpg"].convert("RGB"))],
    "two views": [lambda row: [STEPS(row["jpg"]), STEPS(row["jpg"])]],
    "v2 on the whole row": [V2_STEPS, lambda row: list(row.items())],
}


@pytest.mark.parametrize("name", MAPS)
def test_a_compose_runs_on_the_kernels_from_the_bytes_wherever_it_is_kept(name, pillow_decodes):
    def load(open_image, seed):
        torch.manual_seed(seed)
        row = {"__key__": "a", "jpg": open_image(JPEG), "json": {"tags": [1, None]}}
        for function in MAPS[name]:
            row = function(row)
        return row

    replacement = Replacement()
    for seed in range(8):
        pillow_decodes.clear()  # The first results are compared with Pillow's.
        assert chains.outcome(replacement.run, load, image_of, seed) == chains.outcome(load, by_pillow, seed)
    assert not pillow_decodes
    assert set(replacement.steps.values()) == {""}


def test_a_row_with_two_images_gets_the_same_crop_of_both():
    replacement = Replacement()
    for _ in range(4):
        row = replacement.run(V2_STEPS, decode({"a.jpg": JPEG, "b.jpg": JPEG}))
        assert torch.equal(row["a.jpg"], row["b.jpg"])


def test_steps_of_v1_refuse_a_whole_row_as_they_do_without_the_kernels():
    with pytest.raises(TypeError, match="dict"):
        Replacement().run(STEPS, decode({"jpg": JPEG}))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(30))
def test_random_chains_give_the_bits_that_they_give_on_pillows_images(seed):
    rng, replacement = random.Random(seed), Replacement()
    steps = chains.chain(seed, [])
    data = chains.encoded(chains.picture(rng, 80, 75), rng.choice(list(chains.FORMS)))

    def load(open_image, number):
        torch.manual_seed(number)
        random.seed(number)
        return seen(steps(open_image(data)))

    for number in range(5):
        assert chains.outcome(replacement.run, load, image_of, number) == chains.outcome(load, by_pillow, number)
    assert not any(TURNED_OFF in why for why in replacement.steps.values())


def test_decoding_imports_neither_torch_nor_without_images_pillow():
    program = (
        "import sys; from stoker.streams.decoding import decode; decode({'txt': b'a'}); print('PIL' in sys.modules);"
        "decode({'jpg': sys.stdin.buffer.read()})['jpg'].load(); print('torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", program], input=JPEG, capture_output=True, check=True)
    assert result.stdout.split() == [b"False", b"False"]
