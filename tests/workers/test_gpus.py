import os
import subprocess

import pytest

import stoker
from stoker.system import files
from tests.workers.probes import Calls, in_worker, loader_of

VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "JAX_PLATFORMS")


def test_workers_see_no_gpu_and_the_trainer_still_does(start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert in_worker(lambda: [os.environ[name] for name in VARIABLES], start=start) == ["", "-1", "cpu"]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1"


def test_worker_gpus_shows_them_and_implies_a_clean_start(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with loader_of(lambda _: os.environ["CUDA_VISIBLE_DEVICES"], start="clean") as loader:
        assert list(loader) == [""]
        loader.start, loader.worker_gpus = "auto", True
        assert list(loader) == ["0,1"]
        assert loader.report().start == "clean"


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
