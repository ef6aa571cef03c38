import contextlib
import os
import random
import re
import subprocess
import sys

import psutil
import pytest
from tokenizers import ByteLevelBPETokenizer

from tests.streams.shards import write_jsonl, write_parquet
from tests.support import ROOT
from tests.torch.launch import TORCHRUN_ENV, torchrun


def write_inputs(folder):
    rng, words = random.Random(0), ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    prose = [" ".join((words * 5)[rng.randrange(10) :][: rng.randrange(40)]) for _ in range(600)]
    code = ["".join(f"x = {rng.choice(words)}()\n" for _ in range(rng.randrange(1, 9))) for _ in range(300)]
    for at in range(3):
        write_parquet(folder / f"prose/{at}.parquet", [{"text": each} for each in prose[at::3]], row_group_size=50)
        write_jsonl(folder / f"code/{at}.jsonl.gz", [{"text": each, "stars": at} for each in code[at::3]])
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(prose + code, 320, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))


def kill(launcher):
    """The launcher and its ranks, whose workers must then end by themselves."""
    ranks = psutil.Process(launcher.pid).children()
    launcher.kill()
    for rank in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.kill()


@pytest.mark.timeout(400)
def test_pretraining_is_killed_on_two_ranks_and_resumed_on_one_with_the_same_batches(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    write_inputs(tmp_path)

    def train(run, world, steps, kill_after=None):
        command = torchrun(tmp_path, world) if world > 1 else [sys.executable]
        command += [ROOT / "examples/pretrain_lm/train.py", run, "--steps", str(steps), "--seq-len", "32"]
        command += ["--tokenizer", "tokenizer.json", "--data", "prose", "3", "--data", "code/*.jsonl.gz", "1"]
        command += ["--init-method", f"file://{tmp_path}/store"]
        env, found = {**os.environ, **TORCHRUN_ENV, "HF_HUB_OFFLINE": "1"}, {}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path, env=env) as process:
            for line in process.stdout:  # It ends only when every process that has the pipe has.
                if step := re.fullmatch(rf"step (\d+): loss (\S+), batch (\w+), {world} rank\(s\)\n", line):
                    found[int(step[1])] = step[3], float(step[2])
                    if len(found) == kill_after:
                        kill(process)
        assert process.returncode == (-9 if kill_after else 0)
        return found

    killed = train("broken", 2, 10**6, kill_after=25)
    steps = max(killed) + 45
    resumed, unbroken = train("broken", 1, steps), train("unbroken", 1, steps)
    assert 20 < min(resumed) <= max(killed) + 2
    assert len({batch for batch, _ in unbroken.values()}) == steps
    for step, (batch, loss) in [*killed.items(), *resumed.items()]:
        assert (batch, loss) == (unbroken[step][0], pytest.approx(unbroken[step][1], rel=0.01))
    assert resumed[steps][1] < 0.5 * unbroken[1][1]
