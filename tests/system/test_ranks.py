"""How many ranks share this process's cores, under each launcher."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import stoker
from stoker.system import limits


@pytest.fixture(autouse=True)
def launch(monkeypatch):
    """On a machine of 64 CPUs. ``cpus`` is how many of them the rank may use, and ``world`` is torch's."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "MPI_", "MV2_", "LOCAL_", "MASTER_")):
            monkeypatch.delenv(name)

    def launch(cpus=64, world=0, gpus=0, **variables):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64 if pid else cpus)))
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        if world:
            group = SimpleNamespace(
                is_available=lambda: True, is_initialized=lambda: True, get_world_size=lambda: world
            )
            monkeypatch.setitem(sys.modules, "torch.distributed", group)
            monkeypatch.setitem(sys.modules, "torch.cuda", SimpleNamespace(device_count=lambda: gpus))

    return launch


@pytest.mark.parametrize(
    ("setting", "ranks"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": 4, "cpus": 8}, 4),
        ({"LOCAL_WORLD_SIZE": 1, "SLURM_STEP_TASKS_PER_NODE": 8, "world": 8, "MASTER_ADDR": "localhost"}, 1),
        ({"LOCAL_WORLD_SIZE": "many"}, 1),
        ({"LOCAL_WORLD_SIZE": 0}, 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 4}, 4),
        ({"MPI_LOCALNRANKS": 4}, 4),
        ({"MV2_COMM_WORLD_LOCAL_SIZE": 4}, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 4, "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2)", "SLURM_NODEID": 1}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x3),2,3", "SLURM_NODEID": 3}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_NODEID": 7}, 1),
        ({"SLURM_STEP_TASKS_PER_NODE": "?", "SLURM_NODEID": "?"}, 1),
        ({"SLURM_STEP_TASKS_PER_NODE": 4, "SLURM_CPUS_ON_NODE": 16, "cpus": 16}, 4),
        pytest.param({"SLURM_NTASKS_PER_NODE": 4}, 1, id="a batch script without srun"),
        ({"world": 4, "MASTER_ADDR": "127.0.0.1"}, 4),
        ({"world": 4, "MASTER_ADDR": "localhost", "SLURM_STEP_TASKS_PER_NODE": 1, "cpus": 8}, 4),
        ({"world": 16, "gpus": 8, "MASTER_ADDR": "node1"}, 8),
        ({"world": 2, "gpus": 8, "MASTER_ADDR": "node1"}, 2),
        ({"world": 16, "MASTER_ADDR": "node1"}, 1),
    ],
    ids=str,
)
def test_the_count_comes_from_whichever_launcher_started_the_ranks(launch, setting, ranks):
    launch(**setting)
    assert limits.local_world_size() == ranks


@pytest.mark.parametrize(
    ("setting", "ranks"),
    [
        ({"SLURM_STEP_TASKS_PER_NODE": 4, "SLURM_CPUS_ON_NODE": 32, "cpus": 8}, 1),
        ({"SLURM_STEP_TASKS_PER_NODE": 8, "cpus": 8, "world": 8, "MASTER_ADDR": "127.0.0.1"}, 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 2, "cpus": 1}, 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 8, "cpus": 32}, 4),
    ],
    ids=str,
)
def test_ranks_that_are_bound_to_other_cores_do_not_count(launch, setting, ranks):
    launch(**setting)
    assert limits.local_world_size() == ranks


def test_a_state_resumes_with_its_own_worker_count_when_the_ranks_have_changed(monkeypatch):
    def make():
        return stoker.Loader(range(24), 2, transform=lambda _: np.random.rand(), seed=0, seeding="worker")

    monkeypatch.setattr(limits, "usable_workers", lambda: 3)
    with make() as loader:
        batches = iter(loader)
        next(batches)
        state, rest = loader.state_dict(), np.array(list(batches))
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "1000")
    with make() as fresh, make() as resumed:
        resumed.load_state_dict(state)
        assert np.array_equal(list(resumed), rest)
        assert not np.array_equal(list(fresh)[1:], rest)
        assert (resumed.report().workers, fresh.report().workers) == (3, 1)
