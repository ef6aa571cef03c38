"""Each private name of torch's that stoker uses. A failure here means that torch has changed it."""

import ast
import functools
import gc
import io
import os
import random
import re
import warnings
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

from stoker.common import torch_internals as internals
from stoker.common.patches import Patches
from stoker.engine.random import generators
from tests.support import run_script

aten = torch.ops.aten


def draws(_samples=None):
    return data.get_worker_info().seed, random.random(), np.random.rand(), torch.rand(()).item()


@pytest.fixture
def patches():
    with Patches() as patches:
        yield patches


def noting(seen, label):
    def around(plain, *args, **kwargs):
        seen.append(label)
        return plain(*args, **kwargs)

    return around


def private_names(source):
    """Attributes of objects other than ``self``, keywords, imports, and strings that hold a name or a dotted path."""
    words = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            words.append(ast.unparse(node) if ast.unparse(node).startswith("torch.") else node.attr)
        elif isinstance(node, ast.keyword):
            words.append(node.arg or "")
        elif isinstance(node, ast.Import):
            words += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            words += [f"{node.module}.{each.name}" for each in node.names]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.:]+", str(node.value)):
            words.append(str(node.value))
    return {word for word in words if re.search(r"(^|[.:])_[a-zA-Z]", word)}


@functools.cache
def torchs_names():
    loader = data.DataLoader(range(1))
    owners = (torch, torch.Tensor, torch.TypedStorage, torch.nn.Module(), loader, iter(loader))
    return {name for owner in owners for name in dir(owner)} | private_names(Path(internals.__file__).read_text())


def uses_of_torchs(source):
    """A name that the file gives to a member of its own is taken for that member."""
    theirs = torchs_names() - set(re.findall(r"(?:self\.|def )(_\w+)", source))
    return {word for word in private_names(source) if word.startswith("torch.") or word.lstrip(".") in theirs}


@pytest.mark.parametrize(
    "source",
    ["x._version", "torch._C.f()", "from torch.utils import _pytree", "getattr(x, '_base')", "f(_internal=True)"],
)
def test_the_search_for_private_names_finds_each_form(source):
    assert uses_of_torchs(source)


def test_no_other_file_uses_a_private_name_of_torchs():
    package = Path(internals.__file__).parents[1]
    namesakes = {"mapping/hf.py": {"_indices"}, "integrations/datasets.py": {"_indices"}}  # A Hugging Face dataset's.
    namesakes["vision/encoded.py"] = {"_size"}  # A Pillow image's.
    found = {
        name: words
        for path in package.rglob("*.py")
        if (name := str(path.relative_to(package))) != "common/torch_internals.py"
        and (words := uses_of_torchs(path.read_text()) - namesakes.get(name, set()))
    }
    assert not found


def test_torch_is_imported_only_when_a_name_is_needed(tmp_path):
    script = """
        import sys
        from stoker.common import torch_internals
        assert torch_internals.loaded_collate_map() == {} and not hasattr(torch_internals, "unknown")
        assert not {"torch", "numpy"} & set(sys.modules)
        """
    run_script(tmp_path, script)


def test_the_collate_map_is_the_one_that_default_collate_reads(monkeypatch):
    monkeypatch.setitem(internals.collate_map, complex, lambda batch, **_: "found")
    assert data.default_collate([1j]) == "found"
    assert internals.loaded_collate_map() is internals.collate_map


def test_the_stock_collates_are_the_maps_entries():
    assert internals.collate_map[torch.Tensor] is internals.stock_tensor_collate
    assert internals.collate_map[np.ndarray] is internals.stock_array_collate
    assert internals.collate_map[int] is internals.stock_int_collate


def test_collating_with_a_map_recurses_and_hands_arrays_to_the_tensor_entry():
    entries = {**internals.collate_map, torch.Tensor: lambda batch, **_: len(batch)}
    assert internals.collate_with_map([{"x": np.ones(1)}] * 3, collate_fn_map=entries) == {"x": 3}


def test_pinning_prefers_an_objects_own_method_and_keeps_containers():
    class Custom:
        def pin_memory(self):
            return "pinned"

    assert internals.pin_memory({"x": [Custom(), "text"]}, "cuda") == {"x": ["pinned", "text"]}


def test_seeds_and_worker_info_are_those_of_a_torch_worker(monkeypatch):
    _, theirs = data.DataLoader(range(2), num_workers=2, collate_fn=draws)
    monkeypatch.setattr(data._utils.worker, "_worker_info", None)
    with generators.globals_preserved():
        internals.seed_like_a_worker(theirs[0] - 1, 1)
        internals.set_worker_info(1, 2, theirs[0], "dataset")
        assert draws() == tuple(theirs)
    info = data.get_worker_info()
    assert (info.id, info.num_workers, info.dataset) == (1, 2, "dataset")


def test_the_shared_seed_is_one_draw():
    expected = torch.empty((), dtype=torch.int64).random_(generator=torch.Generator().manual_seed(1))
    assert internals.draw_shared_seed(torch.Generator().manual_seed(1), None) == expected


@pytest.mark.parametrize(("batch_size", "name"), [(2, "batch_sampler"), (None, "sampler")])
def test_the_index_sampler_is_the_outermost_one(batch_size, name):
    loader = data.DataLoader(range(4), batch_size)
    assert internals.index_sampler(loader) is getattr(loader, name)


def test_the_kept_iterator_is_where_torch_keeps_persistent_workers():
    loader = data.DataLoader(range(4), num_workers=1, persistent_workers=True)
    assert internals.kept_iterator(loader) is None
    first = iter(loader)
    assert internals.kept_iterator(loader) is first
    internals.keep_iterator(loader, None)
    assert iter(loader) is not first


def test_a_subclass_with_an_iterator_of_its_own_is_recognised():
    class Own(data.DataLoader):
        def _get_iterator(self):
            return iter(["own"])

    assert list(Own(range(2))) == ["own"]
    assert internals.has_own_iterator(Own(range(2)))
    assert not internals.has_own_iterator(data.DataLoader(range(2)))


def test_every_iterator_comes_from_the_factory(monkeypatch):
    monkeypatch.setattr(data.DataLoader, "_get_iterator", internals.iterator_factory(data.DataLoader))
    internals.replace_iterator_factory(lambda loader: iter(["replaced"]))
    assert list(data.DataLoader(range(2))) == ["replaced"]


def test_an_iterators_construction_restart_and_steps_are_wrapped(patches):
    seen = []
    internals.wrap_iterators(patches.wrap, **{name: noting(seen, name) for name in ("construct", "restart", "advance")})
    next(iter(data.DataLoader(range(1))))
    loader = data.DataLoader(range(1), num_workers=1, persistent_workers=True)
    iter(loader), next(iter(loader))
    assert seen == ["construct", "advance", "construct", "restart", "restart", "advance"]


def test_an_iterators_workers_are_known_and_can_be_shut_down():
    iterator = iter(data.DataLoader(range(2), num_workers=1, collate_fn=lambda _: os.getpid()))
    pid = next(iterator)
    assert internals.worker_pids(iterator) == [pid]
    iterator._shutdown_workers()  # The drop-in's iterator offers this method too.
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize("dataset", [[5], data.ChainDataset([])])
def test_each_batch_is_loaded_by_the_iterators_fetcher(patches, dataset):
    internals.wrap_fetchers(patches.wrap, lambda fetch, fetcher, indices: fetcher)
    iterator = iter(data.DataLoader(dataset))
    fetcher = internals.fetcher_of(iterator)
    assert (next(iterator), fetcher.dataset, fetcher.collate_fn) == (fetcher, dataset, data.default_collate)


def test_a_modules_attributes_are_in_its_registries():
    model = torch.nn.BatchNorm1d(1)
    model.inner = torch.nn.ReLU()
    names = {name for registry in internals.MODULE_REGISTRIES for name in vars(model)[registry]}
    assert {"weight", "running_mean", "inner"} <= names


def test_a_change_in_place_raises_the_version_and_a_view_is_recognised():
    tensor = torch.ones(2)
    assert internals.version_of(tensor) < internals.version_of(tensor.add_(1))
    assert (internals.is_view(tensor), internals.is_view(tensor[1:])) == (False, True)
    with torch.inference_mode():
        assert internals.version_of(torch.ones(2)) == 0


def test_a_sparse_tensors_parts_are_not_coalesced_and_its_storage_is_its_values():
    tensor = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True)
    values, indices = internals.parts_of(tensor)
    assert (values.tolist(), indices.tolist()) == ([1, 2], [[0, 0]])
    assert internals.storage_of(tensor).data_ptr() == values.data_ptr()


def test_a_storage_is_typed_and_untyped_without_a_warning(patches):
    patches.set(torch.storage, "_always_warn_typed_storage_removal", True)
    raw = torch.ones(2).untyped_storage()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert internals.untyped_storage(internals.typed_storage(raw, torch.float32)) is raw
    assert internals.untyped_storage(raw) is raw


@pytest.mark.parametrize(
    ("op", "name", "kind"),
    [
        (aten.add.Tensor, "add", internals.FRESH),
        (aten.add_.Tensor, "add_", internals.IN_PLACE),
        (aten.add.out, "add", internals.IN_PLACE),
        (aten.select.int, "select", internals.VIEW),
        (aten.reshape.default, "reshape", internals.MAYBE_VIEW),
        (aten._to_copy.default, "to", internals.FRESH),
        (aten._local_scalar_dense.default, "item", internals.FRESH),
        (aten._index_put_impl_.default, "index_put_", internals.IN_PLACE),
        (aten._foreach_copy_.default, "foreach_copy_", internals.FRESH),
        (aten._pack_padded_sequence.default, "pack_padded_sequence", internals.FRESH),
    ],
)
def test_an_operator_is_classified_by_its_schema(op, name, kind):
    assert internals.classify(op)[:2] == (name, kind)


def test_a_storage_object_lives_exactly_as_long_as_its_memory():
    view = torch.ones(8)[2:].detach()
    storage = weakref.ref(internals.storage_of(view))
    gc.collect()
    assert storage() is internals.storage_of(view[1:])
    del view
    assert storage() is None


def test_the_default_device_and_a_backward_pass_are_seen():
    seen, leaf = [], torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: seen.append(internals.in_backward()))
    (2 * leaf).backward()
    with torch.device("meta"):
        assert internals.default_device() == torch.device("meta")
    assert (seen, internals.in_backward(), internals.default_device()) == ([True], False, None)


def test_a_dispatch_mode_leaves_the_stack_from_any_place_and_imports_no_compiler(tmp_path):
    script = """
        import sys, torch
        from stoker.common import torch_internals

        class Counting(torch_internals.dispatch_mode()):
            count = 0
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                self.count += 1
                return op(*args, **(kwargs or {}))

        lower, upper = Counting(), Counting()
        lower.push(), upper.push(), torch.empty(1), lower.pop(), torch.empty(1)
        assert (lower.is_pushed(), upper.is_pushed(), lower.count, upper.count) == (False, True, 1, 2)
        upper.pop()
        assert torch_internals.COMPILER not in sys.modules
        """
    run_script(tmp_path, script)


def test_a_function_mode_is_switched_beneath_the_scripts_own():
    class Answering(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return "answered" if function is torch.ones else function(*args, **(kwargs or {}))

    mode = Answering()
    with torch.device("cpu"):
        internals.switch_function_mode(mode, True)
    try:
        assert isinstance(torch.ones(1), str)
    finally:
        internals.switch_function_mode(mode, False)
    assert torch.ones(1).item() == 1


def test_compiled_code_can_be_run_eagerly(patches):
    internals.run_eagerly(patches)
    assert torch.compile(lambda: torch.compiler.is_compiling(), backend="eager")() is False


def test_pretending_cuda_replaces_only_names_that_torch_has():
    class Checking(Patches):
        def set(self, owner, name, value):
            assert hasattr(owner, name) or owner is torch.cuda.memory, name
            super().set(owner, name, value)

        def wrap(self, owner, name, around):
            assert super().wrap(owner, name, around), name

    seen = []
    with Checking() as patches:
        internals.pretend_cuda(patches, noting(seen, "parsed"), lambda tensor: tensor.device)
        assert internals.parse_to("meta", torch.half)[:3] == (torch.device("meta"), torch.half, False)
        torch.nn.ReLU().to("cpu")
    assert seen == ["parsed"] * 2


def test_a_wrapped_builtin_is_called_by_functional_and_known_to_torchscript(patches):
    seen = []
    internals.wrap_builtin(patches, "dropout", noting(seen, "called"), functional=True)
    torch.nn.functional.dropout(torch.ones(1))
    assert (seen, torch.jit._builtins._find_builtin(torch.dropout)) == (["called"], "aten::dropout")


def test_a_method_can_be_allowed_on_a_lazy_parameter(patches):
    parameter = torch.nn.UninitializedParameter()
    with pytest.raises(ValueError, match="uninitialized"):
        parameter.numel()
    internals.allow_on_lazy_parameters(patches, [torch.Tensor.numel])
    assert parameter.numel() == 0


def test_a_storage_kind_is_asked_first_until_it_is_taken_back():
    seen, file = [], io.BytesIO()
    with Patches() as patches:
        internals.add_storage_kind(patches, lambda storage: "ours", lambda storage, tag: seen.append(tag) or storage)
        torch.save(torch.ones(1), file)
        torch.load(io.BytesIO(file.getvalue()))
    assert seen == ["ours"]
    with pytest.raises(RuntimeError, match="ours"):
        torch.load(io.BytesIO(file.getvalue()))
