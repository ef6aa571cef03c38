import json
import os
import subprocess
import sys
import tempfile

import pytest

from stoker.engine.executors.ray import cluster as ray_cluster
from stoker.engine.executors.ray.cluster import Node
from stoker.engine.options import Options
from tests.engine import ray_checks
from tests.support import ROOT, run_script

NAMES = [each.__name__ for each in (*ray_checks.ON_NEW_HOSTS, *ray_checks.ON_KEPT_HOSTS, *ray_checks.AFTER_CLUSTER)]


@pytest.mark.timeout(600)
def test_loaders_and_maps_on_a_real_two_node_cluster(tmp_path):
    """One test, so that no way of dividing the suite starts the cluster twice."""
    # Ray's sockets need a short path. With a home and a folder of its own, it joins no other cluster.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment.update(HOME=folder, RAY_TMPDIR=folder, PYTHONPATH=os.pathsep.join([str(ROOT), *sys.path]))
        command = [sys.executable, ray_checks.__file__, "results.json"]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=580, start_new_session=True
        )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert json.loads((tmp_path / "results.json").read_text()) == dict.fromkeys(NAMES)


def place(cluster, free, workers, threads=1):
    used = dict.fromkeys(cluster, 0)
    for _ in range(workers):
        used[ray_cluster.choose(cluster, free, used, threads)] += threads
    return used


CLUSTER = {"head": Node(0, 0), "small": Node(4, 0), "large": Node(12, 8)}


@pytest.mark.parametrize(
    ("free", "workers", "expected"),
    [
        ({"small": 4, "large": 12}, 8, (2, 6)),
        ({"small": 4, "large": 1}, 5, (4, 1)),
        ({}, 16, (4, 12)),
        ({"small": 4, "large": 12}, 32, (8, 24)),
    ],
)
def test_workers_take_free_cpus_first_and_spread_by_the_nodes_sizes(free, workers, expected):
    assert tuple(place(CLUSTER, free, workers).values()) == (0, *expected)


@pytest.mark.parametrize(("threads", "gpus", "expected"), [(1, False, 16), (5, False, 3), (1, True, 8)])
def test_capacity_counts_whole_workers_on_each_node(threads, gpus, expected):
    assert ray_cluster.capacity(CLUSTER, threads, gpus=gpus) == expected


def test_a_fork_cannot_be_asked_of_ray():
    with pytest.raises(ValueError, match='executor="ray" needs a clean start'):
        Options(executor="ray", start="fork")


def test_without_ray_its_extra_is_named_and_inline_loading_needs_none(tmp_path):
    source = """
        import sys, stoker
        sys.modules["ray"] = None
        assert list(stoker.Loader(range(2), None, executor="ray", workers=0)) == [0, 1]
        list(stoker.Loader(range(2), None, executor="ray"))
        """
    assert "Install stoker's 'ray' extra" in run_script(tmp_path, source, check=False).stderr
