"""Train a small CLIP on image-text pairs, straight from tar shards on S3. It needs stoker[images,remote].

    python make_shards.py pairs && aws s3 sync pairs s3://my-bucket/pairs
    python train.py "s3://my-bucket/pairs/{00000..00015}.tar" --checkpoint clip.pt

The keys come from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or wherever else the AWS tools find them.
Started again with its checkpoint, it goes on with the batch that would have come next.
"""

import argparse
import json
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchvision import transforms

import stoker

WORDS, CONTEXT, WIDTH = 4096, 16, 32
RECIPE = transforms.Compose(
    [
        transforms.RandomResizedCrop(224, scale=(0.9, 1.0), interpolation=transforms.InterpolationMode.BICUBIC),
        transforms.ToTensor(),
        transforms.Normalize([0.481, 0.458, 0.408], [0.269, 0.261, 0.276]),
    ]
)


def is_good_pair(sample: dict[str, Any]) -> bool:
    return "jpg" in sample and "txt" in sample and json.loads(sample["json"])["similarity"] >= 0.28


def prepare(sample: dict[str, Any]) -> dict[str, torch.Tensor]:
    ids = [1 + zlib.crc32(word.encode()) % (WORDS - 1) for word in sample["txt"].lower().split()[:CONTEXT]]
    return {"image": RECIPE(sample["jpg"]), "text": torch.tensor(ids + [0] * (CONTEXT - len(ids)))}


class Clip(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(3 * 4 * 4, WIDTH))
        self.text = nn.Sequential(nn.Embedding(WORDS, 8, padding_idx=0), nn.Flatten(), nn.Linear(8 * CONTEXT, WIDTH))

    def forward(self, image: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        """The contrastive loss."""
        logits = 10 * nn.functional.normalize(self.image(image)) @ nn.functional.normalize(self.text(text)).T
        pairs = torch.arange(len(logits), device=logits.device)
        return (nn.functional.cross_entropy(logits, pairs) + nn.functional.cross_entropy(logits.T, pairs)) / 2


def main(args: argparse.Namespace) -> None:
    options = {"endpoint_url": args.endpoint} if args.endpoint else None
    shards = stoker.stream(args.shards, storage_options=options, cache_dir=args.cache, cache_limit="20GB")
    pairs = shards.shuffle(0).repeat().filter(is_good_pair).decode().map(prepare)  # Dropped pairs are never decoded.

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Clip().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    # A crawl has broken images. Each is replaced by another of its batch.
    with stoker.Loader(pairs, args.batch_size, seed=0, device=device, on_error="skip", fill_batches=True) as loader:
        parts, done = {"model": model, "optimizer": optimizer, "loader": loader}, 0
        if args.checkpoint and args.checkpoint.exists():
            saved = torch.load(args.checkpoint)
            done = saved["step"]
            for name, part in parts.items():
                part.load_state_dict(saved[name])
        for step, batch in zip(range(done + 1, args.steps + 1), loader, strict=False):
            loss = model(**batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"step {step}: {len(batch['image'])} pairs, loss {loss.item():.6f}")
            if args.checkpoint and (step % 100 == 0 or step == args.steps):
                partial = args.checkpoint.with_suffix(".partial")
                torch.save({"step": step, **{name: part.state_dict() for name, part in parts.items()}}, partial)
                partial.replace(args.checkpoint)
        print(loader.report())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", help="a URL or path, which may be a folder, a glob or a brace pattern")
    parser.add_argument("--endpoint", help="the URL of an S3 server other than Amazon's")
    parser.add_argument("--cache", type=Path, help="where fetched bytes are kept")
    parser.add_argument("--checkpoint", type=Path, help="the file to save to, and to go on from if it exists")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=200)
    main(parser.parse_args())
