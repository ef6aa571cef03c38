import gc
import os
import pickle
import signal
import threading
import types
from multiprocessing.shared_memory import SharedMemory

import grain
import numpy as np
import pytest
from grain.multiprocessing import SharedMemoryArray

import stoker
from tests.grain.pipelines import IMPORT_PATH, Apply, loader_of
from tests.support import run_script
from tests.workers.probes import mapping_of

SIZE = 1 << 18
EVERY_WAY = [
    {"worker_count": 0},
    {"worker_count": 2},
    {"worker_count": "auto"},
    {"worker_count": 2, "executor": "thread"},
]


def filled(value, size=SIZE):
    array = SharedMemoryArray((size,), np.int32)
    assert not array.any()
    assert "/dev/shm" not in mapping_of(array)[1]  # So nothing is left there, however this process ends.
    array[:] = value + 1
    return array


def arena_bytes():
    paths = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    return sum(
        os.stat(path).st_blocks * 512 for path in paths if os.path.exists(path) and "stoker" in os.readlink(path)
    )


@pytest.mark.parametrize("options", EVERY_WAY, ids=str)
@pytest.mark.parametrize("size", [3, SIZE])
def test_a_shared_array_starts_as_zeros_and_arrives_as_one_that_outlives_the_loader(options, size):
    with loader_of(range(24), Apply(lambda at: {"tokens": filled(at, size)}), **options) as loader:
        kept = [each["tokens"] for at, each in enumerate(loader) if at % 6 == 0]
    assert [type(each) for each in kept] == [SharedMemoryArray] * 4
    kept[0].unlink_on_del()
    kept[0][0] = 1
    assert [set(each.tolist()) for each in kept] == [{1}, {7}, {13}, {19}]


def test_a_copy_of_a_shared_array_can_be_pickled_after_the_loader_and_the_array_have_gone():
    with loader_of(range(2), Apply(lambda value: filled(value, 3))) as loader:
        copies = [array.astype(np.float32) for array in loader]
    gc.collect()
    assert [array.tolist() for array in pickle.loads(pickle.dumps(copies))] == [[1] * 3, [2] * 3]


def test_the_memory_of_arrays_that_are_dropped_is_used_again():
    elements = iter(loader_of(range(200), Apply(filled), worker_count=1))
    assert sum(int(next(elements)[0]) for _ in range(100)) == 5050
    assert 0 < arena_bytes() < 20 * 4 * SIZE


def test_views_and_metadata_arrive_as_the_arrays_that_they_stand_for():
    def forms(at):
        array = filled(at)
        array[:4] = range(4)
        return array[1:4], array.metadata, SharedMemoryArray.from_metadata(array.metadata)[::-1][-2:]

    for view, whole, backwards in loader_of(range(6), Apply(forms), worker_count=2):
        assert (view.tolist(), whole[:4].tolist(), backwards.tolist()) == ([1, 2, 3], [0, 1, 2, 3], [1, 0])
        assert (type(whole), whole.size) == (SharedMemoryArray, SIZE)


@pytest.mark.parametrize("options", EVERY_WAY, ids=str)
def test_metadata_becomes_an_array_only_where_it_does_in_grain_and_opens_anywhere_else(options):
    def forms(at):
        return {"leaf": filled(at).metadata, "hidden": types.SimpleNamespace(metadata=filled(at, 3).metadata)}

    opened, values = SharedMemoryArray.from_metadata, []
    for each in loader_of(range(9), Apply(forms), **options):
        leaf = opened(each["leaf"]) if options["worker_count"] in (0, "auto") else each["leaf"]
        values.append((leaf[-1], opened(each["hidden"].metadata)[-1]))
    assert values == [(at, at) for at in range(1, 10)]
    later = loader_of(range(9), Apply(lambda at: filled(at).metadata), iter, Apply(opened), **options)
    assert [each[-1] for each in later] == [*range(1, 10)]


@pytest.mark.parametrize("options", EVERY_WAY[1:], ids=str)
def test_elements_that_were_written_to_one_shared_array_arrive_apart(options):
    buffers = {}

    def overwrite(at):
        array = buffers.setdefault(threading.get_ident(), SharedMemoryArray((4,), int))
        array[:] = at
        return array

    assert [each[0] for each in loader_of(range(99), Apply(overwrite), **options)] == [*range(99)]


def test_a_worker_that_is_killed_while_it_holds_an_array_loses_nothing(tmp_path):
    def fill_and_die_once(at):
        array = filled(at)
        if at == 5 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return array

    with pytest.warns(stoker.StokerWarning, match="died"):
        assert [each[-1] for each in loader_of(range(9), Apply(fill_and_die_once), worker_count=2)] == [*range(1, 10)]


def test_a_consumer_that_asks_for_the_name_gets_a_segment_that_lasts_as_long_as_any_view():
    (array,) = loader_of([6], Apply(filled), worker_count=1)
    metadata, view = array.metadata, array[5:8]
    assert set(SharedMemoryArray.from_metadata(metadata).tolist()) == {7}
    assert pickle.loads(pickle.dumps(view)).tolist() == [7] * 3
    del array
    assert os.path.exists(f"/dev/shm/{metadata.name}")
    del view
    gc.collect()
    assert not os.path.exists(f"/dev/shm/{metadata.name}")


def test_an_array_that_the_trainer_made_is_grains_own_and_stays_the_trainers():
    list(loader_of([0], Apply(filled)))
    table = SharedMemoryArray((4, 3), np.int32)
    table.unlink_on_del()
    table[:] = np.arange(12).reshape(4, 3)
    assert type(table.shm) is SharedMemory
    assert [row.tolist() for row in loader_of(table, worker_count=2)] == table.tolist()
    assert os.path.exists(f"/dev/shm/{table.shm.name}")


def test_grain_is_as_it_defined_itself_except_while_a_loader_runs(tmp_path):
    script = """
        import gc, sys
        import grain
        from tests.support import wait_until

        def definitions():
            found = {}
            for name, module in list(sys.modules.items()):
                for member, value in vars(module).items() if name.partition(".")[0] == "grain" else ():
                    found[name, member] = value
                    if isinstance(value, type) and value.__module__ == name:
                        found.update({(name, member, key): each for key, each in vars(value).items()})
            # Python's own caches.
            return {key: each for key, each in found.items() if key[-1] not in ("__slotnames__", "__annotations__")}

        def changed():
            now = definitions()
            return [key for key in now | before if (key in now) != (key in before) or now[key] is not before[key]]

        before = definitions()
        from tests.grain.pipelines import Apply, loader_of

        make = Apply(lambda _: grain.multiprocessing.SharedMemoryArray((4,), int))
        for count, executor in ((0, "auto"), (2, "auto"), ("auto", "auto"), (2, "thread")):
            for ending in ("close", "exhaust", "collect"):
                loader = loader_of(range(50), make, worker_count=count, executor=executor)
                elements = iter(loader)
                assert changed() == []
                next(elements)
                assert changed()
                if ending == "close":
                    loader.close()
                elif ending == "exhaust":
                    list(elements)
                else:
                    del loader, elements
                wait_until(lambda: (gc.collect(), not changed())[1], 5)
                print(ending)
        """
    assert run_script(tmp_path, script, env={"PYTHONPATH": IMPORT_PATH}).stdout.count("\n") == 12


def test_a_shared_memory_source_is_borrowed_by_a_clean_start_without_a_tracker_of_its_own():
    def read(at):
        from multiprocessing import resource_tracker

        return words[at], resource_tracker._resource_tracker._fd

    from multiprocessing.shared_memory import ShareableList  # Grain's is one, and would take seconds to import.

    assert issubclass(grain.sources.SharedMemoryDataSource, ShareableList)
    words = ShareableList(["a", "bc"])
    try:
        with stoker.Loader(range(2), None, transform=read, workers=1, start="clean") as loader:
            assert list(loader) == [("a", None), ("bc", None)]
    finally:
        words.shm.close()
        words.shm.unlink()
