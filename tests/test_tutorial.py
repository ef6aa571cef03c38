"""Follow the tutorial as a reader would: save its script, run its commands and apply its changes."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.support import ROOT

BLOCKS = re.findall(r"```(python script|sh|diff)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)


def blocks(kind):
    return [text for its_kind, text in BLOCKS if its_kind == kind]


def changed(script, diff):
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
    assert script.count(old) == 1
    return script.replace(old, new)


def losses(output):
    found = re.findall(r"^epoch \d: .* loss (.*)", output, re.MULTILINE)
    assert len(found) == 3
    return found


@pytest.mark.timeout(400)
def test_each_step_does_what_the_tutorial_says(tmp_path):
    def run(script, *arguments):
        (tmp_path / "train.py").write_text(script.replace("range(256)", "range(32)").replace("loss < 0.1", "loss < 1"))
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    [script], (_, doctor, unedited), (swap, workers, report) = map(blocks, ("python script", "sh", "diff"))
    slow = run(script, "-m", *shlex.split(doctor))
    assert "Verdict: " in slow and "ColorJitter (torchvision)" in slow
    tried = run(script, "-m", *shlex.split(unedited))
    assert ": taken" in tried
    swapped = changed(script, swap)
    inline = run(swapped, "train.py")
    finished = run(changed(changed(swapped, workers), report), "train.py")
    assert losses(slow) != losses(inline) == losses(tried)
    assert losses(finished)[0] == losses(inline)[0]
    assert "Verdict: " in finished and (tmp_path / "report.html").exists()
