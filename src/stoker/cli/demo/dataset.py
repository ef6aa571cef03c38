"""The demo's dataset, written the way ImageNet in LMDB usually is."""

from __future__ import annotations

import io
from pathlib import Path

import lmdb
import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from stoker.cli.demo.data import DATABASE, LABELS, SIDE


class Photographs(Dataset[tuple[torch.Tensor, int]]):
    """Centre crops. Nothing is random, so loaders that agree on the order reach the same loss."""

    def __init__(self, folder: str) -> None:
        self.environment = lmdb.open(str(Path(folder, DATABASE)), readonly=True, lock=False)
        self.transaction = self.environment.begin()
        self.lines = Path(folder, LABELS).read_text().splitlines()

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        key, label = self.lines[index].split()
        jpeg = self.transaction.get(key.encode())
        if jpeg is None:
            raise KeyError(key)
        image = Image.open(io.BytesIO(jpeg)).convert("RGB")
        side = min(image.size)
        left, top = (image.width - side) // 2, (image.height - side) // 2
        crop = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
        pixels = torch.from_numpy(np.array(crop)).permute(2, 0, 1).contiguous()
        return pixels.float().div_(127.5).sub_(1), int(label)
