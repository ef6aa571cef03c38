import gc
import weakref

import pytest
import torch

from stoker.explain.memory import torch_internals as internals

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("op", "name", "kind"),
    [
        (aten.add.Tensor, "add", internals.FRESH),
        (aten.add_.Tensor, "add_", internals.IN_PLACE),
        (aten.add.out, "add", internals.IN_PLACE),
        (aten.select.int, "select", internals.VIEW),
        (aten.reshape.default, "reshape", internals.MAYBE_VIEW),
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
