"""What a driver would see. A stand-in libcuda, reached through a stand-in JAX plug-in, records who called it."""

import json
from pathlib import Path

import pytest

from tests.grain.pipelines import IMPORT_PATH
from tests.support import compile_library, run_script

DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int record(const char *call) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    FILE *log = fopen(getenv("DRIVER_LOG"), "a");
    fprintf(log, "%d %s [%s]\n", getpid(), call, visible ? visible : "all");
    fclose(log);
    return visible && !*visible ? 100 : 0;
}
int cuInit(unsigned flags) { return record("init"); }
int cuDevicePrimaryCtxRetain(void) { return record("context"); }
"""

# Like the real one, it asks the driver when it is discovered, and takes a context when it is chosen.
PLUG_IN = """
import ctypes, os
from jax._src import xla_bridge

def take_context():
    driver = ctypes.CDLL("libcuda.so.1")
    if driver.cuInit(0):
        raise RuntimeError("operation cuInit(0) failed: CUDA_ERROR_NO_DEVICE")
    driver.cuDevicePrimaryCtxRetain()

def client():
    take_context()
    return xla_bridge.make_cpu_client()

def initialize():
    if not os.environ.get("JAX_SKIP_CUDA_CONSTRAINTS_CHECK"):
        ctypes.CDLL("libcuda.so.1").cuInit(0)
    xla_bridge.register_backend_factory("standin", client, priority=500, fail_quietly=False)
"""

LIBRARY = """
import os
os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
import jax
jax.config.update("jax_platforms", "standin,cpu")
jax.config.update("jax_platform_name", "standin")

def double(value):
    return int(jax.numpy.asarray(value) * 2)
"""

SCRIPT = """
import json, os
with open("top_level", "a") as file:
    print("ran", file=file)
import grain, jax, jax.numpy as jnp, numpy as np, psutil
import library, stoker
from jax_plugins import standin
from tests.grain.pipelines import Apply, loader_of
from tests.workers.probes import mapping_of

class Double(grain.transforms.Map):
    def map(self, value):
        return library.double(value)

def settings():
    return dict(os.environ), jax.config.values["jax_platforms"], jax.config.values["jax_platform_name"]

def error_of(function):
    try:
        list(loader_of([0], Apply(function), worker_count=1))
    except Exception as error:
        return str(error)

facts, before = {"trainer": os.getpid()}, settings()
facts["errors"] = [error_of(lambda _: standin.take_context()), error_of(lambda _: jax.devices("gpu"))]
grains = loader_of(range(4), Double(), worker_count=2)
plain = stoker.Loader(range(4), None, transform=Double().map, workers=1)
facts["forked"] = [list(grains), list(plain), grains.report().start]
facts["trainer's array"] = int(jnp.ones(3).sum())
facts["clean"] = [list(grains), grains.report().start]

class Holder:
    def __init__(self):
        self.numpy = np.arange(1 << 20)
        self.rows = [np.full(256, 1.0) for _ in range(3)]
        self.plain, self.weak = jnp.arange(1 << 20), jnp.full((512, 512), 2.0)
        self.brain, self.key = jnp.ones(1 << 20, jnp.bfloat16), jax.random.key(5)

    def summary(self):
        arrays = (self.plain, self.weak, self.brain)
        drawn = float(jax.random.uniform(self.key))
        return [[str(each.aval), each.weak_type, float(each[-1].sum())] for each in arrays], drawn

    def __len__(self):
        return 2

    def __getitem__(self, _):
        arrays = (self.numpy, self.rows[1], self.plain, self.weak, self.brain)
        total = sum(float(np.asarray(each).sum()) for each in arrays)
        written = sum(each.anonymous for each in psutil.Process().memory_maps() if "stoker-job" in each.path)
        return self.summary(), [mapping_of(np.asarray(each))[1] for each in arrays], written

holder = Holder()
with loader_of(holder, worker_count=2) as loader:
    facts["held"] = [holder.summary(), list(loader), loader.report().start_reason]
facts["untouched"] = settings() == before
facts["calls"] = open(os.environ["DRIVER_LOG"]).read().splitlines()
print(json.dumps(facts))
"""

UNDER_GRAIN = """
import os
import grain, library
from absl import flags
from tests.grain.pipelines import Apply, loader_of

if __name__ == "__main__":
    flags.FLAGS.mark_as_parsed()
    assert list(loader_of(range(2), Apply(library.double), kind=grain.DataLoader, worker_count=1)) == [0, 2]
    print(os.getpid())
"""


def machine_with_a_driver(folder):
    compile_library(folder / "libcuda.so.1", DRIVER)
    (folder / "jax_plugins").mkdir()
    for name, text in {"jax_plugins/standin.py": PLUG_IN, "library.py": LIBRARY}.items():
        (folder / name).write_text(text)
    return {"LD_LIBRARY_PATH": str(folder), "DRIVER_LOG": str(folder / "calls"), "PYTHONPATH": IMPORT_PATH}


def contexts(calls):
    return {int(line.split()[0]) for line in calls if line.split()[1] == "context"}


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    done = run_script(folder, SCRIPT, env={**machine_with_a_driver(folder), "STOKER_LEDGER_DIR": str(folder)})
    return {**json.loads(done.stdout), "top level": (folder / "top_level").read_text(), "stderr": done.stderr}


def test_only_the_trainer_takes_a_context_and_no_worker_is_shown_a_device(facts):
    assert contexts(facts["calls"]) == {facts["trainer"]}
    others = [line.split(maxsplit=1)[1] for line in facts["calls"] if int(line.split()[0]) != facts["trainer"]]
    assert others == ["init []"]  # The one that asked for CUDA.


def test_grains_workers_do_take_a_context(tmp_path):
    env = machine_with_a_driver(tmp_path)
    trainer = int(run_script(tmp_path, UNDER_GRAIN, env=env).stdout)
    assert contexts(Path(env["DRIVER_LOG"]).read_text().splitlines()) - {trainer}


def test_a_transform_of_an_unguarded_script_uses_jax_before_and_after_the_trainer_does(facts):
    assert facts["forked"] == [[0, 2, 4, 6], [0, 2, 4, 6], "fork"]
    assert facts["clean"] == [[0, 2, 4, 6], "clean"]
    assert facts["top level"] == "ran\n"
    assert "Traceback" not in facts["stderr"]


def test_the_trainers_environment_and_devices_are_untouched(facts):
    assert facts["untouched"]
    assert f"{facts['trainer']} context [0,1]" in facts["calls"]


def test_a_worker_that_asks_for_cuda_is_told_of_worker_gpus(facts):
    assert ["worker_gpus" in error for error in facts["errors"]] == [True, True]


def test_numpy_and_jax_arrays_arrive_as_they_are_and_are_one_copy_for_forked_workers(facts):
    expected, answers, reason = facts["held"]
    assert len(answers) == 2
    for summary, mappings, written in answers:
        assert summary == expected
        assert ["stoker-job" in path for path in mappings] == [True] * 5
        assert written == 0
    assert "no worker is forked" not in reason


@pytest.mark.gpu
def test_nvml_lists_the_trainer_and_no_worker(tmp_path):
    script = """
        import os
        import jax, jax.numpy as jnp, pynvml
        from tests.grain.pipelines import Apply, loader_of

        def holders():
            devices = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return max(len(pynvml.nvmlDeviceGetComputeRunningProcesses(device)) for device in devices)

        pynvml.nvmlInit()
        others = holders()
        if jax.default_backend() != "gpu":
            raise SystemExit(77)
        table = jnp.arange(100).block_until_ready()
        assert holders() == others + 1  # They are counted, since a container may hide their pids.
        with loader_of(range(100), Apply(lambda at: int(table[at] + 1)), worker_count=4) as loader:
            elements = iter(loader)
            assert [next(elements) for _ in range(8)] == list(range(1, 9))
            assert holders() == others + 1
        """
    done = run_script(tmp_path, script, env={"JAX_PLATFORMS": "", "PYTHONPATH": IMPORT_PATH}, check=False)
    if done.returncode == 77:
        pytest.skip("needs JAX with CUDA")
    assert done.returncode == 0, done.stderr
