import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image

import stoker
from stoker.sources import Images
from stoker.sources.images import arguments, crops
from stoker.torch import DataLoader
from tests.sources.images.pictures import CENTRE, WHOLE, error, opened, write, write_lmdb
from tests.support import run_script

pytestmark = pytest.mark.filterwarnings("ignore:Skipped sample")
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


@pytest.fixture(scope="module")
def database(tmp_path_factory, files):
    folder = tmp_path_factory.mktemp("database")
    (folder / "labels.txt").write_text("".join(f"{key} {at // 4}\n" for at, key in enumerate(files)))
    return write_lmdb(folder / "train.lmdb", files), folder / "labels.txt"


def joined(loader):
    with loader:
        return np.concatenate([np.asarray(pixels) for pixels, _ in loader])


def test_the_default_is_normalised_float32_with_channels_first(tree):
    with stoker.Loader(Images(tree), 5) as loader:
        pixels, labels = next(iter(loader))
    assert (pixels.shape, pixels.dtype, pixels.flags.c_contiguous) == ((5, 3, 224, 224), np.float32, True)
    assert (labels.tolist(), labels.dtype) == ([0, 0, 0, 0, 1], np.int64)
    assert -2.2 < pixels.min() < -1 < 1 < pixels.max() < 2.7


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("dtype", "normalize", "mean", "std"),
    [
        ("float32", "imagenet", MEAN, STD),
        (torch.float16, "imagenet", MEAN, STD),
        (np.float32, None, 0, 1),
        ("float32", (0.5, [0.1, 0.2, 0.4]), 0.5, np.array([0.1, 0.2, 0.4])),
        ("uint8", None, 0, 1 / 255),
    ],
)
def test_every_type_and_layout_holds_the_same_pixels(tree, channels_last, dtype, normalize, mean, std):
    expected = (Images(tree, size=(33, 47), **CENTRE)[:][0] / 255 - mean) / std
    pixels, _ = Images(tree, None, (33, 47), "center", False, normalize, dtype, channels_last)[:]
    assert pixels.dtype.name in str(dtype)
    np.testing.assert_allclose(pixels if channels_last else pixels.transpose(0, 2, 3, 1), expected, 1e-3, 1e-6)


def test_about_half_of_the_images_are_mirrored_exactly(tree):
    plain = Images(tree, size=31, **CENTRE)[0][0]
    np.random.seed(0)
    pixels, _ = Images(tree, size=31, **{**CENTRE, "flip": True})[[0] * 200]
    mirrored = [(each == plain[:, ::-1]).all() for each in pixels]
    assert [not (each == plain).all() for each in pixels] == mirrored
    assert 75 < sum(mirrored) < 125


def test_no_crop_squeezes_the_whole_image_and_a_fraction_takes_the_middle(tree, files):
    image = opened(files["a/00.jpg"])
    squeezed = Images(tree, size=64, **{**CENTRE, "crop": None})[0][0]
    assert error(squeezed, image.resize((64, 64), Image.Resampling.BILINEAR)) < 0.5
    middle = Images(tree, size=77, center_fraction=0.7, **CENTRE)[0][0]
    assert error(middle, image.resize((77, 77), Image.Resampling.BILINEAR, (36.5, 16.5, 113.5, 93.5))) < 0.5


def test_random_boxes_cover_the_areas_ratios_and_places_that_were_asked_for():
    cropping = arguments.cropping("random", 224, False, (0.1, 0.5), (3 / 4, 4 / 3), 1)
    draws = np.random.default_rng(0).random((4000, crops.DRAWS)).tolist()
    left, top, right, bottom = np.array([cropping.box(500, 400, each) for each in draws]).T
    assert (left.min(), top.min(), right.max(), bottom.max()) == (0, 0, 500, 400)
    areas, ratios = (right - left) * (bottom - top) / 200_000, (right - left) / (bottom - top)
    np.testing.assert_allclose(np.quantile(areas, [0, 0.5, 1]), [0.1, 0.3, 0.5], atol=0.01)
    np.testing.assert_allclose(np.quantile(ratios, [0, 0.5, 1]), [3 / 4, 1, 4 / 3], atol=0.015)
    assert ((left + right).mean(), (top + bottom).mean()) == pytest.approx((500, 400), abs=8)


def test_crops_follow_the_seed_and_the_epoch_and_not_the_executor_or_the_store(tree, database):
    def epoch(source, seed=1, **options):
        return joined(stoker.Loader(source, 4, shuffle=True, seed=seed, **options))

    images = Images(*database, size=64)
    first = epoch(Images(tree, size=64), workers=0)
    for options in ({"workers": 3}, {"workers": 2, "start": "fork"}, {"workers": 1, "start": "clean"}):
        assert np.array_equal(epoch(images, **options), first)
    assert not np.array_equal(epoch(images, seed=2, workers=0), first)
    in_order = stoker.Loader(images, 12, workers=0)
    assert (joined(in_order) != joined(in_order)).any(axis=(1, 2, 3)).all()


def test_skipping_an_image_leaves_the_crops_of_the_others_alone(tmp_path, files):
    def epoch():
        return joined(stoker.Loader(Images(tmp_path, size=64), 12, workers=1, start="fork", on_error="skip"))

    write(tmp_path, files)
    whole = epoch()
    (tmp_path / "a/01.jpg").write_bytes(b"")
    assert np.array_equal(epoch(), np.delete(whole, 1, 0))


def test_the_drop_in_and_torch_itself_give_the_same_tensors(database):
    images = Images(*database, size=32, crop="center", flip=False)
    expected = images[:]
    for loader in (DataLoader(images, 12, num_workers=2), torch.utils.data.DataLoader(images, 12, num_workers=1)):
        ((pixels, labels),) = loader
        assert (pixels.dtype, labels.dtype) == (torch.float32, torch.int64)
        assert np.array_equal(pixels, expected[0])
        assert np.array_equal(labels, expected[1])


def test_torchs_own_workers_draw_different_crops(tree):
    loader = torch.utils.data.DataLoader(Images(tree, size=32), 2, sampler=[0] * 8, num_workers=2)
    assert len({each.numpy().tobytes() for pixels, _ in loader for each in pixels}) == 8


def test_grain_reads_it_in_its_own_workers(tmp_path, database):
    script = """
        import sys
        import grain, numpy as np
        from absl import flags
        from stoker.sources import Images

        if __name__ == "__main__":
            flags.FLAGS.mark_as_parsed()
            images = Images(*sys.argv[1:], size=32, crop="center", flip=False)
            sampler = grain.samplers.IndexSampler(12, grain.sharding.NoSharding(), num_epochs=1)
            batching = [grain.transforms.Batch(12)]
            (batch,) = grain.DataLoader(data_source=images, sampler=sampler, operations=batching, worker_count=1)
            print([np.array_equal(ours, theirs) for ours, theirs in zip(images[:], batch)])
        """
    assert run_script(tmp_path, script, *database).stdout.strip() == "[True, True]"


def test_a_transform_runs_between_the_crop_and_the_normalisation(tree):
    plain = Images(tree, size=40, **CENTRE)[:][0]
    pixels, _ = Images(tree, size=40, crop="center", flip=False, transform=lambda rgb: rgb[::-2, :, ::-1])[:]
    np.testing.assert_allclose(pixels.transpose(0, 2, 3, 1), (plain[:, ::-2, :, ::-1] / 255 - MEAN) / STD, atol=1e-6)
    assert np.array_equal(Images(tree, size=40, transform=Image.fromarray, **CENTRE)[:][0], plain)


def test_a_random_transform_is_seeded_by_the_batch(tree):
    images = Images(tree, size=16, transform=lambda rgb: np.full_like(rgb, random.randrange(256)), **CENTRE)
    inline = joined(stoker.Loader(images, 3, workers=0))
    assert len(np.unique(inline)) > 6
    assert np.array_equal(joined(stoker.Loader(images, 3, workers=2)), inline)


def test_a_transforms_fault_names_the_image(tree):
    with pytest.raises(ZeroDivisionError, match=r"a/02\.jpg"):
        Images(tree, transform=lambda rgb: 1 / 0)[2]
    with pytest.raises(TypeError, match=r"uint8 array or an RGB Pillow image, not ndarray of float64"):
        Images(tree, transform=lambda rgb: rgb / 255)[2]


def test_images_of_different_sizes_in_one_batch_are_named(tree):
    with pytest.raises(ValueError, match=r"01\.jpg has the shape \(110, 151, 3\), unlike .*00\.jpg"):
        Images(tree, **WHOLE)[:2]


def test_a_copy_is_the_same_source_wherever_it_is_read_from(tree, monkeypatch):
    monkeypatch.chdir(tree.parent)
    images = Images(tree.name, size=16, **CENTRE)
    monkeypatch.chdir("/")
    copy = pickle.loads(pickle.dumps(images))
    assert (repr(copy), copy.classes, copy.keys[5], copy.labels[5]) == (repr(images), ["a", "b", "c"], "b/05.jpg", 1)
    assert np.array_equal(copy[:][0], images[:][0])
    assert copy[[]][0].shape == (0, 16, 16, 3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("size", value) for value in (0, 2.5, "224", (1, 2, 3), True, None, 1 << 20)],
        *[("normalize", value) for value in ("cifar", True, (0.5, 0), (0, 1, 2), ([0, 0], [1, 1]))],
        *[("dtype", value) for value in ("int32", "bfloat16", None, "uint8")],
        *[("scale", value) for value in (0.5, (0, 1), (0.9, 0.1), (0.5, 2))],
        ("ratio", (1, np.inf)),
        ("crop", "centre"),
        ("flip", 0.5),
        ("center_fraction", 256),
        ("max_pixels", 0),
        ("transform", [abs]),
        ("labels", [0, 1]),
        *[("views", value) for value in (0, True, [], [abs], {"size": 8}, [{"dtype": "uint8"}])],
        *[("fields", value) for value in (["a"], {"a": "txt"}, {"a": 3}, {"a": [1]}, {"a": {"a/00.jpg": 1}})],
        ("interpolation", "nearest"),
        ("return_crop", "yes"),
        ("batch_transform", [abs]),
    ],
)
def test_a_wrong_argument_is_refused_by_name(tree, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        Images(tree, **{name: value})


@pytest.mark.parametrize("name", ["flip", "channels_last", "exif_rotate", "return_crop", "max_pixels"])
def test_a_wrong_flag_or_limit_is_a_value_error(tree, name):
    with pytest.raises(ValueError, match=name):
        Images(tree, **{name: 0.5})


def test_flip_may_be_a_probability_of_zero(tree):
    as_number, as_flag = (Images(tree, size=31, **{**CENTRE, "flip": flip})[[0] * 20][0] for flip in (0.0, False))
    assert np.array_equal(as_number, as_flag)


@pytest.mark.parametrize("package", ["llvmlite", "simplejpeg", "PIL"])
def test_a_missing_package_names_the_extra(tree, tmp_path, package):
    script = """
        import sys, stoker
        sys.modules[sys.argv[1]] = None
        try:
            stoker.sources.Images(sys.argv[2])
        except stoker.errors.MissingExtra as error:
            print(error)
        """
    assert "'images' extra" in run_script(tmp_path, script, package, tree).stdout
