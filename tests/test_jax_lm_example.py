import os
import re
import signal
import subprocess
import sys

from tests.support import ROOT


def test_the_language_model_is_killed_and_resumed_to_the_same_losses(tmp_path):
    variables = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "XDG_CACHE_HOME": str(tmp_path)}

    def train(run, steps, kill_after=None):
        command = [sys.executable, ROOT / "examples/jax_lm/train.py", tmp_path / run, "--steps", str(steps)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={**os.environ, **variables}) as process:
            losses = {}
            for line in process.stdout:
                if found := re.fullmatch(r"step (\d+): loss (\S+) on 4 devices\n", line):
                    losses[int(found[1])] = float(found[2])
                    if len(losses) == kill_after:
                        process.kill()
        assert process.returncode == (-signal.SIGKILL if kill_after else 0)
        return losses

    killed = train("broken", 10**6, kill_after=25)
    steps = max(killed) + 45
    resumed, unbroken = train("broken", steps), train("unbroken", steps)
    assert 20 < min(resumed) <= max(killed) + 2
    assert killed.items() | resumed.items() <= unbroken.items()
    assert resumed[steps] == unbroken[steps] < 0.7 * unbroken[1]
