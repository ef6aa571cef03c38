"""What the DGL and PyG drop-ins share: torch's loader arguments, and tensors as arrays that kernels can gather."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from stoker.device.transfer import Transfer
from stoker.errors import warn
from stoker.graph import peers
from stoker.graph.arrays import Array
from stoker.graph.base import Build, GraphLoader
from stoker.graph.sampler import Sample

_WITHOUT_EFFECT = {"prefetch_factor": None, "multiprocessing_context": None, "worker_init_fn": None, "in_order": True}
"""They set up torch's worker processes, and here no code of the user's runs in a worker."""
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class DropIn(GraphLoader):
    pin_memory, pin_memory_device = False, ""  # For loaders that were pickled without them.

    def __init__(self, peer: str, batch_size: int, max_batch_bytes: Any, given: dict[str, Any], **own: Any) -> None:
        for name in ("sampler", "batch_sampler", "collate_fn"):
            if given.pop(name, None) is not None:
                raise peers.refusal(f"{name}= in this loader", f"{peer}'s own loader")
        vars(self).update({name: given.pop(name, default) for name, default in _WITHOUT_EFFECT.items()})
        given.pop("persistent_workers", None)
        self.pin_memory = given.pop("pin_memory", False)
        self.pin_memory_device = given.pop("pin_memory_device", "")
        # 0 is torch's default and the only value that the peers allow on a GPU, so it is seldom a choice.
        self.num_workers = given.pop("num_workers", 0)
        given = {"workers": self.num_workers or "auto", **given, "timeout": given.get("timeout") or None}
        self._draws_seed = own["seed"] is None
        own["seed"] = 0 if self._draws_seed else own["seed"]
        super().__init__(batch_size, max_batch_bytes, given, **own)

    @contextlib.contextmanager
    def enable_cpu_affinity(self, *_: Any, **__: Any) -> Iterator[None]:
        """Has no effect: there are no worker processes to keep apart from the trainer's threads."""
        yield


def stages(
    move: Transfer | None, prepare: Callable[[Sample], tuple[Any, Any]], build: Callable[..., Any]
) -> tuple[Transfer | None, Build]:
    """For ``build(sample, kept, more)``, or just ``build(sample)`` if nothing moves.

    ``prepare`` returns what to keep on the host, such as ids that the host would have to wait for if it read them back
    from the device, and more tensors to send with the sample.
    """
    if move is None:
        return None, build

    def send(sample: Sample) -> Any:
        kept, more = prepare(sample)
        return sample._replace(arrays=[]), kept, move.send((list(map(tensor_of, sample.arrays)), more))

    def receive(sent: Any) -> Any:
        sample, kept, on_its_way = sent
        tensors, more = move.receive(on_its_way)
        return sample._replace(arrays=tensors), kept, more

    return dataclasses.replace(move, send=send, receive=receive), lambda received: build(*received)


def warn_unless_on_host(device: torch.device) -> None:
    """``device`` is where the user's graph is."""
    if device.type != "cpu":
        warn(
            f"The graph is on {device}, but need not be: stoker samples from a host copy and sends only the batches "
            f'there. To free that memory, keep the graph and the seeds on the CPU, and pass device="{device}".'
        )


@contextlib.contextmanager
def torch_seeded(seed: int) -> Iterator[None]:
    """For the user's code, so that a resumed epoch draws the same. The trainer's CPU generator is put back."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield


def as_rows(tensor: Any) -> Array | None:
    """The tensor's own memory, or None if only torch can gather it."""
    plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
    if not plain or tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return None
    array: Array = tensor.view(_WORDS[tensor.element_size()]).numpy()  # NumPy lacks some of torch's dtypes.
    return array if array[:1].flags.c_contiguous else None


def tensor_of(array: Any, dtype: Any = None) -> Any:
    tensor = torch.from_numpy(array) if type(array) is np.ndarray else array
    return tensor if dtype is None or tensor.dtype is dtype else tensor.view(dtype)
