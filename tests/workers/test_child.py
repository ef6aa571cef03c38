"""What each worker has of its own: file offsets and children."""

import concurrent.futures
import io
import multiprocessing
import os
import subprocess
import tarfile
import zipfile

import psutil
import pytest

from tests.support import wait_until
from tests.workers.probes import in_worker, in_workers, loader_of


def content(index):
    return b"%d " % index * 3000


def test_an_inherited_zip_file_returns_the_right_bytes(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for index in range(300):
            archive.writestr(str(index), content(index))
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert all(in_workers(lambda index: archive.read(str(index)) == content(index), 300, workers=3))


def test_an_inherited_tar_file_returns_the_right_bytes(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for index in range(300):
            member = tarfile.TarInfo(str(index))
            member.size = len(content(index))
            archive.addfile(member, io.BytesIO(content(index)))
    with tarfile.open(tmp_path / "a.tar") as archive:
        members = archive.getmembers()
        assert all(in_workers(lambda at: archive.extractfile(members[at]).read() == content(at), 300, workers=3))


def test_a_late_worker_starts_at_the_offset_of_the_snapshot(tmp_path):
    (tmp_path / "digits").write_bytes(b"0123456789")
    moved, died = tmp_path / "moved", tmp_path / "died"

    def read(_):
        wait_until(moved.exists)
        digit = file.read(1)
        if not died.exists():
            died.touch()
            os._exit(1)
        return digit

    with open(tmp_path / "digits", "rb", buffering=0) as file, loader_of(read, 2) as loader:
        file.seek(3)
        with pytest.warns(RuntimeWarning, match="replaced"):
            batches = iter(loader)
            file.seek(8)
            moved.touch()
            assert list(batches) == [b"3", b"4"]
        assert file.tell() == 8


def test_a_worker_may_start_processes_of_every_kind(start):
    def use_children():
        context = multiprocessing.get_context("fork")
        with context.Pool(1) as pool:
            first = pool.apply(abs, (-1,))
        with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
            second = executor.submit(abs, -2).result()
        return first, second, subprocess.check_output(["echo", "3"])

    assert in_worker(use_children, start=start) == (1, 2, b"3\n")


def test_a_workers_children_end_with_it():
    pid = in_worker(lambda: os.posix_spawnp("sleep", ["sleep", "100"], os.environ))

    def gone():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_until(gone)


def test_libraries_can_tell_that_they_run_in_a_worker(start):
    assert in_worker(lambda: multiprocessing.parent_process() is not None, start=start)


def test_a_fork_can_put_on_a_queue_that_the_parent_has_used():
    queue = multiprocessing.get_context("fork").Queue()
    queue.put("parent")
    assert queue.get(timeout=20) == "parent"
    in_worker(lambda: queue.put("worker"))
    assert queue.get(timeout=20) == "worker"
    queue.close()
    queue.join_thread()
