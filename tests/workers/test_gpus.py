import json
import os
import pickle
import subprocess
import sys

import pytest

import stoker
from stoker.system import files, nvml
from stoker.workers import gpus
from tests.support import ROOT, run_script
from tests.workers.probes import Calls, in_worker, loader_of

VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "JAX_PLATFORMS")


class Missing:
    def __reduce__(self):
        return __import__, ("no_such_module",)


def test_workers_see_no_gpu_and_the_trainer_still_does(start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert in_worker(lambda: [os.environ[name] for name in VARIABLES], start=start) == ["", "-1", "cpu"]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1"


def test_worker_gpus_shows_them_and_implies_a_clean_start(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(gpus, "exist", lambda: True)
    with loader_of(lambda _: os.environ["CUDA_VISIBLE_DEVICES"], start="clean") as loader:
        assert list(loader) == [""]
        loader.start, loader.worker_gpus = "auto", True
        assert list(loader) == ["0,1"]
        assert loader.report().start == "clean"
        loader.source.part = Missing()
        with pytest.raises(stoker.WorkerCrashed, match=r"(?s)could not load the dataset.*no_such_module"):
            list(loader)


class Opener:
    """Unpickles as the pid of the process that does so."""

    def __reduce__(self):
        return os.getpid, ()


@pytest.mark.skipif(gpus.exist(), reason="needs a machine without an accelerator")
def test_without_an_accelerator_the_template_opens_the_job_once_for_all_workers():
    opener = Opener()
    assert in_worker(lambda: opener == os.getppid(), worker_gpus=True, start="auto")


def test_left_out_worker_gpus_is_a_plain_false_outside_the_loader():
    loader = pytest.importorskip("stoker.torch").DataLoader(range(2), num_workers=1)
    assert loader.worker_gpus is False
    assert b"stoker.engine" not in pickle.dumps(loader.num_workers)  # torch.load would need it allowed by name.


def test_neither_template_nor_worker_keeps_the_trainers_device_files(monkeypatch):
    monkeypatch.setattr(files, "GPU_DEVICES", ("/dev/zero",))
    with open("/dev/zero", "rb") as device:
        fd = device.fileno()
        targets = in_worker(lambda: [os.readlink(f"/proc/{pid}/fd/{fd}") for pid in (os.getpid(), os.getppid())])
        assert targets == ["/dev/null"] * 2
        assert device.read(1) == b"\0"


def test_nothing_that_a_worker_sets_shows_it_a_gpu_again(start):
    def meddle():
        seen = []
        for change in (lambda: os.environ.update(CUDA_VISIBLE_DEVICES="0"), os.environ.clear):
            change()
            seen.append(subprocess.check_output("echo ${CUDA_VISIBLE_DEVICES-all}", shell=True, text=True))
        return seen

    assert in_worker(meddle, start=start) == ["\n", "\n"]


def test_torch_code_that_asks_for_cuda_is_told_of_worker_gpus_even_where_samples_are_skipped():
    torch = pytest.importorskip("torch")
    from stoker.torch import DataLoader

    source = Calls(lambda _: torch.zeros(1).cuda(), 2)
    with pytest.raises((AssertionError, RuntimeError), match="worker_gpus"):
        list(DataLoader(source, num_workers=1))
    with pytest.raises(stoker.TooManyFailures, match="worker_gpus"), pytest.warns(stoker.StokerWarning):
        list(DataLoader(source, num_workers=1, on_error="skip"))


def test_other_errors_do_not_mention_gpus():
    with pytest.raises(FileNotFoundError) as caught:
        in_worker(lambda: os.stat("missing/cuda/gpu"))
    assert "worker_gpus" not in str(caught.value)


@pytest.mark.parametrize(
    ("rank", "visible", "device"),
    [("2", None, 2), ("5", None, 1), ("2", "3", 0), ("3", "1,2", 1), ("2", "0,1,-1,2", 0), ("2", "", 0), ("", None, 0)],
)
def test_a_trainer_that_has_chosen_no_device_has_that_of_its_local_rank(tmp_path, monkeypatch, rank, visible, device):
    for number in range(4):
        (tmp_path / f"nvidia{number}").touch()
    monkeypatch.setattr(nvml, "DEVICE_FILES", str(tmp_path / "nvidia*"))
    monkeypatch.setattr(nvml, "_library", lambda: None)
    monkeypatch.setitem(sys.modules, "torch.cuda", None)
    monkeypatch.setenv("LOCAL_RANK", rank)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus.rank_device() == device


JAX_SCRIPT = """
import json, os, sys
import jax, jax.numpy as jnp
from stoker.system import files
from tests.workers.probes import loader_of

files.GPU_DEVICES += ("/dev/zero",)  # As if the machine had a card.

def look(_):
    from jaxlib import xla_client
    options, device = xla_client.generate_pjrt_gpu_plugin_options(), table.device
    held = (device.memory_stats() or {}).get("pool_bytes", 0)
    visible = jax.config.values["jax_cuda_visible_devices"]
    return options["preallocate"], visible, device.platform, int(table.sum()), held

jax.config.update("jax_cuda_visible_devices", sys.argv[1])
table = jnp.arange(5)
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
with loader_of(look, worker_gpus=True, start="auto") as loader:
    print(json.dumps(*loader))
"""


@pytest.mark.parametrize(
    ("platform", "devices"), [("cpu", "2,3"), pytest.param("gpu", "0", marks=pytest.mark.gpu)], ids=["cpu", "card"]
)
def test_jax_in_a_worker_takes_the_ranks_card_alone_and_does_not_preallocate(tmp_path, platform, devices):
    pytest.importorskip("jax")
    environment = {"PYTHONPATH": f"{ROOT}:{ROOT / 'src'}", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    environment["JAX_PLATFORMS"] = "cpu" if platform == "cpu" else ""
    *answer, held = json.loads(run_script(tmp_path, JAX_SCRIPT, devices, env=environment).stdout)
    assert answer == [False, devices[0], platform, 10]
    assert held < 1 << 30
