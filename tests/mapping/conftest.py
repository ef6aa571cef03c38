import random

import datasets
import pytest

from stoker.engine.chunker import Chunker


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Uncached maps work under the cache of ``datasets``."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "hf"))
    datasets.disable_progress_bars()
    yield tmp_path / "hf" / "stoker"
    datasets.enable_progress_bars()


@pytest.fixture
def cut(monkeypatch):
    """Call it with the sizes, in units, that chunks are drawn from in place of the measured ones."""
    rng = random.Random(0)
    return lambda *sizes: monkeypatch.setattr(Chunker, "size", lambda self, **_: rng.choice(sizes) * self._unit)
