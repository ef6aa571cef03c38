"""What holds under both starts, and how one is chosen."""

import gc
import os
import sqlite3
import threading

import pytest

from tests.support import run_script, templates
from tests.workers.probes import in_worker, in_workers, loader_of


def test_an_unguarded_script_runs_once_and_gets_its_own_classes_back(tmp_path, start):
    done = run_script(
        tmp_path,
        """
        import collections, dataclasses, enum, sys
        import stoker

        print("ran", flush=False)
        SCALE = 3
        Pair = collections.namedtuple("Pair", "index colour")

        class Colour(enum.Enum):
            RED = 1

        @dataclasses.dataclass
        class Sample:
            pair: Pair
            function: object

            def scaled(self):
                return self.pair.index * SCALE

        def helper():
            return SCALE

        class Source:
            def __len__(self):
                return 4

            def __getitem__(self, index):
                return index

        make = lambda index: Sample(Pair(index * SCALE, Colour.RED), helper)
        with stoker.Loader(Source(), None, transform=make, workers=2, start=sys.argv[1]) as loader:
            for SCALE in (3, 4):
                samples = list(loader)
                assert samples == [Sample(Pair(index * SCALE, Colour.RED), helper) for index in range(4)]
                assert type(samples[0].pair) is Pair
            assert loader.report().start == sys.argv[1]
        SCALE = 10
        assert samples[1].scaled() == 40, "the script's own class was overwritten"
        """,
        start,
    )
    assert (done.stdout, done.stderr) == ("ran\n", "")


def test_a_local_class_comes_back_as_itself(start):
    class Local:
        pass

    assert type(in_worker(Local, start=start)) is Local


def test_workers_are_children_of_one_single_threaded_template_that_froze_the_collector(start):
    gc.unfreeze()  # The suite froze its own imports, which would pass for the template's work.

    def describe(_):
        return os.getppid(), len(os.listdir(f"/proc/{os.getppid()}/task")), gc.get_freeze_count() > 0

    with loader_of(describe, 8, workers=2, start=start, persistent_workers=True) as loader:
        assert set(loader) == {(templates()[0].pid, 1, True)}
    assert gc.get_freeze_count() < 1000


@pytest.mark.parametrize(("persistent", "second"), [(False, "new"), (True, "old")])
def test_each_iter_sees_the_source_as_it_is_unless_workers_persist(start, persistent, second):
    box = ["old"]
    with loader_of(lambda _: box[0], start=start, persistent_workers=persistent) as loader:
        first = iter(loader)
        box[0] = "new"
        assert list(first) == ["old"]
        assert list(loader) == [second]


def test_a_replacement_worker_has_the_snapshot_of_the_first(start, tmp_path):
    box, marker = ["old"], tmp_path / "died"

    def read(index):
        if index == 200 and not marker.exists():
            marker.touch()
            os._exit(1)
        return box[0]

    with loader_of(read, 210, start=start) as loader, pytest.warns(RuntimeWarning, match="replaced"):
        batches = iter(loader)
        box[0] = "new"
        assert set(batches) == {"old"}


def test_workers_outlive_the_thread_that_started_them(start):
    made = []
    with loader_of(lambda index: index, 300, start=start) as loader:
        thread = threading.Thread(target=lambda: made.append(iter(loader)))
        thread.start()
        thread.join()
        assert list(made[0]) == list(range(300))
        assert loader.report().incidents == []


def test_a_fork_can_use_an_inherited_sqlite_connection(tmp_path):
    connection = sqlite3.connect(tmp_path / "rows.db")
    connection.execute("create table rows (value)")
    connection.executemany("insert into rows values (?)", [(str(index) * 500,) for index in range(200)])
    connection.commit()

    def read(index):
        return connection.execute("select value from rows where rowid = ?", (index + 1,)).fetchone()[0]

    assert in_workers(read, 200, workers=2) == [str(index) * 500 for index in range(200)]
    connection.close()


@pytest.mark.parametrize("lock", [False, True])
def test_a_fork_can_use_an_open_lmdb_transaction_and_leaves_it_open(tmp_path, lock):
    lmdb = pytest.importorskip("lmdb")
    with lmdb.open(str(tmp_path)) as environment, environment.begin(write=True) as writing:
        for index in range(50):
            writing.put(b"%d" % index, b"value %d" % index)
    with lmdb.open(str(tmp_path), readonly=True, lock=lock) as environment, environment.begin() as reading:
        readers = environment.readers()
        values = in_workers(lambda index: reading.get(b"%d" % index), 50, workers=2)
        assert values == [b"value %d" % index for index in range(50)]
        assert (reading.get(b"7"), environment.readers()) == (b"value 7", readers)


def test_auto_forks_until_a_jax_backend_is_live_and_then_carries_its_settings(tmp_path):
    pytest.importorskip("jax")
    run_script(
        tmp_path,
        """
        import os, sys
        import jax
        import stoker

        def describe(_):
            return os.environ["JAX_PLATFORMS"], jax.config.jax_platforms, jax.config.jax_enable_x64

        def compute(index):
            return str(jax.numpy.asarray(float(index)).dtype), jax.config.jax_platforms

        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_platforms", None)
        with stoker.Loader(range(1), None, transform=describe, workers=1) as loader:
            assert list(loader) == [("cpu", "cpu", True)]
            assert loader.report().start == "fork"
            assert jax.config.jax_platforms is None
            jax.config.update("jax_platforms", "cpu")
            jax.devices()
            loader.transform = lambda _: "jax" in sys.modules
            assert list(loader) == [False]
            loader.transform = compute
            assert list(loader) == [("float64", "cpu")]
            assert loader.report().start == "clean"
            assert "JAX" in loader.report().start_reason
        """,
    )


def test_the_names_that_tell_whether_jax_is_live_still_exist():
    assert callable(pytest.importorskip("jax._src.xla_bridge").backends_are_initialized)


def test_workers_run_and_end_with_the_consumer_where_there_is_no_pidfd(tmp_path):
    done = run_script(
        tmp_path,
        """
        import os, time
        import stoker
        from stoker.system import libc

        libc.pidfd_open = lambda pid: None
        loader = stoker.Loader(range(9), None, transform=lambda _: os.getpid(), workers=1, persistent_workers=True)
        (worker,) = set(loader)
        print(worker, flush=True)
        os._exit(0)
        """,
    )
    # The script's output ends only when its template and its worker have let go of the pipe too.
    assert int(done.stdout) > 0
    assert done.stderr == ""
