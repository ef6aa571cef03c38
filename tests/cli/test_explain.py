import json
import signal
import subprocess
import sys
import textwrap

import pytest

from stoker.cli.main import main


def run(folder, source, *command):
    (folder / "train.py").write_bytes(source if isinstance(source, bytes) else textwrap.dedent(source).encode())
    return subprocess.run(
        [sys.executable, *command], cwd=folder, capture_output=True, text=True, timeout=100, start_new_session=True
    )


def explain(folder, source, *arguments):
    done = run(
        folder, source, "-m", "stoker", "explain", "--json", "r.json", "--html", "r.html", "train.py", *arguments
    )
    assert "<html" in (folder / "r.html").read_text()
    return done, json.loads((folder / "r.json").read_text())


def test_a_script_sees_what_python_shows_it_and_its_lines_are_the_steps(tmp_path):
    (tmp_path / "beside.py").write_text("def load():\n    return b'x' * (48 << 20)\n")
    source = """
        import os, pickle, sys
        import beside
        class Own: pass
        print(__name__, __file__, sys.argv, sys.path[0], type(pickle.loads(pickle.dumps(Own()))))
        first = b"x" * (40 << 20)
        second = beside.load()
        os.chdir("/")
        """
    arguments = ["--json", "theirs", "-h", "--", "--pretend"]
    done, report = explain(tmp_path, source, *arguments)
    assert done.stdout.startswith(run(tmp_path, source, "train.py", *arguments).stdout)
    large = {step["name"]: round(step["host"] / 2**20) for step in report["steps"] if step["host"] > 20 << 20}
    assert large == pytest.approx({"train.py:6": 40, "beside.py:2": 48}, abs=2)
    assert 'first = b"x" * (40 << 20)' in done.stdout


@pytest.mark.parametrize(
    "ending",
    [
        "def fail(): raise ValueError('bad batch')\nfail()",
        "sys.exit(3)",
        "sys.exit('no data')",
        "sys.exit()",
        "raise KeyboardInterrupt",
        "os.kill(os.getpid(), 15); time.sleep(30)",
        "if os.fork(): os.wait()",
    ],
)
def test_a_script_ends_as_it_does_under_python_and_the_report_is_written(tmp_path, ending):
    source = f"import os, sys, time\nkept = b'x' * (40 << 20)\n{ending}\n"
    done, report = explain(tmp_path, source)
    plain = run(tmp_path, source, "train.py")
    assert (done.returncode, done.stderr) == (plain.returncode, plain.stderr)
    assert done.returncode in (0, 1, 3, -signal.SIGINT, -signal.SIGTERM)
    assert [step["name"] for step in report["steps"] if step["host"] > 30 << 20] == ["train.py:2"]
    assert done.stdout.count("Host memory peaked") == 1


def test_a_syntax_error_is_shown_as_python_shows_it(tmp_path):
    done, _ = explain(tmp_path, "x = = 1\n")
    assert (done.returncode, done.stderr) == (1, run(tmp_path, "x = = 1\n", "train.py").stderr)


@pytest.mark.parametrize(
    "source",
    [
        b"\xef\xbb\xbf\r\n\r\nk = b'x' * (40 << 20)  # \xc3\xa9\r\n",
        b"# coding: latin-1\n\nk = b'x' * (40 << 20)  # \xe9",
    ],
)
def test_a_script_is_read_however_it_was_saved(tmp_path, source):
    _, report = explain(tmp_path, source)
    assert [(step["name"], step["code"]) for step in report["steps"]] == [("train.py:3", "k = b'x' * (40 << 20)  # é")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the script"),
        (["missing.py"], "there is no script 'missing.py'"),
        (["--pretend-gpu", "big", "train.py"], "such as 16GB"),
        (["--pretend-gpu", "16", "train.py"], "with a unit"),
        (["--json", "train.py"], "a file for the report before the script"),
        (["--html", "nowhere/r.html", "train.py"], "cannot write"),
        (["--json", "train", "train"], "would overwrite the script"),
    ],
)
def test_a_bad_command_is_refused_before_the_script_runs(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name in ("train.py", "train"):
        (tmp_path / name).write_text("print('ran')")
    with pytest.raises(SystemExit, match="2"):
        main(["explain", *arguments])
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out
