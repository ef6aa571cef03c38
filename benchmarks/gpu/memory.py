"""GPU memory held by workers whose dataset would use a GPU if it saw one."""

import time
from importlib.util import find_spec
from typing import NamedTuple

import psutil

import stoker
from benchmarks.harness import Remote
from stoker.system import nvml

MIB = 1 << 20
LEAST_CONTEXT = 16 * MIB
"""Far less than a context takes, and more than the driver's own tables vary by."""
WORKERS = 2


class Reading(NamedTuple):
    """A count, not pids, which may be those of another namespace."""

    listed: int
    used: int

    def less(self, other: "Reading") -> "Reading":
        return Reading(self.listed - other.listed, self.used - other.used)


def read(device: str) -> Reading:
    if device == "cuda":
        (card,) = (gpu for gpu in nvml.gpus() if gpu.ordinal == 0)
        return Reading(len(card.holders), card.used)
    tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return Reading(len(tree), sum(process.memory_info().rss for process in tree))


def with_torch(_index: int) -> bool:
    import torch

    return torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu").is_cuda


def with_jax(_index: int) -> bool:
    import jax

    return jax.numpy.ones(1).block_until_ready().device.platform == "gpu"


class Trainer:
    """Make it in a process that has not used the device."""

    def __init__(self, framework: str, device: str) -> None:
        self.device, self.sample = device, {"torch": with_torch, "JAX": with_jax}[framework]
        before = read(device)
        assert self.sample(0) == (device == "cuda"), f"{framework} does not use the GPU"
        self.own = read(device).less(before)
        assert self.own.used > LEAST_CONTEXT, f"NVML does not see the trainer, so it would see no worker: {self.own}"
        if framework == "JAX":
            import jax

            self.target = jax.devices()[0]
        else:
            self.target = device

    def held_by_workers(self, worker_gpus: bool) -> Reading:
        """What goes when they end. The trainer keeps its pools, so those are in both readings."""
        options = {"workers": WORKERS, "device": self.target, "worker_gpus": worker_gpus}
        with stoker.Loader(range(1000), 2, transform=self.sample, **options) as loader:
            batches = iter(loader)
            used_it = {each for _ in range(4 * WORKERS) for each in next(batches).tolist()}
            assert used_it == {worker_gpus and self.device == "cuda"}, f"Whether workers used the GPU: {used_it}"
            time.sleep(0.5)  # The copies ahead come to rest.
            during = read(self.device)
        time.sleep(0.5)  # The driver frees what a process held a moment after its end.
        return during.less(read(self.device))

    def cells(self, worker_gpus: bool) -> str:
        held = self.held_by_workers(worker_gpus)
        assert not worker_gpus or held.used > LEAST_CONTEXT, f"NVML misses workers that do use the GPU: {held}"
        listed = held.listed if self.own.listed > 0 else "it lacks even the trainer"
        met = "-" if worker_gpus else "yes" if held.listed <= 0 and held.used < LEAST_CONTEXT else "**no**"
        return f"{self.own.used / MIB:.0f} | {listed} | {held.used / MIB:.0f} | {met}"


def main(device: str) -> None:
    print("| trainer | its MiB | workers in NVML's list | their MiB | target 0 met |\n" + "|---" * 5 + "|")
    for framework in ("torch", "JAX"):
        if framework == "JAX" and not find_spec("jax"):
            print("| JAX: skipped, needs jax | | | | |")
            continue
        with Remote(f"{__name__}:Trainer", framework, device) as trainer:
            print(f"| {framework} | {trainer.call('cells', False)} |")
            print(f"| {framework}, `worker_gpus=True` | {trainer.call('cells', True)} |")
