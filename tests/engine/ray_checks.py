"""Every check that needs Ray, as one program: starting a cluster costs more than all of them.

It writes each check's traceback, or null, to the file that it is given. The two nodes share this machine, and
each declares a GPU that it does not have.
"""

import contextlib
import ipaddress
import json
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
import types
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest

import stoker
from stoker.engine.engine import Engine
from stoker.engine.executors.ray import cluster as ray_cluster
from stoker.engine.executors.ray import executor as ray_executor
from stoker.engine.executors.ray import internals as ray_internals
from tests.streams.corpus import write_corpus
from tests.support import descendants, wait_until

NODE = {"num_cpus": 2, "num_gpus": 1, "resources": ray_cluster.NO_TPU}
HEALTH = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 400}
"""A dead node is otherwise listed for 15 s. A busy one still has five times 10 s to answer."""
ON_NEW_HOSTS, ON_KEPT_HOSTS, AFTER_CLUSTER = [], [], []
check = ON_KEPT_HOSTS.append


@contextlib.contextmanager
def hosts_kept():
    """Each loader gets the hosts of the one before, as its own next epoch would. Starting them is most of the cost."""
    kept, close, fleet = [], Engine.close, ray_executor.Fleet

    def keep(engine):
        for run in list(engine.runs):
            run.close()
        kept.extend(engine._fleets)
        engine._fleets.clear()
        close(engine)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "close", keep)
        patch.setattr(ray_executor, "Fleet", lambda: kept.pop() if kept else fleet())
        yield


def node():
    return os.environ["RAY_RAYLET_PID"]


def on_ray(source, function=None, batch_size=None, **options):
    return stoker.Loader(source, batch_size, transform=function, **{"executor": "ray", "workers": 2, **options})


def processes_named(word):
    found = []
    for each in descendants():
        with contextlib.suppress(psutil.Error):
            found += [each] * (word in " ".join(each.cmdline()))
    return found


def until_both_nodes_answer(loader):
    """Results by node. The first host to be up could otherwise finish a short epoch alone."""
    seen, deadline = {}, time.monotonic() + 90
    for raylet, result in loader:
        seen.setdefault(raylet, []).append(result)
        if len(seen) == 2:
            return seen
        assert time.monotonic() < deadline
        time.sleep(0.01)
    raise AssertionError("one node did all the work")


def assert_all_on_loopback():
    listening = 0
    for process in [psutil.Process(), *descendants()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in process.net_connections("inet"):
                listening += each.status == psutil.CONN_LISTEN
                for end in filter(None, (each.laddr, each.raddr)):
                    assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, (process.cmdline(), each)
    assert listening >= 3
    assert not processes_named("dashboard/dashboard.py")


class Sample:
    """Of the script, so that it has to come back as this very class."""

    def __init__(self, index):
        self.values = np.random.rand(5000) + random.random() + index


class Jittery:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + self.rng.random()


class Stream:
    def __iter__(self):
        return (index + random.random() for index in range(9))


@check
def batches_equal_the_local_ones_in_every_epoch_and_after_a_resume(cluster):
    def epochs(**options):
        with on_ray(range(24), Sample, 4, collate=list, shuffle=True, **options) as loader:
            batches = [*loader, next(iter(loader))]
            loader.load_state_dict(loader.state_dict())
            batches += loader
        assert all(type(each) is Sample and each.values.flags.writeable for batch in batches for each in batch)
        return np.array([[each.values for each in batch] for batch in batches])

    local = epochs(executor="process", workers=1)
    assert len(local) == 12 and (epochs() == local).all()
    assert_all_on_loopback()


@check
def pinned_workers_and_streams_equal_the_local_ones(cluster):
    for source, options in ((Jittery(), {"persistent_workers": True}), (Stream(), {})):
        runs = []
        for executor in ("process", "ray"):
            with on_ray(source, None, 2, executor=executor, **options) as loader:
                runs.append([batch.tolist() for _ in range(2) for batch in loader])
        assert runs[0] == runs[1] and len(runs[0]) >= 10


@check
def the_job_is_stored_once_and_each_node_maps_that_one_copy(cluster):
    import ray

    weights, puts, put = np.ones(5 << 20), [], ray.put

    def use(_):
        total, address = weights.sum(), weights.ctypes.data
        maps = psutil.Process().memory_maps(grouped=False)
        [home] = [
            each for each in maps if int(each.addr.split("-")[0], 16) <= address < int(each.addr.split("-")[1], 16)
        ]
        weights[0] += 1  # As after a fork, a write is the worker's own.
        return node(), (os.getpid(), int(total) - weights.size, "plasma" in home.path, home.anonymous < 1 << 20)

    ray.put = lambda value: puts.append(value.nbytes) or put(value)
    try:
        with on_ray(range(100_000), use, workers=4) as loader:
            results = [each for results in until_both_nodes_answer(loader).values() for each in results]
    finally:
        ray.put = put
    assert len(puts) == 1 and weights.nbytes < puts[0] < 1.1 * weights.nbytes
    assert all(in_store and shared for _, _, in_store, shared in results)
    for pid in {each[0] for each in results}:
        writes = [written for worker, written, *_ in results if worker == pid]
        assert writes == list(range(len(writes)))


@ON_NEW_HOSTS.append
def a_fixed_count_reserves_its_cpus_and_a_full_cluster_is_shared(cluster):
    import ray

    wait_until(lambda: ray.available_resources().get("CPU") == 4, 60)
    with on_ray(range(1000), workers=4) as first, on_ray(range(3), workers=1) as second:
        batches = iter(first)
        next(batches)
        wait_until(lambda: "CPU" not in ray.available_resources(), 60)
        assert list(second) == [0, 1, 2]
    wait_until(lambda: ray.available_resources().get("CPU") == 4, 60)
    wait_until(lambda: not processes_named("ray::Host") and not processes_named("# stoker"), 60)


@check
def a_template_that_died_between_epochs_is_replaced(cluster):
    def templates():
        with on_ray(range(100_000), lambda _: (node(), os.getppid()), workers=4) as loader:
            return {results[0] for results in until_both_nodes_answer(loader).values()}

    first = templates()
    for template in map(psutil.Process, first):
        wait_until(lambda template=template: not template.children())
        with contextlib.suppress(psutil.NoSuchProcess):
            template.kill()
            wait_until(lambda template=template: template.status() == psutil.STATUS_ZOMBIE)
    assert not first & templates()


@check
def a_deadlock_raises(cluster):
    with pytest.raises(stoker.WorkerCrashed, match="none can wake"):
        list(on_ray(range(4), lambda _: threading.Event().wait(), workers=1, timeout=15))


@check
def errors_crashes_and_timeouts_name_their_sample(cluster):
    def read(index):
        if index == 1:
            raise KeyError("no such row")
        if index == 3:
            os.kill(os.getpid(), signal.SIGSEGV)
        return index

    def hang(_):
        time.sleep(600)

    with on_ray(range(5), read, retries=1, workers=1) as loader:
        batches = iter(loader)
        assert next(batches) == 0
        with pytest.raises(KeyError, match=r"(?s)sample 1.*no such row"):
            next(batches)
        assert next(batches) == 2
        with pytest.raises(stoker.WorkerCrashed, match=r"(?s)sample 3 killed its worker 2 times \(SIGSEGV\).*in read"):
            next(batches)
        assert list(batches) == [4]
        loader.transform, loader.timeout, loader.source = hang, 0.5, range(200)
        batches = iter(loader)
        # On a busy machine the first few may run out before their worker has started.
        message = ""
        while not re.search(r"(?s)loading sample \d.*in hang", message):
            with pytest.raises(stoker.LoaderTimeout) as caught:
                next(batches)
            message = str(caught.value)


@ON_NEW_HOSTS.append
def each_worker_has_a_gpu_of_its_own_if_asked_and_else_none(cluster):
    def look(_):
        return node(), (os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"])

    with on_ray(range(100_000), look, worker_gpus=True, workers="auto") as loader:
        seen = [set(results) for results in until_both_nodes_answer(loader).values()]
        assert loader.report().workers == 2
    assert [[visible for _, visible in each] for each in seen] == [["0"], ["0"]]
    with on_ray(range(1), look, workers=1) as loader:
        assert [visible for _, (_, visible) in loader] == [""]
    with pytest.raises(stoker.StokerError, match="has 2 for 3 worker"):
        iter(on_ray(range(1), look, worker_gpus=True, workers=3))


@ON_NEW_HOSTS.append
def what_cannot_leave_the_machine_is_refused_with_the_cure(cluster):
    model, counter = stoker.share(lambda x: x), multiprocessing.get_context("spawn").Value("i")
    with pytest.raises(
        stoker.NotPicklable, match=r"variable model .* stand-in from stoker.share.*Pass the model itself"
    ):
        iter(on_ray(range(1), lambda i: model(i)))
    with pytest.raises(stoker.NotPicklable, match=r'variable counter.*executor="process"'):
        iter(on_ray(range(1), lambda i: counter.value))
    sys.modules["only_here"] = module = types.ModuleType("only_here")
    with pytest.raises(stoker.WorkerCrashed, match=r"(?s)Ray node.*No module named 'only_here'.*working_dir"):
        list(on_ray(range(1), lambda i: module.__name__, workers=1))


@check
def shared_memory_travels_by_value_and_files_by_path(cluster):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as memory, tempfile.NamedTemporaryFile(dir=".") as file:
        arrays = [np.memmap(os.path.abspath(each.name), "i8", "w+", shape=9000) for each in (memory, file)]
        with on_ray(range(2), lambda at: (arrays[at].fill(7), int(arrays[at][0]))[1], workers=1) as loader:
            assert list(loader) == [7, 7]
        assert [int(each[0]) for each in arrays] == [0, 7]


@check
def a_map_equals_the_local_one_although_a_node_is_removed_in_mid_run(cluster):
    import datasets

    [victim] = cluster.worker_nodes
    raylet, marks = str(victim.all_processes["raylet"][0].process.pid), Path("marks").resolve()
    marks.mkdir()

    def embed(batch):
        """The nodes wait for each other, so that the victim goes with work both done and in hand."""
        here = os.environ.get("RAY_RAYLET_PID")
        if here == raylet and (marks / "worked").exists():
            (marks / "stuck").touch()
            time.sleep(600)
        elif here == raylet:
            (marks / "worked").touch()
        while here not in (None, raylet) and not (marks / "stuck").exists():
            time.sleep(0.01)
        return {"vector": np.outer(batch["n"], np.arange(4, dtype="f4")), "text": [str(n) for n in batch["n"]]}

    def remove():
        wait_until((marks / "stuck").exists, 300)
        cluster.remove_node(victim, allow_graceful=False)

    rows, remover = datasets.Dataset.from_dict({"n": range(3000)}), threading.Thread(target=remove, daemon=True)
    remover.start()
    with pytest.warns(stoker.StokerWarning, match="Lost Ray node"):
        mapped = stoker.map(rows, embed, batched=True, batch_size=8, executor="ray", output="out", progress=False)
    remover.join()
    expected = rows.map(embed, batched=True, batch_size=8, new_fingerprint="local")
    assert mapped.features == expected.features and mapped[:] == expected[:]
    with ray_internals.on_loopback():
        cluster.add_node(**NODE)


@check
def a_lost_nodes_tasks_run_again_with_the_same_results(cluster):
    def use(index):
        time.sleep(0.005)
        return node(), (index, random.random())

    [victim] = cluster.worker_nodes
    results, seen = [], set()
    with (
        warnings.catch_warnings(record=True) as caught,
        on_ray(range(100_000), use, workers="auto", retries=0) as loader,
    ):
        warnings.simplefilter("always")
        batches = iter(loader)
        while len(seen) < 2:
            raylet, result = next(batches)
            seen.add(raylet), results.append(result)
        cluster.remove_node(victim, allow_graceful=False)
        while not loader.report().deaths:
            results += [next(batches)[1] for _ in range(20)]
        results += [next(batches)[1] for _ in range(200)]
    assert any("Lost Ray node" in str(each.message) for each in caught)
    with stoker.Loader(range(len(results)), None, transform=lambda i: (i, random.random()), workers=0) as local:
        assert results == list(local)


@check
def a_stream_gives_the_local_batches_though_the_nodes_cannot_reach_its_shards(cluster):
    with tempfile.TemporaryDirectory() as folder:
        shards, trainer = stoker.stream(write_corpus(Path(folder), "jsonl.gz")).shuffle(), os.getpid()

        def noisy(row):
            maps_shards = os.getpid() != trainer and "stoker-spool" in Path("/proc/self/maps").read_text()
            return {"id": row["id"] + random.random(), "maps_shards": maps_shards, "pid": os.getpid()}

        for stream in (shards.map(noisy), shards.map(noisy).flat_map(lambda row: [row] * 2)):
            with stoker.Loader(stream, 16, workers=0) as local, on_ray(stream, batch_size=16) as loader:
                batches = list(loader)
                assert [list(each["id"]) for each in batches] == [list(each["id"]) for each in local]
                assert not any(each["maps_shards"].any() or trainer in each["pid"] for each in batches)


@check
def the_torch_drop_in_runs_a_model_and_an_init_function_as_it_does_locally(cluster):
    import torch

    import stoker.torch

    model = torch.nn.Linear(128, 128).requires_grad_(False)
    options = {"collate_fn": lambda rows: model(torch.rand(128)) + sum(rows), "worker_init_fn": torch.manual_seed}
    runs = []
    for executor in ("process", "ray"):
        torch.manual_seed(0)
        runs.append(list(stoker.torch.DataLoader(range(12), 4, True, num_workers=1, executor=executor, **options)))
    assert len(runs[0]) == 3 and torch.equal(torch.stack(runs[0]), torch.stack(runs[1]))


@AFTER_CLUSTER.append
def with_no_cluster_a_local_one_starts_on_loopback(_):
    import ray

    handler = signal.signal(signal.SIGTERM, mine := lambda *_: None)
    assert not ray.is_initialized()
    with on_ray(range(100_000), lambda i: i * i, workers=1) as loader:
        batches = iter(loader)
        assert [next(batches) for _ in range(3)] == [0, 1, 4]
        assert_all_on_loopback()
        assert signal.signal(signal.SIGTERM, handler) is mine
        assert not [each for each in threading.enumerate() if each.name.startswith("Stoker")]
        ray.shutdown()
        with pytest.raises(stoker.StokerError, match="Ray was shut down"):
            list(batches)
    assert not ray.is_initialized()


def run(checks, cluster, results):
    for each in checks:
        if sys.argv[2:] and not any(word in each.__name__ for word in sys.argv[2:]):
            continue
        began, results[each.__name__] = time.monotonic(), None
        try:
            each(cluster)
        except (Exception, pytest.fail.Exception):
            results[each.__name__] = traceback.format_exc()
        print(f"{time.monotonic() - began:.1f} s {each.__name__}\n{results[each.__name__] or ''}", end="", flush=True)
        Path(sys.argv[1]).write_text(json.dumps(results))


def main():
    import ray
    from ray.cluster_utils import Cluster

    results = {}
    with ray_internals.on_loopback():
        head = {**NODE, "include_dashboard": False, "no_monitor": True, "_system_config": HEALTH}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        cluster.add_node(**NODE)
    os.environ["RAY_ADDRESS"] = cluster.address
    try:
        ray_cluster.connect()
        run(ON_NEW_HOSTS, cluster, results)
        with hosts_kept():
            run(ON_KEPT_HOSTS, cluster, results)
    finally:
        ray.shutdown()
        cluster.shutdown()
    del os.environ["RAY_ADDRESS"]
    run(AFTER_CLUSTER, None, results)


if __name__ == "__main__":
    main()
