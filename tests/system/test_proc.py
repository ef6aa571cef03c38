import os
import select
import signal
import subprocess
import sys

from stoker.system import proc
from tests.support import wait_until


def test_a_process_is_seen_to_wait_on_a_lock_to_stop_and_to_die():
    source = "import _thread; lock = _thread.allocate_lock(); lock.acquire(); lock.acquire()"
    with subprocess.Popen([sys.executable, "-S", "-c", source]) as child:
        pidfd = proc.open_pidfd(child.pid)
        try:
            wait_until(lambda: proc.activity(child.pid).on_futex)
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


def test_readings_of_a_process_that_is_gone_are_harmless():
    pid = 1 << 23  # Above the kernel's limit.
    assert proc.activity(pid) == (False, 0.0, 0)
    assert (proc.private_memory(pid), proc.anonymous_memory(pid), proc.is_stopped(pid)) == (0, 0, False)
    assert proc.open_pidfd(pid) is None
