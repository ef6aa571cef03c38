"""Every private name of torch that stoker uses. torch is imported only once one of them is needed."""

from __future__ import annotations

import functools
import pkgutil
import random
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stoker.common.patches import Patches

Wrap = Callable[[Any, str, Callable[..., Any]], Any]
"""``Patches.wrap``, or a function like it."""

_COLLATE, _LOADER = "torch.utils.data._utils.collate", "torch.utils.data.dataloader"
PLUMBING = ("torch.nn.modules.module", "torch.utils.data._utils.fetch")
"""The modules whose frames only pass a call on."""

collate_map: dict[Any, Callable[..., Any]]
collate_with_map: Callable[..., Any]
stock_tensor_collate: Callable[..., Any]
stock_array_collate: Callable[..., Any]
stock_int_collate: Callable[..., Any]
TensorBase: Any
_ALIASES = {
    "collate_map": f"{_COLLATE}:default_collate_fn_map",
    "collate_with_map": f"{_COLLATE}:collate",
    "stock_tensor_collate": f"{_COLLATE}:collate_tensor_fn",
    "stock_array_collate": f"{_COLLATE}:collate_numpy_array_fn",
    "stock_int_collate": f"{_COLLATE}:collate_int_fn",
    "TensorBase": "torch._C:TensorBase",
}
_find = functools.cache(pkgutil.resolve_name)

if not TYPE_CHECKING:  # Or a type checker would accept any name here.

    def __getattr__(name: str) -> Any:
        if name not in _ALIASES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, _find(_ALIASES[name]))


# Data loading


def loaded_collate_map() -> dict[Any, Callable[..., Any]]:
    """Empty if torch has not been imported."""
    return _find(_ALIASES["collate_map"]) if _COLLATE in sys.modules else {}


def pin_memory(batch: Any, device: str) -> Any:
    return _find("torch.utils.data._utils.pin_memory").pin_memory(batch, device)


def seed_like_a_worker(base_seed: int, worker: int) -> None:
    random.seed(base_seed + worker)
    _find("torch").default_generator.manual_seed(base_seed + worker)
    _find("numpy.random").seed(_find("torch.utils.data._utils.worker")._generate_state(base_seed, worker))


def set_worker_info(worker: int, workers: int, seed: int, dataset: Any) -> None:
    module = _find("torch.utils.data._utils.worker")
    module._worker_info = module.WorkerInfo(id=worker, num_workers=workers, seed=seed, dataset=dataset)


def draw_shared_seed(generator: Any, group: Any) -> int:
    return int(_find(_LOADER)._share_dist_seed(generator, group))


def index_sampler(loader: Any) -> Any:
    return loader._index_sampler


def length_told(loader: Any) -> int | None:
    """What an iterable dataset's ``__len__`` said, if ``len(loader)`` has been called."""
    return getattr(loader, "_IterableDataset_len_called", None)


def kept_iterator(loader: Any) -> Any:
    """Where torch keeps persistent workers. Lightning clears it to end them."""
    return loader._iterator


def keep_iterator(loader: Any, iterator: Any) -> None:
    loader._iterator = iterator


def iterator_factory(owner: Any) -> Any:
    return owner._get_iterator


def replace_iterator_factory(factory: Any) -> None:
    _find(_LOADER).DataLoader._get_iterator = factory


def has_own_iterator(loader: Any) -> bool:
    return type(loader)._get_iterator is not _find(_LOADER).DataLoader._get_iterator


def wrap_iterators(wrap: Wrap, *, construct: Any, restart: Any, advance: Any) -> None:
    """Each argument stands in for that method of torch's own iterators."""
    module = _find(_LOADER)
    wrap(module._SingleProcessDataLoaderIter, "__init__", construct)
    wrap(module._MultiProcessingDataLoaderIter, "__init__", construct)
    wrap(module._MultiProcessingDataLoaderIter, "_reset", restart)
    wrap(module._BaseDataLoaderIter, "__next__", advance)


def worker_pids(iterator: Any) -> list[int]:
    """Of the workers that one of torch's own iterators has started."""
    return [each.pid for each in getattr(iterator, "_workers", ())]


def fetcher_of(iterator: Any) -> Any:
    """What loads and collates the batches of an iterator without workers."""
    return iterator._dataset_fetcher


def wrap_fetchers(wrap: Wrap, around: Callable[..., Any]) -> None:
    """``around(fetch, fetcher, indices)`` stands in for loading and collating one batch of any ``DataLoader``."""
    module = _find("torch.utils.data._utils.fetch")
    for fetcher in (module._MapDatasetFetcher, module._IterableDatasetFetcher):
        wrap(fetcher, "fetch", around)


# Tensors and storages

MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
"""The dicts whose entries an ``nn.Module`` shows as its attributes."""


def version_of(tensor: Any) -> int:
    """How often it has been changed in place. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: Any) -> bool:
    return tensor._base is not None


def parts_of(tensor: Any) -> list[Any]:
    """The dense tensors that hold a tensor's memory, its values first. Entries need not be coalesced."""
    torch = _find("torch")
    if tensor.layout is torch.sparse_coo:
        return [tensor._values(), tensor._indices()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    return [tensor]


def storage_of(tensor: Any) -> Any:
    """torch keeps this object for as long as the memory lives. A sparse tensor is known by its values."""
    storage = _find("torch._C:TensorBase.untyped_storage")
    try:
        return storage(tensor)
    except (RuntimeError, ValueError, TypeError):
        with _find("torch._C").DisableTorchFunction(), _find("torch._C")._DisableTorchDispatch():
            try:
                return storage(parts_of(tensor)[0])
            except (RuntimeError, TypeError):
                return None


def untyped_storage(storage: Any) -> Any:
    """Like the next function, it avoids the warning that typed storages are deprecated."""
    return getattr(storage, "_untyped_storage", storage)


def typed_storage(untyped: Any, dtype: Any) -> Any:
    return _find("torch").TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


# Operators and modes

COMPILER = "torch._dynamo"
VIEW, MAYBE_VIEW, IN_PLACE, FRESH = range(4)
_OPERATOR_NAMES = {
    "_to_copy": "to",
    "_local_scalar_dense": "item",
    "_index_put_impl_": "index_put_",
    "_foreach_copy_": "foreach_copy_",
    "_pack_padded_sequence": "pack_padded_sequence",
}


def classify(op: Any) -> tuple[str, int, Callable[..., Any]]:
    """An operator's public name, what it does to memory, and the quickest way to call it."""
    schema = getattr(op, "_schema", None)
    if schema is None or not hasattr(op, "_op"):
        return "", FRESH, op
    name, aliases = schema.name.partition("::")[2], [each.alias_info for each in schema.returns]
    name = _OPERATOR_NAMES.get(name, name)
    if not aliases or aliases[0] is None:
        return name, FRESH, op._op
    if aliases[0].is_write:
        return name, IN_PLACE, op._op
    # In inference mode, operators such as reshape and to arrive whole, and may copy.
    composite = op.has_kernel_for_dispatch_key(_find("torch._C").DispatchKey.CompositeImplicitAutograd)
    return name, MAYBE_VIEW if composite else VIEW, op._op


def dispatch_mode() -> Any:
    """A base class for modes that see every operator. Unlike ``with``, its methods may be called in any order."""
    core = _find("torch._C")

    class DispatchMode(_find("torch.utils._python_dispatch").TorchDispatchMode):  # type: ignore[misc]
        supports_higher_order_operators = True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Its guard would import the compiler, and cost more than our handler does.

        def push(self) -> None:
            core._push_on_torch_dispatch_stack(self)

        def is_pushed(self) -> bool:
            return any(core._get_dispatch_stack_at(place) is self for place in range(core._len_torch_dispatch_stack()))

        def pop(self) -> None:
            """From this thread's stack, wherever on it."""
            modes = [core._pop_torch_dispatch_stack(None) for _ in range(core._len_torch_dispatch_stack())]
            for mode in reversed(modes):
                if mode is not self:
                    core._push_on_torch_dispatch_stack(mode)

    return DispatchMode


def in_backward() -> bool:
    return bool(_find("torch._C")._current_graph_task_id() != -1)


def default_device() -> Any:
    """That of ``torch.set_default_device`` or ``with torch.device(...)``, or None."""
    core = _find("torch._C")
    for place in reversed(range(core._len_torch_function_stack())):
        if isinstance(mode := core._get_function_stack_at(place), _find("torch.utils._device").DeviceContext):
            return core.device(mode.device)
    return None


def switch_function_mode(mode: Any, on: bool) -> None:
    """It goes below the script's modes, which pop the top when they end, and above ``set_default_device``'s."""
    core = _find("torch._C")
    modes = [core._pop_torch_function_stack() for _ in range(core._len_torch_function_stack())]
    modes = [each for each in reversed(modes) if each is not mode]
    if on:
        default = getattr(_find("torch")._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        modes.insert(default in modes, mode)
    for each in modes:
        core._push_on_torch_function_stack(each)


def run_eagerly(patches: Patches) -> None:
    """Turn ``torch.compile`` off: compiled code cannot be followed operator by operator."""
    frames = _find(f"{COMPILER}.eval_frame")
    patches.callback(frames._set_stance, frames._set_stance(frames.DynamoStance("force_eager")))


# CUDA in workers


def forget_gpus() -> None:
    """A fork answers from what its parent has counted. The public functions, however imported, all ask these."""
    torch = _find("torch")
    if hasattr(torch._C, "_cuda_getDeviceCount"):  # By this name torch tells whether it was built with CUDA.
        torch._C._cuda_getDeviceCount = lambda: 0
        torch.cuda._cached_device_count, torch.cuda._initialized = 0, False


def when_cuda_starts(call: Callable[[], None]) -> None:
    """On the thread that first uses CUDA, before that use goes on."""
    _find("torch").cuda._lazy_call(call)


# A pretended GPU


def parse_to(*args: Any, **kwargs: Any) -> Any:
    """The device, dtype, ``non_blocking`` and memory format among the arguments of ``to``."""
    return _find("torch._C")._nn._parse_to(*args, **kwargs)


def pretend_cuda(patches: Patches, around_parse_to: Callable[..., Any], device_of: Callable[[Any], Any]) -> None:
    """Make torch's own code see the GPU, where it does not ask through a public name. Call it before other patches."""
    torch = _find("torch")

    def regroup(group: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return {(device_of(found[0][0][0]), dtype): found for (_, dtype), found in group(*args, **kwargs).items()}

    def on_cpu(value: Any) -> Any:
        return torch.device("cpu") if type(value) is torch.device and value.type == "cuda" else value

    def fake_on_cpu(new: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """``torch.export`` traces with fake tensors, and autograd aborts the process on one that claims CUDA."""
        return new(*map(on_cpu, args), **{name: on_cpu(value) for name, value in kwargs.items()})

    _find("torch.utils._device")._device_constructors()  # It caches the functions by identity: it needs the real ones.
    patches.wrap(torch._C._nn, "_parse_to", around_parse_to)
    patches.wrap(torch._C, "_group_tensors_by_device_and_dtype", regroup)
    patches.wrap(_find("torch._subclasses.fake_tensor").FakeTensor, "__new__", fake_on_cpu)
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
        patches.set(module, "_lazy_init", lambda: None)
        patches.set(module, "_lazy_call", lambda *args, **kwargs: None)
    patches.set(torch.cuda, "_exchange_device", lambda index: 0)
    patches.set(torch.cuda, "_maybe_exchange_device", lambda index: 0)
    for name in ("_set_sdp_use_flash", "_set_sdp_use_math"):  # The CPU's only kernels: a script may turn off neither.
        patches.set(torch._C, name, lambda enabled: None)


def wrap_builtin(patches: Patches, name: str, around: Callable[..., Any], *, functional: bool = False) -> None:
    """Wrap ``torch.<name>`` and, with ``functional``, its twin that ``nn.functional`` calls."""
    torch = _find("torch")
    table = torch.jit._builtins._get_builtin_table()  # TorchScript knows its built-in functions by identity.
    for module in (torch, torch._VF) if functional else (torch,):
        key = id(patches.wrap(module, name, around))
        table[key] = f"aten::{name}"
        patches.callback(table.pop, key)


def allow_on_lazy_parameters(patches: Patches, methods: list[Any]) -> None:
    mixin = _find("torch").nn.parameter.UninitializedTensorMixin
    patches.set(mixin, "_allowed_methods", [*mixin._allowed_methods, *methods])


def add_storage_kind(patches: Patches, tag: Callable[[Any], Any], restore: Callable[[Any, str], Any]) -> None:
    serialization = _find("torch.serialization")
    serialization.register_package(0, tag, restore)
    patches.callback(serialization._package_registry.remove, (0, tag, restore))


def has_hooks(module: Any) -> bool:
    """Whether calling it runs more than ``forward``."""
    fields, everywhere = vars(module), sys.modules["torch.nn.modules.module"]
    if "_forward_hooks" not in fields:
        return False
    own = fields["_forward_hooks"] or fields["_forward_pre_hooks"]
    return bool(own or everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks)


def holds_tensors(module: Any) -> bool:
    """Whether it has parameters or buffers of its own, which are not among its ``vars``."""
    return bool(vars(module).get("_parameters") or vars(module).get("_buffers"))
