"""Random chains over random files give torchvision's bits, errors and generator states."""

import random

import pytest
import torch
from PIL import Image, ImageFile
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import stoker.torch
from stoker.vision import chains as replacing
from stoker.vision.attempts import Attempt
from stoker.vision.hooks import Replacement
from tests.vision import chains


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chains.write_files(tmp_path_factory.mktemp("files"))


def opened(path):
    """Not yet decoded, and in whatever mode the file has."""
    return Image.open(path)


def outcomes(folder, seed, run):
    log = []
    loader = {"loader": opened} if seed % 4 == 0 else {}
    dataset = ImageFolder(folder, chains.chain(seed, log), **loader)
    torch.manual_seed(seed), random.seed(seed)
    rows = random.Random(seed).sample(range(len(dataset)), 12)
    return [(row, chains.outcome(run, lambda row: dataset[row], row)) for row in rows], log


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", range(0, 400, 50))
@pytest.mark.parametrize("checks", [0, 1], ids=["unguarded", "guarded"])
def test_random_chains_equal_torchvisions(folder, first, checks, monkeypatch):
    monkeypatch.setattr(replacing, "_CHECKS", checks)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", bool(first % 100))
    monkeypatch.setattr("stoker.vision.hooks._LOOKS", 99)
    worked = []
    monkeypatch.setattr(Attempt, "replacement", lambda *args, real=Attempt.replacement: worked.append(1) or real(*args))
    for seed in range(first + 1000 * checks, first + 1000 * checks + (20 if checks else 50)):
        replacement = Replacement()
        ours, theirs = outcomes(folder, seed, replacement.run), outcomes(folder, seed, lambda load, row: load(row))
        for (row, got), (_, expected) in zip(ours[0], theirs[0], strict=True):
            is_equal = got == expected  # pytest would take minutes to show the difference.
            assert is_equal, (seed, row, chains.chain(seed, []), str(got[0])[:300], str(expected[0])[:300])
        users_steps_saw_the_same = ours[1] == theirs[1]
        assert users_steps_saw_the_same, seed
        assert not any("turned itself off" in why for why in replacement.steps.values()), (seed, replacement.steps)
    assert len(worked) > 100


def batch_outcomes(loader):
    """A worker's generator goes on from batch to batch, so a wrong state shows in the later ones."""
    torch.manual_seed(0)
    batches = iter(loader)
    for _ in range(len(loader)):
        try:
            yield chains.details(next(batches))
        except OSError as error:
            yield type(error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tv", [v1, v2], ids=["v1", "v2"])
def test_a_worker_that_makes_samples_in_the_batch_gives_torchs_batches_and_errors(folder, tv):
    convert = [v1.ToTensor()] if tv is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    steps = [tv.RandomResizedCrop(64), tv.RandomHorizontalFlip(), tv.RandomGrayscale(), *convert]
    dataset = ImageFolder(folder, tv.Compose([*steps, tv.Normalize(chains.MEAN, chains.STD)]))
    arguments = {"dataset": dataset + dataset, "batch_size": 4, "num_workers": 1}
    theirs = list(batch_outcomes(torch.utils.data.DataLoader(**arguments)))
    with stoker.torch.DataLoader(**arguments, seeding="worker") as loader:
        equal = [ours == each for ours, each in zip(batch_outcomes(loader), theirs, strict=True)]
    assert all(equal)
    assert OSError in theirs
