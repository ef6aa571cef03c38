import json
import mmap
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import stoker
from benchmarks.counters import browser
from tests.support import run_script

MIB = 1 << 20


def by_name(run):
    return {step.name: step for step in run.report().steps}


def written(size):
    """Memory that malloc cannot keep after it is freed."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    np.frombuffer(memory, np.uint8)[::4096] = 1
    return memory


@pytest.mark.parametrize("first", ["", "import stoker.explain.report", "from stoker import explain"])
def test_the_package_is_callable_whatever_was_imported_first_and_needs_no_framework(tmp_path, first):
    run_script(
        tmp_path,
        f"""
        {first}
        import sys, stoker
        with stoker.explain() as run, run.step("only"):
            pass
        assert "only" in str(run.report()) and not {{"torch", "jax"}} & set(sys.modules)
        """,
    )


def test_a_step_has_its_change_and_its_peak_in_host_memory():
    with stoker.explain() as run:
        with run.step("keep"):
            kept = written(64 * MIB)
        with run.step("pass through"):
            written(96 * MIB).close()
        with run.step("free"):
            kept.close()
    figures = [(step.host / MIB, step.host_peak / MIB) for step in run.report().steps]
    np.testing.assert_allclose(figures, [(64, 64), (0, 96), (-64, 0)], atol=6)


def test_steps_add_up_by_name_nest_and_survive_an_error():
    with pytest.raises(KeyError), stoker.explain() as run, run.step("epoch"):
        for number in range(3):
            with run.step("batch"):
                {0: 0, 1: 1}[number]
    assert {name: step.runs for name, step in by_name(run).items()} == {"epoch": 1, "epoch / batch": 3}


def test_what_is_alive_is_named_with_the_line_that_made_it():
    older = torch.ones(MIB)
    with stoker.explain() as run:
        line = sys._getframe().f_lineno + 1
        tensor = torch.zeros(
            MIB,
        )
        array = np.ones(5 * MIB)
        views = [tensor[:5], older[:5], torch.from_numpy(array)]
        gone = tensor + 1
        del gone
    assert [(each.line, each.bytes, each.largest) for each in run.report().alive] == [
        (f"test_run.py:{line + 3}", 40 * MIB, ["array numpy.float64[5242880]"]),
        (f"test_run.py:{line}", 4 * MIB, ["tensor float32[1048576]"]),
    ]
    assert len(views) == 3


def test_watching_keeps_nothing_alive_and_is_undone():
    def work():
        tensor = torch.ones(MIB)
        alive = weakref.ref(tensor)
        del tensor
        return alive()

    tracer = sys.gettrace()
    with stoker.explain():
        assert work() is None
    assert (sys.gettrace(), torch._C._len_torch_dispatch_stack()) == (tracer, 0)


def test_a_run_inside_a_run_has_its_own_report():
    with stoker.explain() as outer:
        first = torch.ones(MIB)
        with stoker.explain() as inner:
            second = torch.ones(MIB // 2)
        assert [each.bytes for each in outer.report().alive] == [first.nbytes, second.nbytes]
    assert [each.bytes for each in inner.report().alive] == [second.nbytes]


def test_threads_may_make_tensors_while_the_lines_go_by():
    def churn():
        for _ in range(3000):
            torch.ones(1)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with stoker.explain() as run, ThreadPoolExecutor(2) as pool:
            jobs = [pool.submit(churn) for _ in range(2)]
            while not all(job.done() for job in jobs):
                pass
    finally:
        sys.setswitchinterval(interval)
    assert ([job.result() for job in jobs], run.report().alive) == ([None, None], [])


def test_what_a_thread_assigns_to_a_shared_variable_is_not_undone():
    count = 0

    def work():
        nonlocal count
        for _ in range(1000):
            count += 1
            time.sleep(1e-4)

    with stoker.explain():
        thread = threading.Thread(target=work)
        thread.start()
        while thread.is_alive():
            torch.ones(count)
            time.sleep(0.002)
    assert count == 1000


def test_loaders_fork_unwatched_workers():
    with (
        stoker.explain(),
        stoker.Loader(range(2), None, transform=lambda _: sys.gettrace() is None, workers=1) as loader,
    ):
        assert list(loader) == [True, True]


def train(keep):
    model, total, kept = torch.nn.Linear(64, 64), 0, []
    with stoker.explain() as run:
        for _ in range(10):
            loss = model(torch.ones(256, 64)).square().mean()
            if keep != "graph":
                loss.backward()
            if keep in ("loss", "graph"):
                total += loss
            kept.append(loss if keep == "list" else loss.detach() if keep == "detached" else loss.item())
    return run.report()


@pytest.mark.parametrize(("keep", "variable"), [("loss", "total"), ("graph", "total"), ("list", "kept")])
def test_a_kept_loss_is_a_leak_and_its_variable_is_named(keep, variable):
    report = train(keep)
    (loop,), (finding,) = report.loops, report.findings
    assert (loop.passes, loop.growth, finding.code) == (10, "leak", "memory-leak")
    assert f"`{variable}` keeps the autograd graph" in finding.evidence
    assert loop.growth_per_pass == pytest.approx(2 * 256 * 64 * 4 * (keep == "graph"), abs=16)


@pytest.mark.parametrize("keep", ["numbers", "detached"])
def test_a_loop_that_keeps_numbers_does_not_leak(keep):
    report = train(keep)
    assert ([loop.growth for loop in report.loops], report.findings) == (["none"], [])


def test_a_recurrence_that_a_backward_pass_follows_does_not_leak():
    cell = torch.nn.RNNCell(8, 8)
    with stoker.explain() as run:
        for _ in range(4):
            hidden = torch.zeros(4, 8)
            for _ in range(12):
                hidden = cell(torch.ones(4, 8), hidden)
            hidden.sum().backward()
    assert ([loop.passes for loop in run.report().loops], run.report().findings) == ([4, 48], [])


def test_each_kind_of_growth_is_traced_to_its_line():
    joined, blobs, window = torch.ones(0), [], []
    with stoker.explain() as run:
        for _ in range(9):
            joined = torch.cat([joined, torch.ones(1024)])
        for _ in range(9):
            blobs.append(written(6 * MIB))
        for _ in range(30):
            window = [*window[-3:], torch.ones(1024)]
    joining, keeping, sliding = run.report().loops
    assert (joining.growth, joining.growth_per_pass, sliding.growth) == ("leak", 4096, "none")
    assert (keeping.growth, keeping.growth_per_pass) == ("leak", pytest.approx(6 * MIB, rel=0.1))


def test_passes_are_counted_in_every_shape_of_loop():
    with stoker.explain() as run:
        for _ in range(3): torch.ones(8)  # noqa: E701  # fmt: skip
        count = 0
        while True:
            count += int(torch.ones(1))
            if count < 3:
                continue
            if count == 5:
                break
        while count < 9:
            count += int(torch.ones(1))
        for _ in range(300):
            [torch.ones(1) for _ in range(2)]
    assert [loop.passes for loop in run.report().loops] == [3, 5, 4, 300]


def test_a_report_is_saved_in_each_form_and_names_stay_text(tmp_path):
    with stoker.explain() as run, run.step("<script>alert(1)</script>\x1b[2J"):
        pass
    for name in ("r.html", "r.json", "r.txt"):
        run.report().save(tmp_path / name)
    assert json.loads((tmp_path / "r.json").read_text())["version"] == 1
    assert "&lt;script&gt;" in (tmp_path / "r.html").read_text()
    assert "<script" not in (tmp_path / "r.html").read_text() + run.report()._repr_html_()
    assert "\x1b" not in (tmp_path / "r.txt").read_text()
    with pytest.raises(ValueError, match=r"\.html"):
        run.report().save(tmp_path / "r.pdf")


@pytest.mark.skipif(browser.find() is None, reason="needs Chromium")
def test_chromium_draws_the_page_and_shows_a_name_as_text(tmp_path):
    with stoker.explain() as run, run.step("<img src=x><script>alert(1)</script>"):
        kept = torch.ones(MIB)
    run.report().save(tmp_path / "r.html")
    parsed = browser.render(tmp_path / "r.html", tmp_path / "r.png", 1160, 900)
    assert "<svg" in parsed and "&lt;img src=x&gt;&lt;script&gt;" in parsed and f"{kept.nbytes / MIB:.1f} MiB" in parsed
    assert "<img" not in parsed and "<script" not in parsed


def test_misuse_is_explained():
    with pytest.raises(ValueError, match="16GB"):
        stoker.explain(pretend_gpu="large")
    run = stoker.explain()
    with pytest.raises(stoker.StokerError, match="Nothing has been watched"):
        run.report()
    with pytest.raises(stoker.StokerError, match="belongs inside"), run.step("early"):
        pass
    errors = []

    def elsewhere():
        with pytest.raises(stoker.StokerError) as caught, stoker.explain():
            pass
        errors.append(str(caught.value))

    with run:
        with pytest.raises(stoker.StokerError, match="outer"), stoker.explain(pretend_gpu="1GB"):
            pass
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
    assert "Another thread" in errors[0]
    with pytest.raises(stoker.StokerError, match="has been used"), run:
        pass
