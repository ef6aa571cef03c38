"""When ``multiprocessing_context`` lets workers keep the GPU. What they then do is tested in ``tests/workers``."""

import copy
import multiprocessing
import pickle
import sys

import pytest
import torch

import stoker
from stoker.cli.main import main
from stoker.torch import DataLoader, epochs, hook

SPAWN = {"num_workers": 1, "multiprocessing_context": "spawn"}


def keeps_gpu(loader):
    return bool(epochs.fitted(loader, hook._options_for(loader)).worker_gpus)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, True),
        ({"multiprocessing_context": "forkserver"}, True),
        ({"multiprocessing_context": multiprocessing.get_context("spawn")}, True),
        ({"start": "clean"}, True),
        ({"worker_gpus": False}, False),
        ({"multiprocessing_context": "fork"}, False),
        ({"multiprocessing_context": "fork", "start": "clean"}, False),
        ({"multiprocessing_context": None, "start": "clean"}, False),
        ({"start": "fork"}, False),
        ({"executor": "ray"}, False),
    ],
    ids=str,
)
def test_spawn_keeps_the_gpu_unless_another_argument_says_otherwise(arguments, expected):
    loader = DataLoader([0], **{**SPAWN, **arguments})
    assert keeps_gpu(loader) == expected
    assert not loader.worker_gpus


def set_later(**given):
    loader = DataLoader([0], num_workers=1)
    for name, value in {**given, **SPAWN}.items():
        setattr(loader, name, value)
    return loader


def through_the_count(**given):
    count = pickle.loads(pickle.dumps(stoker.torch.workers(1, **given)))
    return torch.utils.data.DataLoader([0], **{**SPAWN, "num_workers": count})


def installed(**given):
    stoker.torch.install(**given)
    return torch.utils.data.DataLoader([0], **SPAWN)


def pickled(**given):
    return pickle.loads(pickle.dumps(copy.deepcopy(DataLoader([0], **SPAWN, **given))))


def by_lightning(**given):
    utilities = pytest.importorskip("pytorch_lightning.utilities.data")
    return utilities._update_dataloader(DataLoader([0], **SPAWN, **given), torch.utils.data.SequentialSampler([0]))


def by_accelerate(**given):
    return pytest.importorskip("accelerate.data_loader").prepare_data_loader(DataLoader([0], **SPAWN, **given))


@pytest.mark.parametrize("make", [set_later, through_the_count, installed, pickled, by_lightning, by_accelerate])
def test_left_out_is_told_from_false_through_every_way_in(make):
    try:
        assert [keeps_gpu(make()), keeps_gpu(make(worker_gpus=False)), keeps_gpu(make())] == [True, False, True]
    finally:
        stoker.torch.uninstall()


@pytest.mark.parametrize(("flags", "options"), [([], "{}"), (["--no-worker-gpus"], '{"worker_gpus": false}')])
def test_stoker_run_passes_it_on_only_if_it_is_given(monkeypatch, flags, options):
    passed = {}
    monkeypatch.setattr("stoker.cli.run._become", lambda _, environment: sys.exit(passed.update(environment)))
    with pytest.raises(SystemExit):
        main(["run", *flags, "-m", "train"])
    assert passed["STOKER_RUN_OPTIONS"] == options


def test_false_does_not_ask_for_workers():
    assert DataLoader([0], worker_gpus=False).num_workers == 0
