import os

import pytest

from stoker.system import forks
from stoker.system.forks import witness
from tests.support import wait_until


@pytest.fixture
def watching():
    witness.acquire()
    yield
    witness.release()


@pytest.mark.usefixtures("watching")
def test_a_grandchild_that_closed_its_descriptors_counts_until_it_dies():
    wait, go = os.pipe()
    before = witness.clock
    if (pid := os.fork()) == 0:
        os.dup2(wait, 0)
        os.closerange(3, 4096)
        if os.fork() == 0:
            os.read(0, 1)
        os._exit(0)
    after = witness.clock
    os.waitpid(pid, 0)
    try:
        assert witness.child_may_live(before, after)
        assert not witness.child_may_live(after, after)
    finally:
        os.close(go)
        os.close(wait)
    assert wait_until(lambda: not witness.child_may_live(before, after))


def test_a_child_disowns_only_what_is_still_registered():
    class Resource:
        disowned = False

        def disown(self):
            self.disowned = True

    kept, forgotten = Resource(), Resource()
    forks.keep_from_children(kept)
    forks.keep_from_children(forgotten)
    forks.forget(forgotten)
    if (pid := os.fork()) == 0:
        os._exit(0 if kept.disowned and not forgotten.disowned else 1)
    forks.forget(kept)
    assert os.waitpid(pid, 0)[1] == 0
    assert not kept.disowned
