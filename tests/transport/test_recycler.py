from stoker.system.shm import address_of
from stoker.transport.recycler import Recycler


def test_memory_is_reused_only_after_its_last_view_dies():
    recycler = Recycler()
    first = recycler.lend(1 << 20)
    address, view = address_of(first), first[5:9]
    del first
    second = recycler.lend(1 << 20)
    assert address_of(second) != address
    del view
    assert address_of(recycler.lend(1_100_000)) == address


def test_memory_outlives_its_recycler():
    memory = Recycler().lend(1 << 20)
    memory[:] = 7
    assert memory.sum() == 7 << 20
