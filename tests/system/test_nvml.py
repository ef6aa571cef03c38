import ctypes
import sys

import pynvml
import pytest

from stoker.system import nvml
from tests.system.nvml_stand_in import UNKNOWN, build, describe

MIB = 1 << 20


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    build(folder)
    return ctypes.CDLL(str(folder / "libnvidia-ml.so.1"))


@pytest.fixture(autouse=True)
def machine(library, tmp_path, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setenv("NVML_STAND_IN", str(tmp_path / "gpus.txt"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(nvml, "PROC", str(tmp_path))
    nvml._library.cache_clear()
    yield
    nvml._library.cache_clear()


def container(proc, users, bystanders=()):
    """``users`` maps each pid with a CUDA context to the pid that its ``sched`` file shows."""
    (proc / "self/ns").mkdir(parents=True)
    (proc / "self/ns/pid").symlink_to("pid:[4026532999]")
    for pid in [*users, *bystanders]:
        (proc / str(pid)).mkdir()
        (proc / f"{pid}/sched").write_text(f"python ({users.get(pid, pid)}, #threads: 3)\n")
        device = "/dev/nvidia-uvm" if pid in users else "/dev/nvidiactl"
        (proc / f"{pid}/maps").write_text(f"206200000-206400000 rw-s 00000000 00:05 9 {device}\n")


def test_there_are_no_gpus_without_a_driver():
    assert (nvml.gpus(), nvml.memory_by_pid()) == ([], {})


def test_there_are_no_gpus_without_the_extra(tmp_path, monkeypatch):
    describe(tmp_path, {})
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert nvml.gpus() == []


def test_each_gpu_names_its_holders_and_a_lost_one_is_left_out(tmp_path):
    describe(tmp_path, {7: 550 * MIB, 8: UNKNOWN}, None, {7: 100 * MIB})
    first, last = nvml.gpus()
    assert first == (0, 0, "GPU-0abc", "Stand-in", 16 << 30, 550 * MIB, ((7, 7, 550 * MIB), (8, 8, None)))
    assert last.number == 2
    assert nvml.memory_by_pid() == {7: 650 * MIB, 8: 0}


@pytest.mark.parametrize(
    ("setting", "ordinals"),
    [
        ("2,0", [1, None, 0]),
        (" 1, 2", [None, 0, 1]),
        ("", [None] * 3),
        ("1,-1,0", [None, 0, None]),
        ("1,9,0", [None, 0, None]),
        ("1,1", [None] * 3),
        ("GPU-2a,GPU-1abc", [None, 1, 0]),
        ("GPU-", [None] * 3),
        ("MIG-1abc", [None, 0, None]),
        ("MIG-7abc", [None] * 3),
    ],
)
def test_ordinals_follow_cuda_visible_devices(tmp_path, monkeypatch, setting, ordinals):
    describe(tmp_path, {}, {}, {})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [gpu.ordinal for gpu in nvml.gpus()] == ordinals


@pytest.mark.parametrize(
    ("users", "reported", "expected"),
    [
        pytest.param({5: 5, 6: 6}, [5, 6], [5, 6], id="the driver translates"),
        pytest.param({5: 9005, 6: 9006}, [9006, 9005, 77], [6, 5, None], id="an old kernel tells"),
        pytest.param({5: 5}, [9005], [5], id="one candidate is left"),
        pytest.param({5: 5}, [9005, 9006], [None, None], id="ambiguous"),
        pytest.param({}, [40], [None], id="a bystander has the host's number"),
    ],
)
def test_pids_are_mapped_into_a_container_and_never_guessed(tmp_path, users, reported, expected):
    container(tmp_path, users, bystanders=[40])
    describe(tmp_path, dict.fromkeys(reported, MIB))
    assert [holder.pid for holder in nvml.gpus()[0].holders] == expected
