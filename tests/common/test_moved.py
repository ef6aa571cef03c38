import importlib
import pickle
import pkgutil

import pytest

from stoker.common import moved
from stoker.engine.objects import code
from stoker.sources import Table
from tests.support import run_script


@pytest.mark.parametrize(("old", "new"), moved.MOVED.items())
def test_a_pickle_and_a_map_s_hash_still_use_the_released_name(old, new):
    found = pickle.loads(b"c%s\n." % old.replace(":", "\n").encode())
    assert found is pkgutil.resolve_name(new)
    assert f"{found.__module__}:{found.__qualname__}" == new
    assert code.parts_of(found)[:2] == old.split(":")


def test_a_method_is_hashed_under_the_released_name_of_its_class():
    assert code.parts_of(Table.sample)[:2] == ["stoker.sources.table", "Table.sample"]


def test_an_old_name_loads_in_a_program_that_has_not_imported_stoker(tmp_path):
    source = r"""
        import pickle
        print(pickle.loads(b"cstoker.sources.mix_order\nWalk\n.").__module__)
    """
    assert run_script(tmp_path, source).stdout == "stoker.sources.mix.order\n"


def test_no_other_name_is_answered_for():
    assert not hasattr(importlib.import_module("stoker.sources.mix_order"), "divide")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("stoker.sources.table_arrow")
