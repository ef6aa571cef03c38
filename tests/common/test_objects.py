from collections import deque

import pytest

from stoker.common.objects import attributes_of, container_type, items_of


def refuse(*arguments):
    raise RuntimeError("the user's code was run")


@pytest.mark.parametrize("base", [dict, list, tuple, deque])
def test_a_container_is_read_from_either_end_without_its_own_methods(base):
    methods = dict.fromkeys(("__iter__", "__len__", "__getitem__", "__reversed__", "items"), refuse)
    container = type("Own", (base,), methods)(dict(enumerate("abc")) if base is dict else "abc")
    assert container_type(container) is base
    assert items_of(container, 2) == [(0, "a"), (1, "b")]
    assert items_of(container, 2, last=True) == [(2, "c"), (1, "b")]


def test_attributes_are_read_without_getattr_and_a_proxy_has_none():
    holder = type("Holder", (), {"__getattribute__": refuse})()
    holder.rows = 3
    assert attributes_of(holder) == {"rows": 3}
    assert attributes_of(type("Proxy", (), {"__dict__": property(refuse)})()) == attributes_of(5) == {}
