"""Measure Images, SharedList and the opening of a label file against their targets."""

import argparse
from functools import partial

import numpy as np
from PIL import Image, ImageOps

from benchmarks.harness import Figure, Remote, Row, Target, interleave, launched, named, parser_for, run_cases, sweep
from benchmarks.images import data

LIBRARIES = ("torch", "spdl", "stoker")


def throughput(kind: str, title: str, batch_size: int, times: float, args: argparse.Namespace) -> list[Row]:
    folder = data.jpegs(kind)
    title = f"{title}, {data.mean_kilobytes(folder):.0f} kB"
    consumer = partial(Remote, "benchmarks.images.contenders:Consumer")
    with launched({library: partial(consumer, library, folder, batch_size) for library in LIBRARIES}) as remotes:
        turns, chosen, sweeps = {}, {}, {}
        for library, remote in remotes.items():
            best, sweeps[library] = sweep(remote, args.seconds / 2)
            chosen[library] = named(best)
            turns[library] = partial(remote.call, "measure", args.seconds)
        samples = interleave(turns, args.repeats)
    torch, spdl, ours = (Figure(library, chosen[library], samples[library]) for library in LIBRARIES)
    return [
        Row(title, "images/s", Target("torch", times), [torch], [ours], {"sweeps": sweeps}),
        Row(title, "images/s", Target("spdl", 1 if kind == "small" else None), [spdl], [ours]),
    ]


def _under(limit: float, title: str, unit: str, samples: dict[str, list[float]]) -> Row:
    peers = [Figure(name, "", values) for name, values in {"limit": [limit], **samples}.items() if name != "stoker"]
    return Row(title, unit, Target("limit", at_most=1), peers, [Figure("stoker", "", samples["stoker"])])


def accuracy(args: argparse.Namespace) -> list[Row]:
    from stoker.sources import Images

    rows = []
    for kind in data.KINDS:
        folder = data.jpegs(kind)
        images, errors = Images(folder, None, 224, "center", False, None, "uint8", True), []
        for row in range(0, len(images), len(images) // 64):
            with Image.open(folder / images.keys[row]) as image:
                expected = ImageOps.fit(image, (224, 224), Image.Resampling.BILINEAR)
            errors.append(np.abs(images[row][0] - np.asarray(expected, float)).mean())
        title = f"centre crop against Pillow's, {kind}, worst of 64 images"
        rows.append(_under(1.5, title, "mean error of 255", {"stoker": [float(max(errors))]}))
    return rows


def shared_list(args: argparse.Namespace) -> list[Row]:
    names = partial(Remote, "benchmarks.images.lists:Names")
    with launched({name: partial(names, name) for name in ("list", "stoker")}) as remotes:
        read, growth = (
            interleave({name: partial(remote.call, method) for name, remote in remotes.items()}, args.repeats)
            for method in ("read", "growth")
        )
    return [
        _under(10, "`SharedList`, 5M strings, 4 workers: growth over an epoch", "MB a worker", growth),
        _under(1, "`SharedList`, 5M strings: a random read", "µs", read),
    ]


def labels(args: argparse.Namespace) -> list[Row]:
    def once(library: str) -> tuple[float, float]:
        with Remote("benchmarks.images.lists:Opening", library, data.label_file()) as remote:
            return remote.call("measure")

    pairs = interleave({name: partial(once, name) for name in ("list", "stoker")}, args.repeats)
    return [
        _under(limit, "opening 1.28M label lines", unit, {name: [each[at] for each in pairs[name]] for name in pairs})
        for at, (limit, unit) in enumerate([(2, "s"), (100, "peak MB")])
    ]


CASES = {
    "small": partial(throughput, "small", "500 x 375 JPEGs", 64, 2.5),
    "enlarged": partial(throughput, "enlarged", "2,000 x 1,500 JPEGs, enlarged", 8, 4),
    "mosaic": partial(throughput, "mosaic", "2,000 x 1,500 JPEGs, mosaics", 8, 4),
    "accuracy": accuracy,
    "labels": labels,
    "shared-list": shared_list,
}


def main() -> None:
    run_cases(parser_for("images", __doc__, CASES, seconds=0.8), CASES)


if __name__ == "__main__":
    main()
