import numpy as np
import pytest
import torch
from timm.data import Mixup
from torch.utils.data import Subset, default_collate
from torchvision.transforms import v2

import stoker
from stoker.errors import StokerWarning
from stoker.sources import Images, Mix
from stoker.torch import DataLoader
from tests.sources.images.pictures import shades, write

pytestmark = pytest.mark.filterwarnings("ignore:Skipped sample")
NAMES = [f"{at:02}/0.png" for at in range(12)]
STILL = {"size": 8, "crop": None, "flip": False, "normalize": None}
MIXERS = {
    "mixup": v2.MixUp(num_classes=12),
    "either": v2.RandomChoice([v2.MixUp(num_classes=12), v2.CutMix(num_classes=12)]),
    "timm": Mixup(1.0, 1.0, label_smoothing=0, num_classes=12),
}


@pytest.fixture
def tree(tmp_path):
    return write(tmp_path, shades(NAMES))


def collated(samples):
    return default_collate(samples)


def assert_mixed(loader, count):
    """Each class is one grey, so an image's mean must be what its label says."""
    batches = [(np.asarray(batch[0]), np.asarray(batch[1])) for batch in loader]
    images, labels = map(np.concatenate, zip(*batches, strict=True))
    assert labels.shape == (count, 12)
    assert (labels.max(axis=1) < 1).any()
    np.testing.assert_allclose(images.mean(axis=(1, 2, 3)) * 25.5, labels @ np.arange(12), atol=1e-3)
    return labels


@pytest.mark.parametrize("mixer", MIXERS)
def test_every_loader_mixes_images_and_labels_alike(tree, mixer):
    torch.manual_seed(0)
    np.random.seed(0)
    source = Images(tree, batch_transform=MIXERS[mixer], fields={"name": NAMES}, **STILL)
    assert source[:2][2] == {"name": NAMES[:2]}
    for data in (source, Subset(source, range(11, -1, -1)), Mix([source, source], [1, 2], length=12)):
        assert_mixed(DataLoader(data, 4), 12)
        assert_mixed(DataLoader(data, 4, collate_fn=collated), 12)
        assert_mixed(torch.utils.data.DataLoader(data, 4), 12)
    assert_mixed(stoker.Loader(source, 4, workers=0), 12)
    assert_mixed(stoker.Loader(source, 4, workers=0, collate=collated), 12)
    assert_mixed(stoker.Loader(source, 4, workers=1, transform=lambda sample: sample[:2]), 12)


@pytest.mark.parametrize("mixer", ["either", "timm"])
def test_it_follows_the_seed_at_any_worker_count_and_after_a_resume(tree, mixer):
    source = Images(tree, size=8, transform=v2.RandAugment(), batch_transform=MIXERS[mixer])

    def loader(workers):
        return stoker.Loader(source, 4, shuffle=True, seed=3, workers=workers)

    def values(batches):
        return [images.tobytes() + labels.tobytes() for images, labels in batches]

    with loader(0) as inline, loader(2) as first, loader(1) as second:
        expected, start = values(inline), values([next(iter(first))])
        second.load_state_dict(first.state_dict())
        assert start + values(second) == expected != values(inline)


def test_a_skipped_image_is_not_mixed_in_and_a_filled_batch_stays_even(tree):
    (tree / NAMES[1]).write_bytes(b"")
    source = Images(tree, batch_transform=MIXERS["mixup"], **STILL)
    assert not assert_mixed(stoker.Loader(source, 4, workers=0, on_error="skip"), 11)[:, 1].any()
    source = Images(tree, batch_transform=MIXERS["timm"], **STILL)
    options = {"on_error": "skip", "fill_batches": True}
    assert_mixed(stoker.Loader(source, 4, workers=0, **options), 12)
    assert_mixed(stoker.Loader(Mix([source], [1]), 4, workers=0, **options), 12)
    assert_mixed(DataLoader(source, 4, collate_fn=collated, **options), 12)


def test_sources_of_a_mix_that_differ_in_it_transform_their_own_rows(tree):
    sources = [Images(tree, batch_transform=lambda x, y, by=by: (x, y * 0 + by), **STILL) for by in (1, 2)]
    mix = Mix(sources, [1, 1])
    assert mix[:][1].tolist() == [mix.locate(at)[0] + 1 for at in range(24)]


@pytest.mark.parametrize("mixer", MIXERS)
def test_a_lone_sample_has_the_form_of_the_others_and_warns(tree, mixer):
    with pytest.warns(StokerWarning, match="no other to mix it with"):
        image, label = Images(tree, batch_transform=MIXERS[mixer], **STILL)[3]
    np.testing.assert_allclose(image * 25.5, np.full((3, 8, 8), 3), atol=1e-4)
    np.testing.assert_allclose(label, np.eye(12)[3], atol=1e-6)


def test_every_view_is_mixed(tree):
    views, labels = Images(tree, views=[{}, {"size": 4}], batch_transform=MIXERS["mixup"], **STILL)[:]
    for view in views:
        assert_mixed([(view, labels)], 12)


def test_a_third_parameter_gets_the_fields(tree):
    def tokenize(images, labels, fields):
        return {"pixels": images, "length": torch.tensor([len(name) for name in fields["name"]])}

    batch = Images(tree, batch_transform=tokenize, fields={"name": NAMES}, **STILL)[:3]
    assert (type(batch["pixels"]), batch["length"].tolist()) == (np.ndarray, [8, 8, 8])


def test_what_would_go_wrong_in_silence_is_refused(tree):
    with pytest.raises(ValueError, match="channels_last"):
        Images(tree, batch_transform=MIXERS["either"], channels_last=True)
    with pytest.raises(ValueError, match="normalize=None"):
        Images(tree, batch_transform=v2.Compose([MIXERS["mixup"], v2.Normalize([0.5], [0.5])]))
    with pytest.raises(TypeError, match=r"such as \(images, labels\), not Tensor"):
        Images(tree, batch_transform=lambda images, labels: images)[:2]
