"""Write a stand-in for a web crawl: tar shards of JPEGs and captions, laid out as img2dataset lays them out."""

import argparse
import io
import json
import random
import tarfile
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow", "white", "black")


def make_sample(rng: random.Random) -> dict[str, bytes]:
    """One in ten has a caption that does not fit it, and a low similarity that says so."""
    width, height = rng.randint(200, 320), rng.randint(200, 320)
    front, back = rng.sample(COLOURS, 2)
    image = Image.new("RGB", (width, height), back)
    ImageDraw.Draw(image).ellipse((width // 4, height // 4, width * 3 // 4, height * 3 // 4), front)
    image.save(jpeg := io.BytesIO(), "JPEG")
    fits = rng.random() < 0.9
    return {
        "jpg": jpeg.getvalue(),
        "txt": (f"a {front} disc on {back}" if fits else "click to enlarge").encode(),
        "json": json.dumps({"width": width, "height": height, "similarity": 0.35 if fits else 0.1}).encode(),
    }


def make_shards(folder: Path, shards: int, samples: int) -> None:
    rng = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        with tarfile.open(folder / f"{shard:05}.tar", "w") as archive:
            for number in range(samples):
                for field, data in make_sample(rng).items():
                    member = tarfile.TarInfo(f"{shard:05}{number:04}.{field}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shards", type=int, default=16)
    parser.add_argument("--samples", type=int, default=500, help="in each shard")
    arguments = parser.parse_args()
    make_shards(arguments.folder, arguments.shards, arguments.samples)
