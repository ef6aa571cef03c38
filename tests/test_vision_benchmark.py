"""The benchmark's own check, which its figures rest on."""

import pytest
import torch
from torchvision.datasets import ImageFolder

from benchmarks.vision import contenders, recipes
from stoker.cli.demo import data as demo_data


@pytest.fixture
def consumer(tmp_path, monkeypatch):
    demo_data.build(tmp_path, 4, advance=lambda: None)
    monkeypatch.setattr(recipes, "folder_of", lambda name: tmp_path)
    monkeypatch.setattr(contenders.gc, "freeze", lambda: None)
    consumer = contenders.Consumer("stoker")
    yield consumer
    consumer.close()


@pytest.mark.parametrize("name", recipes.TRANSFORMS)
def test_stoker_gives_torchs_batches_for_every_recipe(consumer, name):
    consumer.choose(name, batch_size=2)
    consumer.check(workers=1)


def test_the_check_fails_if_one_bit_differs(consumer, tmp_path):
    values = iter([torch.ones(1)] * 11 + [torch.nextafter(torch.ones(1), torch.zeros(1))] * 5)
    consumer.choose("basic", batch_size=2)
    consumer.program["dataset"] = ImageFolder(tmp_path, lambda image: next(values))
    with pytest.raises(AssertionError, match="not equal"):
        consumer.check(workers=0)
