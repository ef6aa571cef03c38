"""Remake docs/report.png from a real run: ``python -m benchmarks.counters.picture``."""

import argparse
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks.counters import browser
from benchmarks.harness import read
from benchmarks.loaders import imagenet
from benchmarks.loaders.workloads import Data
from stoker.torch import DataLoader

STEP_SECONDS = 0.012


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.counters.picture", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[2] / "docs" / "report.png")
    parser.add_argument("--height", type=int, default=1000, help="in pixels (default: %(default)s)")
    args = parser.parse_args()
    with DataLoader(imagenet.dataset(Data().lmdb(2048)), 16, shuffle=True, num_workers="auto") as loader:
        for batch in loader:
            read(batch)
            time.sleep(STEP_SECONDS)
    with tempfile.TemporaryDirectory() as folder:
        page, shot = Path(folder, "report.html"), Path(folder, "report.png")
        loader.report().save(page)
        browser.render(page, shot, 1160, args.height)
        with Image.open(shot) as picture:
            picture.convert("RGB").quantize(256).save(args.out, optimize=True)


if __name__ == "__main__":
    main()
