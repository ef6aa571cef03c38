"""Random resized crops, flipped and normalised to float32, by each library. These run in a contender's process."""

import gc
import io
import itertools
import math
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.harness import Setting, cores, rate, read, spdl_batches

SIDE = 224
ENDLESS = 1 << 24
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
SCALE, SHIFT = (1 / 255 / STD).numpy(), (MEAN / STD).numpy()

Box = tuple[int, int, int, int]


def random_box(width: int, height: int) -> Box:
    for _ in range(10):
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if across <= width and down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down
    return 0, 0, width, height


def crop_with_pillow(image: Image.Image) -> np.ndarray:
    image = image.crop(random_box(*image.size)).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    return np.array(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image)


def crop_with_ffmpeg(jpeg: str | bytes, box: Callable[[int, int], Box] = random_box, flips: bool = True) -> np.ndarray:
    import spdl.io

    packets = spdl.io.demux_image(jpeg)
    left, top, right, bottom = box(packets.codec.width, packets.codec.height)
    flip = "hflip," if flips and random.random() < 0.5 else ""
    steps = f"crop={right - left}:{bottom - top}:{left}:{top},scale={SIDE}:{SIDE}:flags=bilinear,{flip}format=rgb24"
    return spdl.io.to_numpy(spdl.io.convert_frames(spdl.io.decode_packets(packets, filter_desc=steps)))


def crop_with_opencv(path: str) -> np.ndarray:
    """It decodes at the smallest scale that leaves the crop no smaller than the result."""
    import cv2

    jpeg = Path(path).read_bytes()
    with Image.open(io.BytesIO(jpeg)) as header:
        box = random_box(*header.size)
    scale = next(each for each in (8, 4, 2, 1) if each == 1 or min(box[2] - box[0], box[3] - box[1]) >= each * SIDE)
    flags = cv2.IMREAD_COLOR_RGB | getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{scale}", 0)  # Only the scale's bit.
    left, top, right, bottom = (each // scale for each in box)
    crop = cv2.resize(cv2.imdecode(np.frombuffer(jpeg, np.uint8), flags)[top:bottom, left:right], (SIDE, SIDE))
    return cv2.flip(crop, 1) if random.random() < 0.5 else crop


def ffmpeg_decodes(jpeg: str | bytes) -> bool:
    try:
        crop_with_ffmpeg(jpeg)
    except Exception as error:
        print(f"SPDL's own decoder needs FFmpeg's libraries, and is left out: {error}", file=sys.stderr)
        return False
    return True


def normalized(crop: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(crop).permute(2, 0, 1).contiguous().float().div_(255).sub_(MEAN).div_(STD)


def normalize_into(out: np.ndarray, crop: np.ndarray) -> None:
    np.multiply(np.ascontiguousarray(crop.transpose(2, 0, 1)), SCALE, out=out)
    out -= SHIFT


class ImageFolder:
    """The steps of torchvision's ImageFolder with RandomResizedCrop, RandomHorizontalFlip, ToTensor and Normalize."""

    def __init__(self, folder: Path) -> None:
        self.samples = [(str(path), int(path.parent.name)) for path in sorted(folder.rglob("*.JPEG"))]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.samples[index]
        with Image.open(path) as file:
            return normalized(crop_with_pillow(file.convert("RGB"))), label


class Loop:
    """A training loop with no model. A subclass makes the batches, in a method named after the library."""

    def __init__(self, library: str, batch_size: int) -> None:
        warnings.filterwarnings("ignore", "This DataLoader will create")
        self.library, self.batch_size = library, batch_size
        self.cleanup = ExitStack()

    def start(self, setting: Setting) -> None:
        self.close()
        self.stride = cores() if setting[0] == "auto" else max(1, setting[0])
        self.batches = iter(getattr(self, f"_{self.library}")(*setting))
        self.step()

    def pipeline(self, load: Callable[[list[int]], Any], size: int, threads: int) -> Iterator[Any]:
        """SPDL's threads, each loading whole batches of indices below ``size``."""
        indices = (random.sample(range(size), self.batch_size) for _ in itertools.count())
        return self.cleanup.enter_context(spdl_batches(load, indices, threads, 2 * threads))

    def step(self) -> None:
        self.batch = next(self.batches)
        read(self.batch)

    def measure(self, seconds: float) -> float:
        """Images a second."""
        return self.batch_size * rate(self.step, seconds, self.stride)

    def close(self) -> None:
        self.batches = self.batch = None
        self.cleanup.close()
        gc.collect()  # torch stops its workers only when the iterator is collected.


class Consumer(Loop):
    """A setting is a worker count and, for SPDL, a decoder."""

    def __init__(self, library: str, folder: Path, batch_size: int) -> None:
        super().__init__(library, batch_size)
        self.folder, self.dataset = folder, ImageFolder(folder)

    def settings(self) -> list[Setting]:
        counts = [cores(), 2 * cores()]
        if self.library == "stoker":
            return [("auto", "")]
        if self.library == "torch":
            return [(count, "workers") for count in sorted({0, cores() // 2, *counts})]
        decoders = ("FFmpeg", "OpenCV") if ffmpeg_decodes(self.dataset.samples[0][0]) else ("OpenCV",)
        return [(count, f"threads, {decoder}") for decoder in decoders for count in counts]

    def _torch(self, workers: int, _: str) -> Any:
        sampler = torch.utils.data.RandomSampler(self.dataset, num_samples=ENDLESS)
        return torch.utils.data.DataLoader(self.dataset, self.batch_size, sampler=sampler, num_workers=workers)

    def _stoker(self, workers: str, _: str) -> Any:
        from stoker.sources import Images
        from stoker.torch import DataLoader

        images = Images(self.folder)
        sampler = torch.utils.data.RandomSampler(images, num_samples=ENDLESS)
        return self.cleanup.enter_context(DataLoader(images, self.batch_size, sampler=sampler, num_workers=workers))

    def _spdl(self, threads: int, decoder: str) -> Any:
        import cv2

        cv2.setNumThreads(0)
        crop = crop_with_ffmpeg if "FFmpeg" in decoder else crop_with_opencv

        def load(indices: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
            pixels = np.empty((len(indices), 3, SIDE, SIDE), np.float32)
            for index, out in zip(indices, pixels, strict=True):
                normalize_into(out, crop(self.dataset.samples[index][0]))
            return torch.from_numpy(pixels), torch.tensor([self.dataset.samples[index][1] for index in indices])

        return self.pipeline(load, len(self.dataset), threads)
