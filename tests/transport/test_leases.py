"""How long batches stay valid, and when their memory is used again or given back."""

import errno
import itertools
import os
import signal

import numpy as np
import pytest

import stoker
from stoker.loader.collate import collate
from stoker.system import libc, shm
from tests.support import descriptors, wait_until, workers
from tests.workers.probes import in_workers, loader_of, mapping_count, mapping_of

MB = 1 << 20


def filled(index, size=64 << 10):
    return np.full(size // 8, index)


def intact(batches):
    return all((batch == index).all() for index, batch in enumerate(batches))


def arena_bytes():
    return sum(os.fstat(fd).st_blocks * 512 for fd, target in descriptors().items() if "stoker-arena" in target)


def resident(address):
    return libc.is_resident(address - address % shm.PAGE)


def test_views_stay_unchanged_and_writable_through_later_batches_and_close():
    with loader_of(filled, 300, batch_size=1, workers=2) as loader:
        kept = [batch[0, 5:9] for index, batch in enumerate(loader) if index % 10 == 0]
        assert intact(loader)
    assert intact(view // 10 for view in kept)
    kept[0][:] = -1
    assert (kept[0] == -1).all()


def test_batches_stay_unchanged_after_their_workers_death():
    with loader_of(filled, 400) as loader, pytest.warns(stoker.StokerWarning, match="replaced"):
        batches = iter(loader)
        kept = list(itertools.islice(batches, 5))
        workers()[0].send_signal(signal.SIGKILL)
        assert intact(batch - 5 for batch in batches)
    assert intact(kept)


class Child:
    """A fork that runs ``function`` when it is asked to, and says whether that gave a true value."""

    def __init__(self, function):
        wait, self._go = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.close(self._go)
                os.read(wait, 1)
                os._exit(0 if function() else 1)
            finally:
                os._exit(2)
        os.close(wait)

    def agrees(self):
        os.write(self._go, b"!")
        os.close(self._go)
        return os.waitpid(self._pid, 0)[1] == 0


def test_a_forked_child_keeps_batches_that_the_parent_has_dropped():
    with loader_of(filled, 300) as loader:
        batches = iter(loader)
        kept = list(itertools.islice(batches, 5))
        child = Child(lambda: len(kept) == 5 and intact(kept))
        kept.clear()
        assert sum(1 for _ in batches) == 295
    assert child.agrees()


def test_a_child_that_drops_batches_and_the_loader_takes_nothing_from_the_parent():
    with loader_of(filled, 100) as loader:
        batches = iter(loader)
        kept = list(itertools.islice(batches, 5))
        assert Child(lambda: (kept.clear(), loader.close())).agrees()
        assert intact([*kept, *batches])
        assert loader.report().incidents == []


def test_memory_that_a_child_could_see_is_used_again_after_its_death():
    with loader_of(filled, 10**7) as loader:
        batches = iter(loader)
        kept = next(batches)
        address, child = shm.address_of(kept), Child(lambda: True)
        del kept
        assert address not in {shm.address_of(batch) for batch in itertools.islice(batches, 100)}
        assert child.agrees()
        assert wait_until(lambda: shm.address_of(next(batches)) == address)


def test_a_batch_that_the_worker_still_holds_is_sent_as_a_copy():
    last = []

    def mixup(samples):
        batch = collate(samples)
        unharmed = not last or bool((last[0] == samples[0][0] - 1).all())
        if last:
            last.pop()[:] = -1
        last.append(batch)
        return batch, unharmed

    with loader_of(filled, 60, batch_size=1, collate=mixup) as loader:
        kept = []
        for index, (batch, unharmed) in enumerate(loader):
            assert unharmed
            if index % 2:
                batch[:] = -2
            else:
                kept.append(batch)
    assert intact(batch // 2 for batch in kept)


def test_a_batch_larger_than_the_memory_limit_still_arrives():
    with pytest.warns(stoker.StokerWarning, match="memory_limit"):
        assert intact(in_workers(lambda index: filled(index, 20 * MB), 3, workers=2, memory_limit="8MB"))


def test_keeping_labels_does_not_keep_images():
    def sample(index):
        return {"image": filled(index, MB), "mask": filled(index, 32 << 10), "label": index}

    with loader_of(sample, 150, batch_size=1, persistent_workers=True, memory_limit="4GB") as loader:
        masks, labels = zip(*((batch["mask"], batch["label"]) for batch in loader), strict=True)
        assert arena_bytes() < 75 * MB
    assert intact(masks) and intact(labels)
    assert "stoker-arena" in mapping_of(masks[0])[1]
    assert "stoker-arena" not in mapping_of(labels[0])[1]


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("count", "size"), [(100_000, 8), (3000, 32 << 10)])
def test_a_list_of_all_batches_takes_no_descriptor_or_mapping_for_each(count, size):
    source = np.broadcast_to(np.arange(count)[:, None], (count, size // 8))
    with stoker.Loader(source, None, workers=1, start="fork", persistent_workers=True) as loader:
        before = len(descriptors()), mapping_count()
        batches = list(loader)
        assert len(descriptors()) < before[0] + 10
        assert mapping_count() < before[1] + 200
    assert [batch[-1] for batch in batches] == list(range(count))


def test_memory_that_is_freed_at_once_goes_back_while_the_workers_idle():
    with loader_of(lambda index: filled(index, MB), 100, persistent_workers=True) as loader:
        batches = list(loader)
        assert arena_bytes() >= 100 * MB
        del batches
        assert arena_bytes() < 25 * MB


def test_memory_that_later_batches_have_no_use_for_goes_back():
    with loader_of(lambda index: filled(index, 30 * MB if index == 0 else 8), 10**7) as loader:
        batches = iter(loader)
        assert next(batches).nbytes == 30 * MB
        assert wait_until(lambda: next(batches).size and arena_bytes() < MB, 60)


def test_after_close_one_batch_does_not_hold_the_memory_of_the_others():
    batches = in_workers(filled, 10)
    addresses = [shm.address_of(batch) for batch in batches]
    del batches[1:]
    assert [resident(address) for address in addresses] == [True] + [False] * 9
    assert intact(batches)


def test_a_child_forked_after_close_keeps_batches_that_the_parent_has_dropped():
    batches = in_workers(filled, 10)
    child = Child(lambda: len(batches) == 10 and intact(batches))
    del batches[1:]
    assert child.agrees()


@pytest.mark.parametrize("start", ["fork", "clean"])
def test_without_memfd_arenas_are_nameless_files_and_the_report_says_so(start, monkeypatch, tmp_path):
    def refuse(_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(libc, "memfd_create", refuse)
    with loader_of(lambda index: np.full(10_000, index), 20, start=start) as loader:
        batches = list(loader)
        assert "without memfd" in loader.report().start_reason
    assert intact(batches)
    assert mapping_of(batches[0])[1].startswith(str(tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_a_python_that_was_built_without_memfd_and_pidfd_still_uses_them(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    with loader_of(filled, 20, persistent_workers=True) as loader:
        batches = list(loader)
        assert any("pidfd" in target for target in descriptors().values())
        assert "memfd" not in loader.report().start_reason
    assert mapping_of(batches[0])[1].startswith("/memfd:stoker-arena")
