import graphlib

import grimp
import pytest

import stoker
from stoker.errors import require
from tests.support import run_script


def test_neither_importing_stoker_nor_loading_with_it_imports_a_framework(tmp_path):
    run_script(
        tmp_path,
        """
        import sys
        import stoker

        def frameworks(_=None):
            return sorted({"torch", "jax", "tensorflow", "grain", "datasets", "cv2", "PIL", "absl"} & set(sys.modules))

        assert frameworks() == [] and "numpy" not in sys.modules
        for start in ("fork", "clean"):
            with stoker.Loader(range(1), None, transform=frameworks, workers=1, start=start) as loader:
                assert list(loader) == [[]]
                str(loader.report()), loader.state_dict()
        assert len(list(stoker.Loader(range(8), 2, shuffle=True))) == 4
        assert frameworks() == [] and "stoker.streams.epoch" not in sys.modules
        """,
    )


def test_a_missing_extra_is_named(tmp_path):
    done = run_script(tmp_path, "import sys; sys.modules['torch'] = None; import stoker.torch", check=False)
    assert "MissingExtra" in done.stderr
    assert "'torch' extra" in done.stderr


def test_a_broken_dependency_is_not_mistaken_for_a_missing_extra(tmp_path, monkeypatch):
    (tmp_path / "broken_peer.py").write_text("import its_own_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="its_own_missing_dependency"):
        require("broken_peer", "images")


def test_every_public_name_resolves_and_others_do_not():
    assert all(getattr(stoker, name) and name in dir(stoker) for name in stoker.__all__)
    assert not hasattr(stoker, "no_such_name")


def test_no_module_imports_itself_by_way_of_others():
    """Imports inside functions, and those for type checking, count too."""
    graph = grimp.build_graph("stoker", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_importing_everything_leaves_the_built_in_filter():
    names = {}
    exec("from stoker import *", names)
    assert "filter" not in names and callable(stoker.filter)
