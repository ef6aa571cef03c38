"""Special cases for a torch module, whose device its callers cannot see: ``to``, ``device``, ``parameters``."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker.sharing.merging import CallArguments
from stoker.workers import gpus

AttributePath = tuple[str, ...]
"""Attribute names that lead from the model to what is called."""


class ModelPart(NamedTuple):
    """Sent in place of the model or a callable part of it. The caller makes a stand-in of it."""

    path: AttributePath


class ModelWeights(NamedTuple):
    """Sent in place of ``parameters()``, which callers mostly want only for the first one's device or dtype."""

    paths: list[AttributePath]


def is_module(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def device_of(model: Any) -> Any:
    """Where a torch module, or a method of one, wants its inputs. None if they can stay as they are."""
    module = getattr(model, "__self__", model)
    if not is_module(module):
        return None
    first = next(itertools.chain(module.parameters(), module.buffers()), None)
    # Offloaded weights are on "meta", and their hooks move the inputs.
    return None if first is None or first.device.type in ("cpu", "meta") else first.device


def callers_device(holder: Any) -> Any:
    """The CPU, so that ``inputs.to(model.device)`` asks nothing of a worker that has no GPU."""
    torch = sys.modules.get("torch")
    device = getattr(holder, "device", None)
    if torch is not None and (isinstance(device, torch.device) or (device is None and is_module(holder))):
        return torch.device("cpu")
    return "cpu" if isinstance(device, str) and device.startswith(("cuda", "mps", "xpu")) else None


def call(module: Any, path: AttributePath, arguments: CallArguments) -> Any:
    """The answer if ``path`` ends in a method of ``module`` that cannot be run as it is, or else None."""
    name, (positional, named) = path[-1], arguments
    if name in ("parameters", "buffers"):
        weights = getattr(module, f"named_{name}")("", *positional, **named)
        return ModelWeights([(*path[:-1], *each.split(".")) for each, _ in weights])
    # A worker sees no GPU, so its usual model.to(device) would take the model off the GPU for everyone.
    if name == "to" and positional and _is_cpu(positional[0]):
        module.to(None, *positional[1:], **named)
    elif name == "to" and _is_cpu(named.get("device")):
        module.to(*positional, **{**named, "device": None})
    elif name != "cpu":
        return None
    return ModelPart(path[:-1])


def _is_cpu(device: Any) -> bool:
    return isinstance(device, (str, sys.modules["torch"].device)) and str(device).partition(":")[0] == "cpu"


def part_of(model: Any, result: Any) -> ModelPart | None:
    """For a result such as that of ``get_encoder()``, which would otherwise be copied into the caller."""
    if is_module(model) and is_module(result):
        for name, module in model.named_modules():
            if module is result:
                return ModelPart(tuple(name.split(".")) if name else ())
    return None


def is_cuda(device: Any) -> bool:
    return device is not None and device.type == "cuda"


def current_gpu() -> int | None:
    return sys.modules["torch.cuda"].current_device() if gpus.cuda_has_started() else None


@contextlib.contextmanager
def inference(gpu: int | None) -> Iterator[None]:
    """Each thread has its own current GPU, and a new one's is device 0, whichever the rank has chosen."""
    torch = sys.modules.get("torch")
    with (
        contextlib.nullcontext() if torch is None else torch.no_grad(),
        contextlib.nullcontext() if torch is None or gpu is None else torch.cuda.device(gpu),
    ):
        yield
