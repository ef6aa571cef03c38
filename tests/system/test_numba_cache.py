import errno

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from stoker.system.numba_cache import cached


def double(value):
    return value + value


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def is_loaded(value=2):
    """Whether a new program would find the kernel on disk."""
    kernel = cached(double)
    assert kernel(value) == 2 * value
    return bool(kernel.stats.cache_hits)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file_is_replaced(tmp_path, suffix):
    assert [is_loaded(), is_loaded()] == [False, True]
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:20])
    assert [is_loaded(), is_loaded()] == [False, True]


def test_a_full_disk_costs_only_the_cache(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", full)
    assert [is_loaded(), is_loaded()] == [False, False]


def test_code_for_other_types_is_not_run(tmp_path):
    is_loaded(2), is_loaded(0.25)
    for_integers, for_floats = sorted(tmp_path.rglob("*.nbc"))
    for_floats.write_bytes(for_integers.read_bytes())
    assert [is_loaded(0.25), is_loaded(0.25)] == [False, True]
