"""The LMDB example's dataset, with steps that stoker cannot replace, so that only the loaders differ."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from benchmarks.images.contenders import SIDE, normalized
from examples.imagenet_lmdb.imagenet import ImageNet


def centre_crop(image: Image.Image) -> torch.Tensor:
    return normalized(np.array(ImageOps.fit(image, (SIDE, SIDE), Image.Resampling.BILINEAR)))


def dataset(folder: Path) -> ImageNet:
    return ImageNet(folder, centre_crop)
