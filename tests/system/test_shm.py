import os

import pytest

from stoker.system import shm
from tests.workers.probes import mapping_of


@pytest.fixture
def fd():
    fd = shm.create("test")
    os.write(fd, b"\1" * 3 * shm.PAGE)
    yield fd
    os.close(fd)


def test_a_mapping_needs_no_descriptor_and_lasts_as_long_as_its_last_view():
    fd = shm.create("lasting")
    os.write(fd, b"\1" * shm.PAGE)
    view = shm.Mapping(fd, 0, shm.PAGE).view(0, 100)[10:]
    os.close(fd)
    assert view.all()
    assert "stoker-lasting" in mapping_of(view)[1]
    del view
    with open("/proc/self/maps") as maps:
        assert "stoker-lasting" not in maps.read()


def test_a_private_mapping_keeps_its_writes_to_itself(fd):
    shm.Mapping(fd, 0, shm.PAGE, shared=False).view(0, 2)[0] = 7
    shm.Mapping(fd, 0, shm.PAGE).view(0, 2)[1] = 8
    assert os.pread(fd, 2, 0) == b"\1\10"


def test_punching_and_discarding_free_exactly_their_pages(fd):
    mapping = shm.Mapping(fd, 0, 3 * shm.PAGE)
    shm.punch(fd, 0, shm.PAGE)
    shm.discard(mapping.address + 2 * shm.PAGE, shm.PAGE)
    assert os.fstat(fd).st_blocks * 512 == shm.PAGE
    assert mapping.view(0, 3 * shm.PAGE)[:: shm.PAGE].tolist() == [0, 1, 0]


def test_a_mapping_that_fails_says_how_much_was_wanted():
    with pytest.raises(OSError, match="cannot map 4096 bytes"):
        shm.Mapping(-1, 0, 4096)
