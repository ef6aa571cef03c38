"""ImageNet as JPEGs in `train.lmdb`, with a line of `key label` for each in `labels.txt`."""

import io
import random
from collections.abc import Callable
from pathlib import Path

import lmdb
import torch
from PIL import Image
from torch.utils.data import Dataset


class ImageNet(Dataset):
    def __init__(self, folder: Path, transform: Callable[[Image.Image], torch.Tensor]) -> None:
        self.transform = transform
        self.env = lmdb.open(str(folder / "train.lmdb"), readonly=True, lock=False, readahead=False)
        self.txn = self.env.begin()
        self.lines = (folder / "labels.txt").read_text().splitlines()

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        key, label = self.lines[index].split()
        image = Image.open(io.BytesIO(self.txn.get(key.encode()))).convert("RGB")
        return self.transform(image), int(label)


def make_imagenet(folder: Path, images: int) -> None:
    """Write a stand-in: 500 x 375 crops of scikit-learn's two photographs, labelled by photograph."""
    from sklearn.datasets import load_sample_images

    photographs = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    rng = random.Random(0)
    lines = []
    folder.mkdir(parents=True, exist_ok=True)
    with lmdb.open(str(folder / "train.lmdb"), map_size=(images + 16) << 20) as env:
        with env.begin(write=True) as txn:
            for index in range(images):
                key, label = f"{index:08d}.JPEG", index % len(photographs)
                photograph = photographs[label]
                left, top = rng.randrange(photograph.width - 500), rng.randrange(photograph.height - 375)
                jpeg = io.BytesIO()
                photograph.crop((left, top, left + 500, top + 375)).save(jpeg, "JPEG", quality=95)
                txn.put(key.encode(), jpeg.getvalue())
                lines.append(f"{key} {label}\n")
        (folder / "labels.txt").write_text("".join(lines))
