import os

import numpy as np
import pytest

from stoker.system import files, shm


def listed(file):
    return [each for each in files.read_only_files() if each.fd == file.fileno()]


def test_only_files_open_for_reading_alone_are_listed(tmp_path):
    with open(tmp_path / "a", "w+b") as writer, open(tmp_path / "a", "rb") as reader, open(os.devnull) as device:
        assert [len(listed(file)) for file in (writer, reader, device)] == [0, 1, 0]


def test_even_a_deleted_file_gets_an_offset_of_its_own(tmp_path):
    (tmp_path / "a").write_bytes(b"0123456789")
    with open(tmp_path / "a", "rb", buffering=0) as file, open(os.dup(file.fileno()), "rb", buffering=0) as relative:
        (tmp_path / "a").unlink()
        file.seek(2)
        snapshot = listed(file)
        relative.seek(7)
        files.unshare_offsets(snapshot)
        assert (file.read(1), relative.read(1)) == (b"2", b"7")
        assert not os.get_inheritable(file.fileno())


def test_a_descriptor_that_now_leads_to_another_file_is_left_alone(tmp_path):
    with open(__file__, "rb") as file, open(tmp_path / "log", "wb") as log:
        snapshot = listed(file)
        os.dup2(log.fileno(), file.fileno())
        files.unshare_offsets(snapshot)
        assert os.write(file.fileno(), b"x") == 1


def test_an_address_leads_to_its_file_unless_the_mapping_may_differ_from_it(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(bytes(3 * shm.PAGE))
    shared, private = (np.memmap(path, mode=mode, offset=shm.PAGE + 5) for mode in "rc")
    mapped = files.MappedFiles()
    assert mapped.find(shm.address_of(shared), 10) == ((str(path), shm.PAGE, 2 * shm.PAGE, False), 5)
    assert mapped.find(shm.address_of(shared), 3 * shm.PAGE) is None
    assert mapped.find(shm.address_of(private), 10) is None
    assert mapped.find(shm.address_of(np.ones(10)), 10) is None


@pytest.mark.parametrize("name", ["a\rb", "a\x0cb", "a\u2028b", "a b"])
def test_a_mapped_file_is_found_whatever_its_name(tmp_path, name):
    (tmp_path / name).write_bytes(bytes(shm.PAGE))
    array = np.memmap(tmp_path / name, mode="r")
    assert files.MappedFiles().find(shm.address_of(array), 10) == ((str(tmp_path / name), 0, shm.PAGE, False), 0)
