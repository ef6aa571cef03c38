"""The programs, as their users write them: ``DataLoader(**program("basic"), shuffle=True, num_workers=2)``."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.images import data
from benchmarks.images.contenders import SIDE, crop_with_pillow, normalized
from benchmarks.loaders.workloads import Data
from examples.imagenet_lmdb.imagenet import ImageNet

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
RESIZED = 256
CLASSES = 1000

CROP = [T.RandomResizedCrop(SIDE), T.RandomHorizontalFlip()]
NORMALIZE = [T.ToTensor(), T.Normalize(MEAN, STD)]
AUGMENT = [T.RandAugment(), *NORMALIZE, T.RandomErasing()]
MIXUP = v2.MixUp(num_classes=CLASSES)


class TwoViews:
    def __init__(self, transform: Callable[[Image.Image], torch.Tensor]) -> None:
        self.transform = transform

    def __call__(self, image: Image.Image) -> list[torch.Tensor]:
        return [self.transform(image), self.transform(image)]


def collate_with_mixup(samples: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    return MIXUP(*default_collate(samples))


def open_by_hand(path: str) -> Image.Image:
    with Image.open(path) as image:
        return image.convert("RGB")


TRANSFORMS = {
    "basic": T.Compose([*CROP, *NORMALIZE]),
    "v2": v2.Compose(
        [
            v2.RandomResizedCrop(SIDE),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    ),
    "evaluation": T.Compose([T.Resize(RESIZED), T.CenterCrop(SIDE), *NORMALIZE]),
    "augment": T.Compose([*CROP, *AUGMENT]),
    "two-views": TwoViews(
        T.Compose(
            [
                T.RandomResizedCrop(SIDE),
                T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
                T.RandomGrayscale(0.2),
                T.RandomApply([T.GaussianBlur(23)], 0.5),
                T.RandomHorizontalFlip(),
                *NORMALIZE,
            ]
        )
    ),
    "unknown": T.Compose([crop_with_pillow, normalized]),
}


def folder_of(name: str) -> Path:
    return Data().lmdb(2048) if name == "lmdb" else data.jpegs("small")


def program(name: str) -> dict[str, Any]:
    """A loader's arguments. ``name`` is a key of ``TRANSFORMS``, or "lmdb"."""
    if name == "lmdb":
        dataset = ImageNet(folder_of(name), TRANSFORMS["basic"])
    elif name == "unknown":
        dataset = ImageFolder(folder_of(name), TRANSFORMS[name], loader=open_by_hand)
    else:
        dataset = ImageFolder(folder_of(name), TRANSFORMS[name])
    return {
        "dataset": dataset,
        "batch_size": 16 if name == "two-views" else 64,
        "collate_fn": collate_with_mixup if name == "augment" else None,
    }


def on_images() -> dict[str, Any]:
    """The program "augment", moved onto ``Images``, whose defaults are the crop and the flip."""
    from stoker.sources import Images

    images = Images(folder_of("augment"), normalize=None, transform=T.Compose(AUGMENT), batch_transform=MIXUP)
    return {"dataset": images, "batch_size": 64}
