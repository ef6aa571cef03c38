import pytest
import torch

import stoker
from stoker.explain.memory import torch_ops
from tests.explain.memory import cases
from tests.system import nvml_stand_in

MIB = 1 << 20


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")
    return cases.outcomes("jax_programs", folder, nvml_stand_in.build(folder))


@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", cases.names("jax_programs"))
def test_with_jax(outcomes, name):
    assert not outcomes[name], outcomes[name]


def test_copies_to_a_device_that_torch_itself_knows_are_counted(monkeypatch):
    monkeypatch.setattr(torch_ops, "WITHOUT_MEMORY", set())
    host = torch.ones(MIB // 4)
    with stoker.explain() as run, run.step("move"):
        moved = host.to("meta")
    (step,) = run.report().steps
    assert (step.to_device, step.live, step.alive) == (moved.nbytes,) * 3


def test_torchs_statistics_are_read_and_its_peak_is_left_alone(monkeypatch):
    live, reserved = {"current": 0, "peak": 0}, {"current": 0}
    stats = {"allocated_bytes": {"all": live}, "reserved_bytes": {"all": reserved}}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for module in (torch.cuda, torch.cuda.memory):
        monkeypatch.setattr(module, "memory_stats_as_nested_dict", lambda device=None: stats)
    with stoker.explain() as run, run.step("work"):
        live.update(current=3 * MIB, peak=9 * MIB), reserved.update(current=20 * MIB)
    (step,) = run.report().steps
    # torch's public readers find the same figures in this dict, so it has the layout of the real one.
    assert (step.live, step.live_peak) == (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated())
    assert (step.live_peak, step.live + step.cache) == (9 * MIB, torch.cuda.memory_reserved())


@pytest.mark.gpu
def test_a_real_gpu_agrees_with_torch():
    before = torch.cuda.memory_allocated()
    with stoker.explain() as run, run.step("move"):
        moved = torch.ones(MIB).cuda()
    (step,) = run.report().steps
    assert (step.to_device, step.live) == (moved.nbytes, torch.cuda.memory_allocated() - before)
