import copy
import pickle
import threading

import numpy as np
import pytest

import stoker
from stoker.errors import NotPicklable, StateError
from stoker.sources import SharedList
from tests.support import run_script

ITEMS = [
    "",
    "plain",
    "é\0\x80😀",
    "\udc80",
    b"\x80",
    b"",
    None,
    2.5,
    ("a", 1),
    {"boxes": [[1, 2]]},
    np.str_("x"),
    "__main__",
]


@pytest.mark.parametrize("items", [ITEMS, [], [""], ITEMS[:4]])
def test_it_reads_like_the_list_that_it_was_made_from(items):
    made = SharedList(iter(items))
    for shared in (made, copy.deepcopy(made), *(pickle.loads(pickle.dumps(made, each)) for each in (2, 5))):
        assert shared == items == list(shared)
        assert list(map(type, shared)) == list(map(type, items))
        assert [shared[np.int32(at)] for at in range(-len(items), 0)] == items
        assert (shared[::-2], shared[1:99], list(reversed(shared))) == (items[::-2], items[1:99], items[::-1])
        assert shared != [*items, 1]


def test_it_cannot_be_changed_even_through_an_item():
    def reused():
        item = [0]
        for item[0] in range(3):
            yield item

    shared = SharedList(reused())
    shared[1].append(5)
    with pytest.raises(TypeError):
        shared[0] = []
    assert shared == [[0], [1], [2]]


def test_a_wrong_index_or_item_is_named():
    shared = SharedList("abc")
    for index in (3, -4, 1 << 70):
        with pytest.raises(IndexError, match=f"3 items, and no item {index}"):
            shared[index]
    for index in ("a", 1.0, [0], None, (), (0, 1)):
        with pytest.raises(TypeError, match="an integer or a slice"):
            shared[index]
    with pytest.raises(NotPicklable, match=r"Item 1 .* dict"):
        SharedList(["a", {"lock": threading.Lock()}])


def test_a_later_format_is_refused():
    restore, (version, *parts) = SharedList("abc").__reduce__()
    with pytest.raises(StateError, match=f"format {version + 1}"):
        restore(version + 1, *parts)


def test_it_is_a_source():
    with stoker.Loader(SharedList({"x": at} for at in range(5)), 3, workers=1) as loader:
        assert [batch["x"].tolist() for batch in loader] == [[0, 1, 2], [3, 4]]


def test_workers_read_it_without_a_copy_however_they_start(tmp_path):
    script = """
        import dataclasses, multiprocessing
        import stoker
        from stoker.sources import SharedList

        @dataclasses.dataclass
        class Row:
            number: int

        def anonymous_and_private():
            sizes = dict(line.split()[:2] for line in open("/proc/self/smaps_rollup"))
            return min(int(sizes["Anonymous:"]), int(sizes["Private_Dirty:"])) / 1000

        def read(items):
            assert sum(map(len, items)) == 400 * len(items)
            return anonymous_and_private()

        def spawned(items, rows, results):
            results.put((read(items), rows[1].number))

        if __name__ == "__main__":
            def held(items, start):
                rows = SharedList(map(Row, range(2)))
                task = lambda _: (read(items), rows[1].number)
                if start == "spawn":
                    context = multiprocessing.get_context(start)
                    results = context.SimpleQueue()
                    process = context.Process(target=spawned, args=(items, rows, results))
                    process.start()
                    process.join()
                    assert process.exitcode == 0
                    megabytes, number = results.get()
                else:
                    with stoker.Loader(range(1), None, transform=task, workers=1, start=start) as loader:
                        ((megabytes, number),) = loader
                assert number == 1
                return megabytes

            plain = [f"{at:400}" for at in range(200_000)]
            shared = SharedList(plain)
            print(held(plain, "fork"), *(held(shared, start) for start in ("fork", "clean", "spawn", "clean")))
            assert shared == plain
        """
    plain, *shared = map(float, run_script(tmp_path, script).stdout.split())
    assert plain > 80
    assert max(shared) < 40
