import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stoker.system import cuda_driver
from stoker.torch import DataLoader
from tests.support import compile_library

no_accelerator = pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without an accelerator")


class Custom:
    def __init__(self, samples):
        self.tensor = torch.tensor(samples)

    def pin_memory(self):
        return {"own": self.tensor.pin_memory()}


@no_accelerator
@pytest.mark.parametrize("workers", [0, 1])
def test_without_an_accelerator_pinning_is_off_with_torchs_warning(workers):
    with pytest.warns(UserWarning, match="'pin_memory' argument is set as true but no accelerator is found"):
        (batch,) = DataLoader(range(2), 2, num_workers=workers, pin_memory=True)
    assert batch.tolist() == [0, 1]
    assert not batch.is_pinned()


def test_pin_memory_device_is_ignored_with_a_warning():
    with pytest.warns(UserWarning) as caught:
        assert len(list(DataLoader(range(2), num_workers=0, pin_memory=True, pin_memory_device="cuda"))) == 2
    assert any("pin_memory_device" in str(each.message) for each in caught)


@pytest.mark.parametrize("workers", [0, 2])
def test_every_tensor_of_a_batch_is_pinned(keep_busy, workers):
    samples = [{"large": torch.full((9000,), at), "rest": (at, "name")} for at in range(8)]
    batches = list(DataLoader(samples, 2, num_workers=workers, pin_memory=True))
    assert all(batch["large"].is_pinned() and batch["rest"][0].is_pinned() for batch in batches)
    assert torch.cat([batch["large"].cuda(non_blocking=True) for batch in batches])[:, 0].tolist() == list(range(8))


def test_a_batch_with_its_own_pin_memory_method_is_asked(keep_busy):
    (batch,) = DataLoader(range(2), 2, num_workers=1, pin_memory=True, collate_fn=Custom)
    assert batch["own"].is_pinned()


class Probe:
    """It is pinned into what the function returns."""

    ask = None

    def __init__(self, samples):
        pass

    def pin_memory(self):
        return Probe.ask()


def on_the_pinning_thread(monkeypatch, function):
    monkeypatch.setattr(Probe, "ask", function)
    (answer,) = DataLoader(range(1), num_workers=1, pin_memory=True, collate_fn=Probe)
    return answer


def test_pinning_uses_one_thread_and_other_threads_keep_theirs(stand_in, monkeypatch):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        answer = on_the_pinning_thread(monkeypatch, lambda: (threading.current_thread().name, torch.get_num_threads()))
        with ThreadPoolExecutor(1) as later:
            counts = (torch.get_num_threads(), later.submit(torch.get_num_threads).result())
        assert (*answer, *counts) == ("StokerFinisher", 1, 3, 3)
    finally:
        torch.set_num_threads(before)


def test_pinning_touches_only_the_trainers_device(stand_in, monkeypatch):
    torch.cuda.set_device(2)
    assert on_the_pinning_thread(monkeypatch, torch.cuda.current_device) == 2


def test_only_the_pinning_thread_ignores_captures(stand_in, monkeypatch, tmp_path):
    source = """
        static __thread int mode;
        int cuThreadExchangeStreamCaptureMode(int *other) { int old = mode; mode = *other; *other = old; return 0; }
        int current(void) { return mode; }
    """
    path = compile_library(tmp_path / "driver.so", source)
    monkeypatch.setattr(cuda_driver, "LIBRARY", path)
    driver = ctypes.CDLL(path)
    assert (on_the_pinning_thread(monkeypatch, driver.current), driver.current()) == (2, 0)
