"""Make torch's tensors and factories accept and report the pretended GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

import torch

from stoker.common import torch_internals
from stoker.common.patches import Patches
from stoker.common.torch_internals import TensorBase, storage_of
from stoker.explain.memory.ledger import DEVICE, HOST
from stoker.explain.memory.pretend.ops import CPU, CUDA, PretendOps

_FACTORIES = """arange bartlett_window blackman_window empty empty_permuted empty_strided eye full hamming_window
hann_window kaiser_window linspace logspace ones rand randint randn randperm range scalar_tensor tril_indices
triu_indices zeros""".split()  # noqa: SIM905
_FOLLOWERS = ("empty_like", "full_like", "ones_like", "rand_like", "randint_like", "randn_like", "zeros_like", "normal")
_FROM_DATA = ("tensor", "as_tensor", "asarray", "sparse_coo_tensor", "sparse_csr_tensor", "sparse_csc_tensor")
_METHODS = ("new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros")
_LEGACY = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
_PINNED = "_stoker_pinned"

_Call = Callable[..., Any]


def as_device(value: Any) -> torch.device:
    device = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    if device.type == "cuda" and device.index:
        raise RuntimeError(f"CUDA error: invalid device ordinal. Only cuda:0 is pretended, not {device}.")
    return device


def install(ops: PretendOps, patches: Patches) -> None:
    tensors, tensor = _Tensors(ops), torch.Tensor
    torch_internals.pretend_cuda(patches, _with_named_device, tensors.device)
    for names, around in ((_FACTORIES, tensors.make), (_FOLLOWERS, tensors.follow), (_FROM_DATA, tensors.from_data)):
        for name in names:
            torch_internals.wrap_builtin(patches, name, around)
    for name in _METHODS:
        patches.wrap(tensor, name, tensors.follow)
    methods = ("to", "cuda", "cpu", "type", "type_as", "new", "new_tensor", "tolist", "pin_memory")
    wrappers = [patches.wrap(tensor, name, tensors.unless_placing(getattr(tensors, name))) for name in methods]
    torch_internals.allow_on_lazy_parameters(patches, wrappers)
    patches.set(tensor, "device", property(tensors.device))
    patches.set(tensor, "is_cuda", property(ops.on_device))
    patches.set(tensor, "is_cpu", property(lambda each: tensors.device(each).type == "cpu"))
    patches.set(tensor, "get_device", lambda each: 0 if ops.on_device(each) else -1)
    patches.set(tensor, "is_pinned", lambda each, device=None: hasattr(storage_of(each), _PINNED))
    patches.set(tensor, "record_stream", lambda each, stream: None)
    patches.wrap(torch.UntypedStorage, "clone", tensors.clone_storage)
    torch_internals.add_storage_kind(patches, tensors.tag_storage, tensors.restore_storage)
    torch_internals.wrap_builtin(patches, "dropout", tensors.dropout, functional=True)
    patches.wrap(torch, "set_default_tensor_type", _set_default_type)
    patches.callback(_default_to_host)
    for name in _LEGACY:
        patches.set(torch.cuda, f"{name}Tensor", _legacy_type(getattr(torch, f"{name}Tensor")))


def _with_named_device(function: _Call, *args: Any, **kwargs: Any) -> Any:
    """A bare number means a device of the accelerator, which a build without one cannot tell."""
    if args and type(args[0]) is int:
        args = (as_device(args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = as_device(kwargs["device"])
    return function(*args, **kwargs)


def _type_named(kind: Any) -> Any:
    return functools.reduce(getattr, kind.split(".")[1:], torch) if isinstance(kind, str) else kind


def _set_default_type(set_type: _Call, t: Any) -> None:
    if getattr(kind := _type_named(t), "is_cuda", False) is True:
        torch.set_default_dtype(kind.dtype)
        torch.set_default_device(CUDA)
        return
    set_type(t)
    _default_to_host()


def _default_to_host() -> None:
    if (device := torch_internals.default_device()) is not None and device.type == "cuda":
        torch.set_default_device(None)


def _legacy_type(host_type: Any) -> type:
    class Legacy(type):
        def __call__(cls, *args: Any, device: Any = None) -> Any:
            sized = args and all(isinstance(each, (int, torch.Size)) for each in args)
            return torch.empty(*args, dtype=host_type.dtype, device=CUDA) if sized else host_type(*args).cuda()

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, host_type) and value.is_cuda

    return Legacy(host_type.__name__, (), {"dtype": host_type.dtype, "is_cuda": True})


class _Transfer(torch.autograd.Function):
    """Gradients cross back."""

    @staticmethod
    def forward(context: Any, tensor: Any, copy: _Call) -> Any:
        context.origin = tensor.device, tensor.dtype
        return copy()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient.to(*context.origin), None


class _Tensors:
    def __init__(self, ops: PretendOps) -> None:
        self._ops, self._ledger = ops, ops.ledger

    def unless_placing(self, around: _Call) -> _Call:
        """A tensor subclass or a function mode calls the method again, with the arguments that we gave it."""
        intent = self._ops.intent
        return lambda method, *args, **kwargs: (
            around(method, *args, **kwargs) if intent.target is None else method(*args, **kwargs)
        )

    def device(self, tensor: Any) -> Any:
        return CUDA if self._ops.on_device(tensor) else TensorBase.device.__get__(tensor)

    def make(self, factory: _Call, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") is None and kwargs.get("out") is None:
            kwargs["device"] = torch_internals.default_device() or CPU
        return self.follow(factory, *args, **kwargs)

    def follow(self, factory: _Call, *args: Any, **kwargs: Any) -> Any:
        pinned = kwargs.pop("pin_memory", False)
        device = None if kwargs.get("device") is None else as_device(kwargs["device"])
        if device is None or device.type not in ("cpu", "cuda"):
            result = factory(*args, **kwargs)
        else:
            place = DEVICE if device.type == "cuda" else HOST
            result = self._ops.placed(place, factory, *args, **{**kwargs, "device": CPU})
        return _pin(result) if pinned else result

    def from_data(self, factory: _Call, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        """The data is put together on the host and then copied, as in CUDA."""
        pinned = kwargs.pop("pin_memory", False)
        if device is None:
            device = torch_internals.default_device()
        if device is None or as_device(device).type not in ("cpu", "cuda"):
            result = factory(*args, **kwargs) if device is None else factory(*args, device=device, **kwargs)
        else:
            learns = kwargs.pop("requires_grad", False)
            result = factory(*args, device=CPU, **kwargs).to(device)
            result = result.requires_grad_() if learns else result
        return _pin(result) if pinned else result

    def to(self, method: _Call, tensor: Any, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
        if "other" in kwargs:
            args = (kwargs.pop("other"), *args)
        if len(args) > 1 and type(args[-1]) is type(args[-2]) is bool:
            args, copy = args[:-1], args[-1]
        device, dtype, non_blocking, layout = torch_internals.parse_to(*args, **kwargs)
        if args and isinstance(args[0], torch.Tensor):
            device = args[0].device
        elif not args and "device" not in kwargs:
            device = None
        here = DEVICE if self._ops.on_device(tensor) else HOST
        place = here if device is None else DEVICE if as_device(device).type == "cuda" else HOST
        options = {"dtype": dtype, "non_blocking": non_blocking, "memory_format": layout or torch.preserve_format}
        options.update(device=CPU if place == DEVICE else device, copy=copy or place != here)
        move = functools.partial(self._ops.placed, place, method, tensor, **options)
        if place != here and torch.is_grad_enabled() and tensor.requires_grad:
            return cast(Any, _Transfer).apply(tensor, move)
        return move()

    def cuda(self, method: _Call, tensor: Any, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        device = CUDA if device is None else device
        return self.to(TensorBase.to, tensor, device, non_blocking=non_blocking, **kwargs)

    def cpu(self, method: _Call, tensor: Any, **kwargs: Any) -> Any:
        return self.to(TensorBase.to, tensor, CPU, **kwargs)

    def type_as(self, method: _Call, tensor: Any, other: Any) -> Any:
        return self.to(TensorBase.to, tensor, other)

    def type(self, method: _Call, tensor: Any, dtype: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        if dtype is None:
            name = self._ops.placed(HOST, method, tensor)
            return name.replace("torch.", "torch.cuda.") if self._ops.on_device(tensor) else name
        if isinstance(dtype, torch.dtype):
            return tensor.to(dtype, non_blocking=non_blocking, **kwargs)
        dtype = _type_named(dtype)
        if dtype is torch.Tensor:
            return tensor.to(CPU, torch.get_default_dtype())
        return tensor.to(CUDA if dtype.is_cuda else CPU, dtype.dtype, non_blocking=non_blocking, **kwargs)

    def new(self, method: _Call, tensor: Any, *args: Any, device: Any = None) -> Any:
        place = DEVICE if self._ops.on_device(tensor) else HOST
        return self._ops.placed(place, method, tensor, *args).to(tensor.device)

    def new_tensor(self, method: _Call, tensor: Any, data: Any, dtype: Any = None, **kwargs: Any) -> Any:
        device = kwargs.pop("device", None)
        return torch.tensor(
            data, dtype=dtype or tensor.dtype, device=tensor.device if device is None else device, **kwargs
        )

    def tolist(self, method: _Call, tensor: Any) -> Any:
        if self._ops.on_device(tensor):
            self._ledger.copy(HOST, tensor.nbytes, tensor.dtype, tensor.shape, self._ops.block_of(tensor))
        return self._ops.placed(HOST, method, tensor)

    def pin_memory(self, method: _Call, tensor: Any, device: Any = None) -> Any:
        return tensor if tensor.is_pinned() else _pin(tensor.clone())

    def dropout(self, dropout: _Call, input: Any, p: float, train: bool) -> Any:
        """CUDA's kernel keeps a byte of mask for each element, where the CPU's keeps a whole element."""
        fused = train and self._ops.on_device(input) and 0 < p < 1 and input.numel()
        return torch.native_dropout(input, p, train)[0] if fused else dropout(input, p, train)

    def clone_storage(self, clone: _Call, storage: Any) -> Any:
        """``copy.deepcopy`` comes this way."""
        block = self._ledger.find(storage)
        if block is None or block.place == HOST:
            return clone(storage)
        copy = type(storage)(storage.nbytes())
        self._ledger.add(copy, block.size, DEVICE, block.dtype, block.shape)
        return copy.copy_(storage)

    def tag_storage(self, storage: Any) -> str | None:
        """``torch.save`` copies to the host. The file says "cpu", so that it loads on this machine too."""
        if (block := self._ledger.find(storage)) is not None and block.place == DEVICE:
            self._ledger.copy(HOST, block.size, block.dtype, block.shape, block)
        return None

    def restore_storage(self, storage: Any, location: str) -> Any:
        if not location.startswith("cuda"):
            return None
        block = self._ledger.add(storage, storage.nbytes(), DEVICE, "saved tensor", None)
        self._ledger.copy(DEVICE, block.size, block.dtype, None, block)
        return storage


def _pin(tensor: Any) -> Any:
    setattr(storage_of(tensor), _PINNED, True)
    return tensor
