"""The programs rewritten for speed with OpenCV and albumentations. The recipes are the same, but not the pixels."""

import random
from pathlib import Path
from typing import Any

import albumentations as A
import cv2
import numpy as np
import torch

from benchmarks.images.contenders import SIDE, Box, crop_with_ffmpeg, normalize_into, random_box
from benchmarks.vision.recipes import CLASSES, MEAN, RESIZED
from examples.imagenet_lmdb.imagenet import ImageNet

cv2.setNumThreads(0)


def _affine(**change: Any) -> A.Affine:
    return A.Affine(**change, interpolation=cv2.INTER_NEAREST, p=1)


def _jitter(**change: float) -> A.ColorJitter:
    return A.ColorJitter(**{"brightness": 0, "contrast": 0, "saturation": 0, "hue": 0, **change}, p=1)


# albumentations has no RandAugment. These are torchvision's 14 operations at its default magnitude.
RAND_AUGMENT = [
    A.NoOp(p=1),
    _affine(shear={"x": (-5, 5), "y": (0, 0)}),
    _affine(shear={"x": (0, 0), "y": (-5, 5)}),
    _affine(translate_percent={"x": (-0.136, 0.136), "y": (0, 0)}),
    _affine(translate_percent={"x": (0, 0), "y": (-0.136, 0.136)}),
    _affine(rotate=(-9, 9)),
    _jitter(brightness=0.27),
    _jitter(saturation=0.27),
    _jitter(contrast=0.27),
    A.Sharpen(alpha=(0.27, 0.27), p=1),
    A.Posterize(7, p=1),
    A.Solarize((0.7, 0.7), p=1),
    A.AutoContrast(method="pil", p=1),
    A.Equalize(p=1),
]
AUGMENTATIONS = {
    "augment": A.Compose([A.SomeOf(RAND_AUGMENT, 2, replace=True), A.Erasing(fill=tuple(255 * x for x in MEAN))]),
    "two-views": A.Compose(
        [A.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8), A.ToGray(p=0.2), A.GaussianBlur((23, 23), (0.1, 2), p=0.5)]
    ),
}


def centre_box(width: int, height: int) -> Box:
    side = min(width, height) * SIDE // RESIZED
    left, top = (width - side) // 2, (height - side) // 2
    return left, top, left + side, top + side


class Rewritten:
    """Indexed by a whole batch, which stays uint8 until it is normalised into its place."""

    def __init__(self, name: str, dataset: Any, decoder: str) -> None:
        self.dataset, self.decoder = dataset, decoder
        self.box, self.flips = (centre_box, False) if name == "evaluation" else (random_box, True)
        self.augmentation = AUGMENTATIONS.get(name)
        self.views, self.mixes = 2 if name == "two-views" else 1, name == "augment"

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, indices: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        jpegs, labels = zip(*map(self.read, indices), strict=True)
        crops, labels = [crop for jpeg in jpegs for crop in self._crops(jpeg)], torch.tensor(labels)
        if self.augmentation:
            crops = [self.augmentation(image=crop)["image"] for crop in crops]
        if self.mixes:
            share, labels = random.random(), torch.nn.functional.one_hot(labels, CLASSES).float()
            crops = [cv2.addWeighted(crop, share, crops[at - 1], 1 - share, 0) for at, crop in enumerate(crops)]
            labels = labels.roll(1, 0).lerp(labels, share)
        pixels = _empty(len(crops))
        for out, crop in zip(pixels.numpy(), crops, strict=True):
            normalize_into(out, crop)
        return pixels, labels

    def read(self, index: int) -> tuple[bytes, int]:
        if isinstance(self.dataset, ImageNet):
            key, label = self.dataset.lines[index].split()
            return self.dataset.txn.get(key.encode()), int(label)
        path, label = self.dataset.samples[index]
        return Path(path).read_bytes(), label

    def _crops(self, jpeg: bytes) -> list[np.ndarray]:
        if self.decoder == "FFmpeg":
            return [crop_with_ffmpeg(jpeg, self.box, self.flips) for _ in range(self.views)]
        image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
        return [self._crop(image) for _ in range(self.views)]

    def _crop(self, image: np.ndarray) -> np.ndarray:
        left, top, right, bottom = self.box(image.shape[1], image.shape[0])
        crop = cv2.resize(image[top:bottom, left:right], (SIDE, SIDE))
        return cv2.flip(crop, 1) if self.flips and random.random() < 0.5 else crop


def _empty(images: int) -> torch.Tensor:
    """In torch's workers it is shared memory, as ``default_collate`` makes it, or sending would copy it."""
    if torch.utils.data.get_worker_info() is None:
        return torch.from_numpy(np.empty((images, 3, SIDE, SIDE), np.float32))
    storage = torch.UntypedStorage._new_shared(images * 3 * SIDE * SIDE * 4)
    return torch.empty(0).set_(storage).view(images, 3, SIDE, SIDE)
