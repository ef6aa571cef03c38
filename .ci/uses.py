"""``python uses.py CASE``: a few lines that use the core or one extra. ``installs`` runs them in an empty folder."""

import http.server
import os
import sys
import tempfile
import threading
import warnings
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import stoker

NUMBERS = np.arange(8)
BATCHES = [[0, 1, 2, 3], [4, 5, 6, 7]]


def listed(batches):
    return [batch.tolist() for batch in batches]


def use_core():
    assert not any(map(find_spec, ("torch", "jax", "numba", "PIL", "pyarrow")))
    modules = list(Path(stoker.__file__).parent.rglob("*.py"))
    assert any(module.name == "sitecustomize.py" for module in modules)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for module in modules:
            compile(module.read_bytes(), module, "exec")
    for options in ({"start": "fork"}, {"start": "clean"}, {"executor": "thread"}):
        with stoker.Loader(NUMBERS, 4, transform=lambda number: +number, workers=1, **options) as loader:
            assert listed(loader) == BATCHES
            assert "without memfd" not in str(loader.report())
    return ["numpy"]


def use_torch():
    import torch

    from stoker.torch import DataLoader

    def load(loader):
        generator = torch.Generator().manual_seed(0)
        return listed(loader(torch.arange(8), 4, shuffle=True, generator=generator, num_workers=1))

    assert load(DataLoader) == load(torch.utils.data.DataLoader)
    return ["torch"]


def use_jax():
    import jax

    batches = list(stoker.Loader(NUMBERS, 4, device=jax.devices("cpu")[0], workers=1))
    assert isinstance(batches[0], jax.Array) and listed(batches) == BATCHES
    return ["jax"]


def use_grain():
    from stoker.grain import DataLoader  # isort: skip
    import grain

    sampler, operations = grain.samplers.SequentialSampler(8), [grain.transforms.Batch(4)]
    assert listed(DataLoader(data_source=range(8), sampler=sampler, operations=operations, worker_count=1)) == BATCHES
    return ["grain"]


def use_datasets():
    os.environ.update(HF_HOME=os.path.abspath("cache"), HF_HUB_OFFLINE="1")
    from datasets import Dataset

    dataset = Dataset.from_dict({"text": ["a b c", "d"]})
    counted = stoker.map(dataset, lambda row: {"words": len(row["text"].split())}, num_proc=2, output="counted")
    assert counted.to_list() == [{"text": "a b c", "words": 3}, {"text": "d", "words": 1}]
    return ["datasets"]


def use_images():
    from PIL import Image

    from stoker.cli.main import main

    for name, colour in (("black/1.jpg", "black"), ("white/1.png", "white")):
        Path("train", name).parent.mkdir(parents=True)
        Image.new("RGB", (320, 240), colour).save(Path("train", name))
    assert main(["pack", "train", "train.lmdb"]) == 0
    for path in ("train", "train.lmdb"):
        [(images, labels)] = stoker.Loader(stoker.sources.Images(path), 2)
        assert images.shape == (2, 3, 224, 224) and images[0].max() < images[1].min() and labels.tolist() == [0, 1]
    return ["simplejpeg", "llvmlite"]


def use_table():
    import pyarrow.feather
    import torch
    from tensordict import TensorDict

    from stoker.sources import Table

    pyarrow.feather.write_feather(pyarrow.table({"x": NUMBERS}), "table.arrow")
    TensorDict({"x": torch.arange(8, dtype=torch.bfloat16)}, [8]).memmap_("saved")
    for table in (Table("table.arrow"), Table("saved"), Table("saved", tensordict=True)):
        assert listed(batch["x"] for batch in stoker.Loader(table, 4)) == BATCHES
    return ["pyarrow", "tensordict"]


def use_streams():
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"x": NUMBERS}), "rows.parquet")
    lines = "".join(f'{{"x": {number}}}\n' for number in NUMBERS)
    Path("rows.jsonl.zst").write_bytes(pyarrow.compress(lines.encode(), "zstd", asbytes=True))
    for name in ("rows.parquet", "rows.jsonl.zst"):
        assert listed(batch["x"] for batch in stoker.Loader(stoker.stream(name), 4)) == BATCHES
    return ["pyarrow", "msgspec"]


def use_remote():
    use_streams()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rows = stoker.stream(f"http://127.0.0.1:{server.server_port}/rows.parquet", cache_dir="cache")
        assert listed(batch["x"] for batch in stoker.Loader(rows, 4)) == BATCHES
        server.shutdown()
    return ["fsspec", "s3fs", "gcsfs", "adlfs"]


def use_graph():
    from stoker.graph import Graph, NeighborLoader

    ring = Graph.from_edges(NUMBERS, (NUMBERS + 1) % 8, node_data={"x": NUMBERS * 10})
    [(inputs, _, blocks)] = NeighborLoader(ring, [3], [1, 1], batch_size=1)
    assert sorted(inputs.tolist()) == [1, 2, 3] and np.array_equal(blocks[0].srcdata["x"], inputs * 10)
    return ["numba"]


def use_gpu():
    """Without a driver, this shows only that the real binding's failure is handled."""
    from stoker.system import nvml

    gpus = nvml.gpus()
    assert "pynvml" in sys.modules and all(gpu.used <= gpu.total for gpu in gpus)
    return ["nvidia-ml-py"]


def use_ray():
    import ray

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Its sockets need a short path.
        os.environ.update(RAY_ADDRESS="local", RAY_TMPDIR=folder)
        try:
            with stoker.Loader(NUMBERS, 4, transform=lambda number: +number, executor="ray", workers=1) as loader:
                assert listed(loader) == BATCHES and ray.is_initialized()
        finally:
            ray.shutdown()
    return ["ray"]


def use_demo():
    """The full demo, which ``installs`` has run, is this extra's whole use."""
    return ["scikit-image", "scikit-learn"]


if __name__ == "__main__":
    assert Path(stoker.__file__).resolve().is_relative_to(Path(sys.prefix).resolve())
    packages = globals()[f"use_{sys.argv[1]}"]()
    print(", ".join(f"{package} {version(package)}" for package in packages))
