import os

from stoker.system import files
from tests.workers.probes import in_worker, loader_of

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
