"""NVML's list may lack a container's processes, so the card's used memory is a second witness."""

import pytest

from benchmarks.gpu.memory import LEAST_CONTEXT
from tests.support import ROOT, run_script

SCRIPT = """
    import sys
    sys.path.insert(0, sys.argv[1])
    from benchmarks.gpu.memory import Trainer

    held = Trainer(*sys.argv[2:]).held_by_workers(worker_gpus=False)
    print(held.listed, held.used)
    """


@pytest.mark.gpu
@pytest.mark.parametrize("framework", ["torch", "JAX"])
def test_nvml_sees_the_trainer_and_no_worker(tmp_path, rehearsable_device, framework):
    on_gpu = rehearsable_device == "cuda"
    env = {"JAX_PLATFORMS": "cuda,cpu" if on_gpu else "cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    listed, used = map(int, run_script(tmp_path, SCRIPT, ROOT, framework, rehearsable_device, env=env).stdout.split())
    # Workers do hold the host's memory, which is what a rehearsal reads.
    assert (listed > 0, used >= LEAST_CONTEXT) == (not on_gpu, not on_gpu), (listed, used)
