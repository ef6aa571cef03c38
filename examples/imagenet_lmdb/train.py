"""Train on ImageNet in LMDB, through a dataset that opens its read transaction before the workers start.

With `from torch.utils.data import DataLoader` this program reaches the same losses.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from imagenet import ImageNet, make_imagenet
from torch import nn
from torchvision import transforms

from stoker.torch import DataLoader


def main(folder: Path, args: argparse.Namespace) -> None:
    if not (folder / "labels.txt").exists():
        make_imagenet(folder, args.images)
    torch.manual_seed(0)
    transform = transforms.Compose(
        [
            transforms.Resize(256),
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    loader = DataLoader(ImageNet(folder, transform), batch_size=args.batch_size, shuffle=True, num_workers=args.workers)
    model = nn.Sequential(
        nn.Conv2d(3, 32, kernel_size=8, stride=8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 1000),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(args.epochs):
        began, seen, total = time.perf_counter(), 0, 0.0
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen += len(labels)
            total += loss.item() * len(labels)
        print(f"epoch {epoch}: {seen} images, loss {total / seen:.6f} ({time.perf_counter() - began:.2f} s)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the data's folder, made if absent (default: temporary)")
    parser.add_argument("--images", type=int, default=2048, help="JPEGs to make")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments.data or Path(temporary), arguments)
