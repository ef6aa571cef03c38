"""What a clean start carries to its new interpreter."""

import mmap
import multiprocessing
import os
import sys
import threading

import numpy as np
import pytest

import stoker
from tests.support import run_script, templates
from tests.workers.probes import in_worker, in_workers, loader_of, mapping_count, mapping_of


def clean(function):
    return in_worker(function, start="clean")


def test_the_path_directory_and_environment_follow_the_caller_in_a_template_that_is_kept(tmp_path, monkeypatch):
    def describe(_):
        name = os.environ["STOKER_TEST_MODULE"]
        return __import__(name).NAME, os.getcwd(), os.getppid(), os.getpid()

    seen = []
    with loader_of(describe, start="clean") as loader:
        for name in ("first_module", "second_module"):
            folder = tmp_path / name
            folder.mkdir()
            (folder / f"{name}.py").write_text(f"NAME = {name!r}")
            monkeypatch.syspath_prepend(folder)
            monkeypatch.chdir(folder)
            monkeypatch.setenv("STOKER_TEST_MODULE", name)
            ((found, directory, *processes),) = loader
            assert (found, directory) == (name, str(folder))
            seen.append(processes)
        (template,) = templates()
        assert seen[0][0] == seen[1][0] == template.pid
        assert seen[0][1] != seen[1][1]
    assert templates() == []


def test_a_kept_template_that_died_between_epochs_is_replaced():
    with loader_of(lambda _: os.getppid(), start="clean") as loader:
        (first,) = loader
        templates()[0].kill()
        os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
        assert list(loader) != [first]


def test_a_file_in_the_working_directory_does_not_hide_the_standard_library(tmp_path, monkeypatch):
    (tmp_path / "struct.py").write_text("raise ImportError")
    monkeypatch.setattr(sys, "path", [os.path.abspath(entry) for entry in sys.path])
    monkeypatch.chdir(tmp_path)
    assert clean(lambda: 7) == 7


def test_a_big_array_is_one_copy_until_a_worker_writes_to_it():
    array = np.arange(1 << 20)

    def write():
        array[0] = -1
        return mapping_of(array), array[-1]

    (mode, path), last = clean(write)
    assert (mode, last, array[0]) == ("rw-p", array[-1], 0)
    assert "stoker-job" in path


def test_arrays_of_every_layout_arrive_equal():
    base = np.arange(40_000.0).reshape(200, 200)
    arrays = [
        *(base, base.T, base[::-2, 3:], base[:0], np.array(3), base.astype(">i4"), base.astype("M8[s]")),
        *(np.array([{}, "a"], object), np.ones(9000, "i2,f8"), np.broadcast_to(base[0, ::-1], (3, 200))),
    ]
    for theirs, ours in zip(clean(lambda: arrays), arrays, strict=True):
        np.testing.assert_array_equal(theirs, ours, strict=True)


def test_sliding_windows_are_not_expanded():
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(20_000), 100)
    strides, last = clean(lambda: (windows.strides, windows[-1]))
    assert strides == windows.strides
    np.testing.assert_array_equal(last, windows[-1])


def test_memory_mapped_arrays_go_by_reference(tmp_path):
    path = tmp_path / "rows.npy"
    np.save(path, np.arange(60_000).reshape(-1, 6))
    whole, writable, private = (np.load(path, mmap_mode=mode) for mode in ("r", "r+", "c"))
    views = [whole, whole[5000::-3, 1::2], np.asarray(whole)[777:]]
    private[0, 0] = 99

    def describe():
        writable[1, 1] = -1
        return [mapping_of(view)[1] for view in views], views, private[0, 0], whole.filename, whole.flags.writeable

    paths, copies, *rest = clean(describe)
    assert paths == [str(path)] * 3
    assert rest == [99, whole.filename, False]
    assert whole[1, 1] == -1
    for copy, view in zip(copies, views, strict=True):
        np.testing.assert_array_equal(copy, view)


def test_a_read_only_file_may_be_larger_than_memory(tmp_path):
    with open(tmp_path / "rows", "wb") as file:
        file.seek(200 * 10**9 - 1)
        file.write(b"\7")
    rows = np.memmap(tmp_path / "rows", np.uint8, "r", shape=(2 * 10**8, 1000))
    # The kernel reserves no memory for a read-only mapping, whatever its overcommit setting.
    assert clean(lambda: (rows[-1, -1], mapping_of(rows)[0])) == (7, "r--s")


def test_many_views_of_one_file_share_one_mapping(tmp_path):
    np.arange(30_000).tofile(tmp_path / "tokens")
    documents = list(np.asarray(np.memmap(tmp_path / "tokens", np.int64, "r")).reshape(-1, 10))
    mappings, last = clean(lambda: (mapping_count(), documents[-1][-1]))
    assert mappings < len(documents)
    assert last == 29_999


def test_a_plain_mmap_goes_by_reference(tmp_path):
    (tmp_path / "text").write_bytes(b"one\ntwo\n")
    with open(tmp_path / "text", "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as memory:
        memory.readline()
        assert clean(lambda: (len(memory), memory.readline())) == (8, b"two\n")


def test_multiprocessing_values_stay_shared(start):
    counter = multiprocessing.get_context("spawn").Value("i", 0)
    raw = multiprocessing.RawArray("d", 20)
    view = np.frombuffer(multiprocessing.RawArray("d", 20))

    def count(index):
        with counter.get_lock():
            counter.value += 1
        raw[index] = view[index] = index

    in_workers(count, 20, workers=2, start=start)
    assert (counter.value, list(raw), list(view)) == (20, list(range(20)), list(range(20)))


def test_a_lock_that_only_a_fork_can_inherit_is_refused_with_the_cure():
    counter = multiprocessing.get_context("fork").Value("i", 0)
    with pytest.raises(stoker.NotPicklable, match=r'variable counter.*get_context\("spawn"\)'):
        clean(lambda: counter.value)


def test_an_unpicklable_job_names_the_attribute():
    class Source:
        def __init__(self):
            self.parts = {"fine": 1, "readers": [self, threading.Lock()]}

        def __iter__(self):
            yield 1

    with pytest.raises(stoker.NotPicklable, match=r"source\.parts\['readers'\]\[1\] \(a lock\)"):
        list(stoker.Loader(Source(), workers=1, start="clean"))


def test_a_job_that_cannot_be_loaded_shows_the_reason():
    class Refuses:
        def __reduce__(self):
            return int, ("no number",)

    part = Refuses()
    with pytest.raises(stoker.WorkerCrashed, match="no number"):
        clean(lambda: part)


def test_a_job_that_leaves_threads_running_gets_a_new_interpreter_for_each_worker():
    class Client:
        def __getstate__(self):
            return True

        def __setstate__(self, _):
            self.thread = threading.Thread(target=threading.Event().wait, daemon=True)
            self.thread.start()

    client = Client()
    with loader_of(lambda _: client.thread.is_alive(), 4, start="clean") as loader:
        assert list(loader) == list(loader) == [True] * 4
        assert "threads" in loader.report().start_reason


def test_absl_flags_are_carried(tmp_path):
    pytest.importorskip("absl")
    (tmp_path / "library.py").write_text("from absl import flags\nSIZE = flags.DEFINE_integer('size', 1, '')")
    run_script(
        tmp_path,
        """
        from absl import app, flags
        import library, stoker

        FLAGS = flags.FLAGS
        flags.DEFINE_list("names", [], "")
        RATE = flags.DEFINE_float("rate", 0.0, "")

        def main(_):
            read = lambda _: (library.SIZE.value, FLAGS.names, RATE.value)
            with stoker.Loader(range(1), None, transform=read, workers=1, start="clean") as loader:
                assert list(loader) == [(5, ["a", "b"], 0.5)]
                FLAGS.size = 6
                assert list(loader) == [(6, ["a", "b"], 0.5)]

        app.run(main)
        """,
        "--size=5",
        "--names=a,b",
        "--rate=0.5",
    )


def test_torchs_settings_and_shared_tensors_are_carried(monkeypatch):
    torch = pytest.importorskip("torch")
    from torch.utils.data._utils.collate import default_collate_fn_map

    class Word:
        pass

    monkeypatch.setitem(default_collate_fn_map, Word, lambda batch, collate_fn_map: len(batch))
    shared, big = torch.zeros(4).share_memory_(), torch.arange(100_000)
    tail, tokens = big[10:], torch.ones(100_000, dtype=torch.uint16)

    def describe():
        shared[1] = big[10] = 7
        collated = torch.utils.data.default_collate([Word(), Word()])
        return torch.get_default_dtype(), collated, int(tail[0]), tokens.dtype, mapping_of(big.numpy())[1]

    torch.set_default_dtype(torch.float64)
    try:
        *settings, path = clean(describe)
    finally:
        torch.set_default_dtype(torch.float32)
    assert settings == [torch.float64, 2, 7, torch.uint16]
    assert "stoker-job" in path
    assert (shared[1], big[10]) == (7, 10)


def test_torch_is_imported_and_set_up_only_when_the_job_asks_for_it(monkeypatch):
    pytest.importorskip("torch")
    from torch.utils.data._utils.collate import default_collate_fn_map

    def collate_late():
        loaded = "torch" in sys.modules
        import torch

        return loaded, torch.utils.data.default_collate([None, None]), torch.get_num_threads()

    monkeypatch.setitem(default_collate_fn_map, type(None), lambda batch, collate_fn_map: len(batch))
    assert clean(collate_late) == (False, 2, 1)
