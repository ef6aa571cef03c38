import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms as v1
from torchvision.transforms import v2

from stoker import StokerWarning
from stoker.sources import Images
from tests.sources.images.pictures import CENTRE

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALF = (0.5,) * 3
STILL = {"size": (24, 32), "crop": "center", "flip": False}
FLOATS = v2.ToDtype(torch.float32, scale=True)
pillow, array = Image.fromarray, np.asarray


def bytes_(rgb):
    return torch.from_numpy(rgb).permute(2, 0, 1).contiguous()


def floats(rgb):
    return bytes_(rgb) / 255


def upside_down(rgb):
    assert type(rgb) is np.ndarray
    return rgb[::-1].copy()


class Inverts(v2.Transform):
    def transform(self, image, params):
        return v2.functional.invert(image)


class InvertsTensors(Inverts):
    _transformed_types = (torch.Tensor,)


class TurnsArrays(v2.Transform):
    _transformed_types = (np.ndarray,)

    def transform(self, image, params):
        return upside_down(image)


class CalledInItsOwnWay(v1.ColorJitter):
    def forward(self, image):
        return upside_down(image)


def both(tree, transform, given, **options):
    """The batch of Images, and the transform's own results under the same seed."""
    crops = Images(tree, size=STILL["size"], **CENTRE)[:][0]
    torch.manual_seed(0)
    ours = Images(tree, transform=transform, **STILL, **options)[:][0]
    torch.manual_seed(0)
    return ours, [transform(given(rgb)) for rgb in crops]


@pytest.mark.parametrize(
    ("transform", "given"),
    [
        *[(each.RandAugment(), pillow) for each in (v1, v2)],
        *[(each.RandomErasing(1), bytes_) for each in (v1, v2)],
        *[(each.RandomApply([each.ColorJitter(0.5, 0.5)]), pillow) for each in (v1, v2)],
        *[(each.RandomChoice([each.RandomInvert(1), each.GaussianBlur(3)], [1, 0]), pillow) for each in (v1, v2)],
        *[(each.Compose([each.RandAugment(), each.RandomErasing(1)]), bytes_) for each in (v1, v2)],
        *[(each.Compose([each.ToPILImage(), each.RandAugment()]), array) for each in (v1, v2)],
        *[(each.Compose([each.Lambda(upside_down), each.ToPILImage()]), array) for each in (v1, v2)],
        *[(each.Compose([each.CenterCrop(3), each.PILToTensor()]), pillow) for each in (v1, v2)],
        (nn.Sequential(v1.RandomApply(nn.ModuleList([v1.RandomRotation(30)]))), pillow),
        (v2.Compose([v2.ToImage(), v2.RandomRotation(30)]), array),
        (v2.Compose([v2.Identity(), upside_down]), array),
        (v1.Compose([upside_down, v1.ToTensor(), v1.ToPILImage()]), array),
        (v2.Lambda(v2.functional.invert, Image.Image), pillow),
        (v2.Lambda(v2.functional.invert, torch.Tensor), bytes_),
        (Inverts(), pillow),
        (InvertsTensors(), bytes_),
        (TurnsArrays(), array),
        (CalledInItsOwnWay(), array),
        (bytes_, array),
    ],
)
def test_a_transform_gets_the_type_that_it_expects_and_its_bytes_are_normalised(tree, transform, given):
    ours, theirs = both(tree, transform, given)
    expected = v2.Compose([v2.ToImage(), FLOATS, v2.Normalize(MEAN, STD)])
    np.testing.assert_allclose(ours, np.stack([expected(each) for each in theirs]), atol=1e-6)


@pytest.mark.parametrize("normalize", ["imagenet", None])
@pytest.mark.parametrize(
    ("transform", "given"),
    [
        (v1.Compose([v1.RandAugment(), v1.ToTensor(), v1.Normalize(MEAN, STD), v1.RandomErasing()]), pillow),
        (v2.Compose([v2.RandAugment(), v2.ToImage(), FLOATS, v2.Normalize(HALF, HALF), v2.RandomErasing()]), pillow),
        (v2.Compose([v2.RandAugment(), FLOATS, v2.Normalize(HALF, HALF)]), bytes_),
        (v1.Compose([upside_down, v1.Compose([v1.ToTensor(), v1.Normalize(HALF, HALF)])]), array),
        *[(each.Normalize(HALF, HALF), floats) for each in (v1, v2)],
    ],
)
def test_a_whole_recipe_is_normalised_once(tree, transform, given, normalize):
    ours, theirs = both(tree, transform, given, normalize=normalize)
    assert np.array_equal(ours, np.stack(theirs))


@pytest.mark.parametrize(
    ("transform", "given"),
    [(v1.ToTensor(), array), (FLOATS, bytes_), *[(each.RandomErasing(1, value="random"), floats) for each in (v1, v2)]],
)
def test_floats_that_are_known_to_run_to_one_are_normalised(tree, transform, given):
    ours, theirs = both(tree, transform, given, channels_last=True)
    np.testing.assert_allclose(ours, (np.stack(theirs).transpose(0, 2, 3, 1) - MEAN) / STD, atol=1e-5)


@pytest.mark.parametrize(
    ("transform", "normalize"),
    [
        (v1.Compose([v1.ToTensor(), v1.Normalize(HALF, HALF)]), (0.5, 0.5)),
        (v1.Compose([v1.ToTensor(), lambda image: image * 2 - 1]), "imagenet"),
        (v2.Compose([v2.ToImage(), FLOATS, Inverts()]), "imagenet"),
        (v2.ToDtype(torch.float32), "imagenet"),
        (lambda rgb: rgb / 255, "imagenet"),
    ],
)
def test_floats_that_may_be_normalised_already_are_refused_with_the_cure(tree, transform, normalize):
    with pytest.raises(TypeError, match="normalize=None"):
        Images(tree, transform=transform, normalize=normalize, **STILL)[0]
    assert Images(tree, transform=transform, normalize=None, **STILL)[0][0].shape == (3, 24, 32)


def test_a_result_that_the_batch_cannot_hold_is_refused(tree):
    with pytest.raises(TypeError, match="Pass a float dtype"):
        Images(tree, transform=v1.ToTensor(), **CENTRE)[0]
    with pytest.raises(TypeError, match=r"RGB Pillow image, not Image of uint8 and shape \(224, 224\)"):
        Images(tree, transform=v1.Grayscale())[0]


def test_a_tensor_with_its_channels_last_stays_so(tree):
    plain = Images(tree, size=3, **CENTRE)[:][0]
    assert np.array_equal(Images(tree, size=3, transform=torch.from_numpy, **CENTRE)[:][0], plain)


def test_steps_that_are_added_later_count(tree):
    chain = v2.Compose([v2.Identity()])
    images = Images(tree, size=8, transform=chain, **CENTRE)
    plain = images[0][0]
    chain.transforms.append(v2.RandomInvert(1))
    assert np.array_equal(images[0][0], 255 - plain)


@pytest.mark.parametrize(
    "step", [v2.RandomRotation(45, fill=128), v1.Pad(4, 128), v1.RandAugment(), v2.JPEG(50)], ids=str
)
def test_a_step_for_bytes_straight_before_normalize_is_refused(tree, step):
    with pytest.raises(TypeError, match="Put a conversion between them"):
        Images(tree, transform=v2.Compose([step, v2.Normalize(MEAN, STD)]), **STILL)[0]


@pytest.mark.parametrize(
    ("steps", "given"),
    [
        ([v2.RandomErasing(1, value=128)], bytes_),
        ([nn.Identity(), v2.RandomInvert(1)], pillow),
        ([v2.RandomHorizontalFlip(1), v1.ToPILImage()], bytes_),
    ],
)
def test_the_type_follows_from_the_steps_settings_and_from_what_comes_after(tree, steps, given):
    test_a_transform_gets_the_type_that_it_expects_and_its_bytes_are_normalised(tree, v2.Compose(steps), given)


def test_a_v2_step_that_passes_over_the_array_is_said(tree):
    with pytest.warns(StokerWarning, match="did nothing"):
        Images(tree, transform=v2.Compose([v2.Lambda(upside_down), v2.RandomInvert(1)]), **STILL)[0]


def test_adjusting_the_colours_of_a_normalised_batch_is_refused(tree):
    with pytest.raises(ValueError, match="normalize=None"):
        Images(tree, batch_transform=v2.Compose([v2.ColorJitter(0.1), v2.MixUp(num_classes=2)]))
