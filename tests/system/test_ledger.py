import errno
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import pytest

from stoker.system.ledger import REFRESH_SECONDS, SILENCE_SECONDS, Ledger
from stoker.system.limits import usable_cores

JOIN = "from stoker.system.ledger import Ledger; ledger = Ledger(); ledger.update()\n"


class Clock:
    def __init__(self) -> None:
        self.ahead = 0.0

    def __call__(self) -> float:
        return time.monotonic() + self.ahead


@pytest.fixture(autouse=True)
def directory(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setenv("STOKER_LEDGER_DIR", str(tmp_path / "ledger"))
    return tmp_path / "ledger"


@pytest.fixture
def member() -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-c", JOIN + "print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.readline() == b"\n"
        yield process
        process.kill()


def test_two_processes_get_half_each(member: subprocess.Popen[bytes]) -> None:
    grant = Ledger().update()
    assert (grant.members, grant.cores) == (2, usable_cores() / 2)


def test_an_idle_loader_takes_no_share_until_it_returns() -> None:
    clock = Clock()
    train, validation = Ledger(clock=clock), Ledger(clock=clock)
    train.update()
    assert validation.update().members == 2
    train.leave()
    clock.ahead += REFRESH_SECONDS
    assert validation.update().cores == usable_cores()
    assert train.update().members == 2


def test_a_killed_member_is_cleared_away_even_before_it_is_reaped(
    member: subprocess.Popen[bytes], directory: Path
) -> None:
    member.kill()
    os.waitid(os.P_PID, member.pid, os.WEXITED | os.WNOWAIT)
    assert Ledger().update().members == 1
    assert os.listdir(directory) == []


def test_a_reused_pid_does_not_keep_an_entry_alive(member: subprocess.Popen[bytes], directory: Path) -> None:
    (entry,) = directory.iterdir()
    prefix, namespace, pid, started, token = entry.name.split("-")
    entry.rename(directory / f"{prefix}-{namespace}-{pid}-{int(started) - 1}-{token}")
    assert Ledger().update().members == 1
    assert os.listdir(directory) == []


def test_a_stopped_member_blocks_nobody_and_loses_its_share(member: subprocess.Popen[bytes]) -> None:
    member.send_signal(signal.SIGSTOP)
    clock = Clock()
    ledger = Ledger(clock=clock)
    assert ledger.update().members == 2
    clock.ahead += SILENCE_SECONDS + 1
    assert ledger.update().members == 1


def test_leaving_leaves_no_file_and_no_descriptor(directory: Path) -> None:
    descriptors = len(os.listdir("/proc/self/fd"))
    ledger = Ledger()
    ledger.update()
    assert len(os.listdir(directory)) == 1
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert directory.stat().st_mode & 0o777 == 0o700
    ledger.leave()
    ledger.leave()
    assert os.listdir(directory) == []


def test_a_forked_child_leaves_the_entry_alone_and_exit_removes_it(directory: Path) -> None:
    script = """
import os
if os.fork() == 0:
    print(ledger.update().members)
    ledger.leave()
    raise SystemExit
os.wait()
print(len(os.listdir(os.environ["STOKER_LEDGER_DIR"])))
"""
    assert subprocess.check_output([sys.executable, "-c", JOIN + script], text=True).split() == ["2", "1"]
    assert os.listdir(directory) == []


@pytest.mark.parametrize("change", [{"version": 2}, {"cpus": []}, {"held_bytes": "much"}, {"quota": -1}, None])
def test_a_damaged_or_newer_entry_is_ignored(directory: Path, change: dict[str, object] | None) -> None:
    other = Ledger()
    other.update()
    (entry,) = directory.iterdir()
    entry.write_text(json.dumps(json.loads(entry.read_text()) | change) if change else '{"vers')
    assert Ledger().update().members == 1
    assert entry.exists()


@pytest.mark.parametrize("fault", ["symlink", "open to all", "another owner", "a file", "full"])
def test_an_unfit_directory_is_not_used(
    directory: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, fault: str
) -> None:
    def no_space(*args: object, **kwargs: object) -> None:
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "symlink":
        (tmp_path / "target").mkdir(0o700)
        directory.symlink_to(tmp_path / "target")
    elif fault == "open to all":
        directory.mkdir()
        directory.chmod(0o777)
    elif fault == "another owner":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    elif fault == "a file":
        directory.touch()
    else:
        monkeypatch.setattr(os, "replace", no_space)
    ledger = Ledger()
    assert ledger.update().cores == usable_cores()
    assert ledger.problem is not None and "not shared" in ledger.problem
    assert list(tmp_path.rglob("stoker-*")) == []
    ledger.leave()
