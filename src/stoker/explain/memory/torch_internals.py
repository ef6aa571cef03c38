"""Every private name of torch that explaining needs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _device, _python_dispatch
from torch.utils.data._utils import fetch

from stoker.explain.memory.patches import Patches

_C: Any = torch._C
TensorBase = _C.TensorBase
VIEW, MAYBE_VIEW, IN_PLACE, FRESH = range(4)
_storage = TensorBase.untyped_storage


class DispatchMode(_python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Its guard would import the compiler, and cost more than our handler does.

    def push(self) -> None:  # type: ignore[override]
        _C._push_on_torch_dispatch_stack(self)

    def is_pushed(self) -> bool:
        return any(_C._get_dispatch_stack_at(place) is self for place in range(_C._len_torch_dispatch_stack()))

    def pop(self) -> None:
        """From this thread's stack, wherever on it."""
        modes = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
        for mode in reversed(modes):
            if mode is not self:
                _C._push_on_torch_dispatch_stack(mode)


def classify(op: Any) -> tuple[str, int, Callable[..., Any]]:
    """An operator's name, what it does to memory, and the quickest way to call it."""
    schema = getattr(op, "_schema", None)
    if schema is None or not hasattr(op, "_op"):
        return "", FRESH, op
    name, aliases = schema.name.partition("::")[2], [each.alias_info for each in schema.returns]
    if not aliases or aliases[0] is None:
        return name, FRESH, op._op
    if aliases[0].is_write:
        return name, IN_PLACE, op._op
    # In inference mode, operators such as reshape and to arrive whole, and may copy.
    composite = op.has_kernel_for_dispatch_key(_C.DispatchKey.CompositeImplicitAutograd)
    return name, MAYBE_VIEW if composite else VIEW, op._op


def storage_of(tensor: Any) -> Any:
    """torch keeps this object for as long as the memory lives. A sparse tensor is known by its values."""
    try:
        return _storage(tensor)
    except (RuntimeError, ValueError, TypeError):
        with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
            try:
                return _storage(parts_of(tensor)[0])
            except (RuntimeError, TypeError):
                return None


def shape_of(tensor: Any) -> Any:
    """A nested tensor has none, and ``nn.TransformerEncoder`` makes one whenever it evaluates padded input."""
    try:
        return tensor.shape
    except RuntimeError:
        return None


def parts_of(tensor: Any) -> list[Any]:
    """The dense tensors that hold a tensor's memory."""
    if tensor.layout is torch.sparse_coo:
        return [tensor._values(), tensor._indices()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    return [tensor]


def wrap_fetchers(patches: Patches, around: Callable[..., Any]) -> None:
    """What loads and collates one batch of a ``DataLoader``."""
    for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
        patches.wrap(fetcher, "fetch", around)


def is_view(tensor: Any) -> bool:
    return tensor._base is not None


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def default_device() -> torch.device | None:
    """That of ``torch.set_default_device`` or ``with torch.device(...)``."""
    for place in reversed(range(_C._len_torch_function_stack())):
        if isinstance(mode := _C._get_function_stack_at(place), _device.DeviceContext):
            return torch.device(mode.device)
    return None


def switch_function_mode(mode: Any, on: bool) -> None:
    """It goes below the script's modes, which pop the top when they end, and above ``set_default_device``'s."""
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    modes = [each for each in reversed(modes) if each is not mode]
    if on:
        default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        modes.insert(default in modes, mode)
    for each in modes:
        _C._push_on_torch_function_stack(each)


def run_eagerly(patches: Patches) -> None:
    """Compiled code cannot be followed operator by operator."""
    from torch._dynamo import eval_frame

    patches.callback(eval_frame._set_stance, eval_frame._set_stance(eval_frame.DynamoStance("force_eager")))


def parse_to(*args: Any, **kwargs: Any) -> tuple[Any, Any, bool, Any]:
    """The device, dtype, ``non_blocking`` and memory format among the arguments of ``to``."""
    return _parse_to(*args, **kwargs)  # type: ignore[no-any-return]


_parse_to = _C._nn._parse_to


def prepare_to_wrap(patches: Patches, number_devices: Callable[..., Any], device_of: Callable[[Any], Any]) -> None:
    """Make torch's own code see a pretended GPU, where it does not ask through a public name."""
    _device._device_constructors()  # It caches the functions by identity, and must see the real ones.
    patches.wrap(_C._nn, "_parse_to", number_devices)
    patches.wrap(_C, "_group_tensors_by_device_and_dtype", functools.partial(_regroup, device_of))
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
        patches.set(module, "_lazy_init", lambda: None)
        patches.set(module, "_lazy_call", lambda *args, **kwargs: None)
    patches.set(torch.cuda, "_exchange_device", lambda index: 0)
    patches.set(torch.cuda, "_maybe_exchange_device", lambda index: 0)
    for kernel in ("flash", "math"):  # The CPU has only these two, so a script's choice could leave it none.
        patches.set(_C, f"_set_sdp_use_{kernel}", lambda enabled: None)
    patches.wrap(FakeTensor, "__new__", _fake_on_cpu)


def _fake_on_cpu(new: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """``torch.export`` traces with fake tensors, and autograd aborts the process on one that claims to be CUDA's."""

    def moved(value: Any) -> Any:
        return torch.device("cpu") if type(value) is torch.device and value.type == "cuda" else value

    return new(*map(moved, args), **{name: moved(value) for name, value in kwargs.items()})


def wrap_dropout(patches: Patches, around: Callable[..., Any]) -> None:
    for module in (torch, torch._VF):
        keep_scriptable(patches, patches.wrap(module, "dropout", around), "dropout")


def _regroup(device_of: Callable[[Any], Any], group: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    groups = group(*args, **kwargs)
    return {(device_of(found[0][0][0]), dtype): found for (_, dtype), found in groups.items()}


def keep_scriptable(patches: Patches, wrapper: Any, name: str) -> None:
    """TorchScript knows its built-in functions by identity."""
    table = torch.jit._builtins._get_builtin_table()  # type: ignore[no-untyped-call]
    table[id(wrapper)] = f"aten::{name}"
    patches.callback(table.pop, id(wrapper))


def allow_on_lazy_parameters(patches: Patches, methods: list[Any]) -> None:
    mixin = torch.nn.parameter.UninitializedTensorMixin  # type: ignore[attr-defined]
    patches.set(mixin, "_allowed_methods", [*mixin._allowed_methods, *methods])


def add_storage_kind(patches: Patches, tag: Callable[[Any], Any], restore: Callable[[Any, str], Any]) -> None:
    registry = torch.serialization._package_registry
    torch.serialization.register_package(0, tag, restore)
    patches.callback(registry.remove, (0, tag, restore))
