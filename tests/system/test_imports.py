import importlib
import importlib.machinery
import importlib.util
import sys

from stoker.system.imports import when_imported


def test_a_loaded_module_is_reported_at_once():
    seen = []
    when_imported("sys", seen.append)
    assert seen == [sys]


def test_callbacks_wait_for_the_import_run_once_and_leave_no_trace(tmp_path, monkeypatch):
    (tmp_path / "awaited_module.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    finders, seen = list(sys.meta_path), []
    when_imported("awaited_module", lambda module: seen.append(module.VALUE))
    when_imported("awaited_module", lambda module: seen.append(-module.VALUE))
    assert importlib.util.find_spec("awaited_module") is not None
    assert seen == []
    module = importlib.reload(importlib.import_module("awaited_module"))
    del sys.modules["awaited_module"]
    assert seen == [7, -7]
    assert sys.meta_path == finders
    assert isinstance(module.__loader__, importlib.machinery.SourceFileLoader)
