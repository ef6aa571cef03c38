import os
import select
import signal
import subprocess
import sys

from stoker.system import libc, proc
from tests.support import wait_until


def test_a_process_is_seen_to_wait_on_a_lock_to_stop_and_to_die():
    source = "import _thread; lock = _thread.allocate_lock(); lock.acquire(); lock.acquire()"
    with subprocess.Popen([sys.executable, "-S", "-c", source]) as child:
        pidfd = libc.pidfd_open(child.pid)
        try:
            wait_until(lambda: proc.activity(child.pid).may_be_locked)
            assert proc.activity(child.pid).io_bytes > 0
            assert 0 < proc.private_memory(child.pid) <= proc.anonymous_memory(child.pid) * 1.1
            assert not proc.is_stopped(child.pid)
            child.send_signal(signal.SIGSTOP)
            wait_until(lambda: proc.is_stopped(child.pid))
            assert select.select([pidfd], [], [], 0)[0] == []
        finally:
            child.kill()
        assert select.select([pidfd], [], [], 20)[0] == [pidfd]
        os.close(pidfd)


def test_a_process_that_waits_for_input_is_not_locked():
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as child:
        wait_until(lambda: proc.stat_fields(child.pid)[0] == "S")
        assert not proc.activity(child.pid).may_be_locked
        child.kill()


def test_readings_of_a_process_that_is_gone_are_harmless():
    pid = 1 << 23  # Above the kernel's limit.
    assert proc.activity(pid) == (False, 0.0, 0)
    assert (proc.private_memory(pid), proc.anonymous_memory(pid), proc.is_stopped(pid)) == (0, 0, False)
    assert libc.pidfd_open(pid) is None
