import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from stoker.errors import FetchError
from stoker.streams.spools import Spools


def place(spool):
    return os.readlink(f"/proc/self/fd/{spool.fd}")


def test_a_spool_within_the_budget_is_in_memory_until_it_is_closed(tmp_path):
    spools = Spools(100, str(tmp_path / "spools"))
    with ExitStack() as held:
        spool = spools.create(held)
        spool.write(bytes(100))
        assert place(spool).startswith("/memfd:")
        assert spools.in_memory == spool.size == 100
    assert spools.in_memory == 0
    assert not list(tmp_path.iterdir())


def test_a_spool_past_the_budget_moves_to_a_nameless_file_and_frees_its_share(tmp_path):
    spools, data = Spools(3 << 20, str(tmp_path / "spools")), os.urandom(5 << 19)
    with ExitStack() as held:
        spool = spools.create(held)
        for _ in range(3):
            spool.write(data)
        assert place(spool).startswith(str(tmp_path / "spools"))
        assert os.pread(spool.fd, 1 << 30, 0) == 3 * data
        assert not os.get_inheritable(spool.fd)
        assert spools.in_memory == 0
        assert not list((tmp_path / "spools").iterdir())


def test_threads_share_one_budget(tmp_path):
    spools = Spools(10_000, str(tmp_path))
    with ExitStack() as held, ThreadPoolExecutor(4) as threads:
        made = [spools.create(held) for _ in range(40)]
        list(threads.map(lambda spool: spool.write(bytes(1000)), made))
        assert sum(place(spool).startswith("/memfd:") for spool in made) == 10
    assert spools.in_memory == 0


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    spools = Spools(10, str(tmp_path / "file" / "spools"))
    with ExitStack() as held, pytest.raises(FetchError, match=r"file/spools.*cache_dir"):
        spool = spools.create(held)
        spool.write(bytes(10))
        spool.write(bytes(10))
    assert spools.in_memory == 0
