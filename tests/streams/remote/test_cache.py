import contextlib
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from stoker.streams.remote import cache as module
from stoker.streams.remote.cache import Cache
from tests.streams.remote.support import on_threads, one, put, read
from tests.support import wait_until

BLOCK = 4096
READ = """
import os, sys
from stoker.streams.remote.store import RemoteStore
store = RemoteStore({}, sys.argv[1], None, lambda text: print(text, file=sys.stderr))
((shard,),) = store.find([sys.argv[2]], bool)
print("ready", flush=True)
sys.stdin.readline()
for start in range(0, shard.size, step := int(sys.argv[3])):
    fd, offset = store.open(shard, start, start + step)
    sys.stdout.buffer.write(os.pread(fd, step, offset))
    os.close(fd)
"""


@contextlib.contextmanager
def rank(folder, url, step, before=()):
    """A process that has listed ``url``, and reads it once it is sent a line."""
    command = [*before, sys.executable, "-c", READ, str(folder), url, str(step)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        try:
            assert process.stdout.readline() == b"ready\n", process.stderr.read()
            yield process
        finally:
            process.kill()


def get(cache, key, size=BLOCK):
    """Whether it had to be fetched."""
    data, fills = random.Random(key).randbytes(size), []
    with open(cache.open(key, size, lambda fd: fills.append(os.pwrite(fd, data, 0))), "rb") as file:
        assert file.read() == data
    return bool(fills)


def entries(folder):
    return [path for path in folder.glob("ranges-1/*") if len(path.name) >= 64]


def test_the_entries_that_went_unused_longest_make_room(tmp_path):
    cache = Cache(str(tmp_path), 10 * BLOCK, pytest.fail)
    for age, key in enumerate("abcdefghij"):
        before = set(entries(tmp_path))
        assert get(cache, key)
        os.utime(*set(entries(tmp_path)) - before, (age, age))
    assert not get(cache, "a")
    assert get(cache, "k")
    assert [get(cache, key) for key in "adefghijkb"] == [False] * 9 + [True]


def test_many_users_keep_to_the_limit_together(tmp_path):
    def work(seed):
        rng, cache = random.Random(seed), Cache(str(tmp_path), 20 * BLOCK, pytest.fail)
        for _ in range(60):
            number = rng.randrange(40)
            get(cache, str(number), 1 + number * 400)
            with cache._ledger():
                sizes = {}
                for path in entries(tmp_path):
                    with contextlib.suppress(FileNotFoundError):
                        sizes[path.stem] = path.stat().st_size
                assert sum(sizes.values()) <= 20 * BLOCK

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert entries(tmp_path) and not list(tmp_path.rglob("*.partial"))


def test_a_lower_limit_holds_at_once_and_spares_the_files_of_others(tmp_path):
    for key in "abcd":
        get(Cache(str(tmp_path), None, pytest.fail), key)
    others = [tmp_path / name for name in ("mine", "a" * 64, "ranges-1/notes.partial", f"ranges-2/{'a' * 64}")]
    for path in others:
        put(path, 10 * BLOCK)
    get(Cache(str(tmp_path), 2 * BLOCK, pytest.fail), "d")
    assert 1 <= len(entries(tmp_path)) <= 2
    assert all(path.exists() for path in others)


def test_by_default_half_of_the_room_is_left(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(
        module.shutil, "disk_usage", lambda _: usage._replace(free=(20 - len(entries(tmp_path))) * BLOCK)
    )
    cache = Cache(str(tmp_path), None, pytest.fail)
    for key in range(30):
        get(cache, str(key))
    assert 8 <= len(entries(tmp_path)) <= 10


def test_a_disk_that_has_room_again_is_used_again(tmp_path, monkeypatch, said):
    cache, usage = Cache(str(tmp_path), None, said.append), shutil.disk_usage(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(module.shutil, "disk_usage", lambda _: usage._replace(free=0))
        assert [get(cache, "a"), get(cache, "a")] == [True, True]
    assert [get(cache, "a"), get(cache, "a")] == [True, False]
    assert all("No space left" in each for each in said)


def test_a_range_over_the_limit_is_served_and_evicts_nothing(tmp_path, said):
    cache = Cache(str(tmp_path), 2 * BLOCK, said.append)
    assert [get(cache, "a"), get(cache, "big", 3 * BLOCK), get(cache, "a")] == [True, True, False]
    assert len(entries(tmp_path)) == 1 and "cache_limit" in said[0]


def test_an_open_entry_outlives_the_folder(tmp_path):
    cache = Cache(str(tmp_path / "cache"), None, pytest.fail)
    with open(cache.open("a", 3, lambda fd: os.pwrite(fd, b"abc", 0)), "rb") as file:
        shutil.rmtree(tmp_path / "cache")
        assert file.read() == b"abc"
    assert [get(cache, "b"), get(cache, "b")] == [True, False]


def test_a_cut_entry_or_a_damaged_count_is_mended(tmp_path):
    get(cache := Cache(str(tmp_path), None, pytest.fail), "a")
    os.truncate(*entries(tmp_path), 10)
    (tmp_path / "ranges-1/used").write_bytes(b"\xff" * 50)
    assert [get(cache, "a"), get(cache, "a")] == [True, False]
    assert int((tmp_path / "ranges-1/used").read_text()) <= 2 * BLOCK


def test_ranks_fetch_each_range_once(tmp_path, web, bucket):
    data, url = put(bucket / "a.tar", 10_000), f"{web.url}/{bucket.name}/a.tar"
    with rank(tmp_path, url, 1000) as first, rank(tmp_path, url, 1000) as second:
        web.reset()
        web.latency = 0.03
        for process in first, second:
            process.stdin.write(b"\n")
        assert [process.communicate()[0] for process in (first, second)] == [data, data]
    assert web.bytes_sent == len(data)


@pytest.mark.parametrize("is_waiting", [True, False])
def test_a_killed_rank_leaves_no_lock_and_no_part(tmp_path, web, bucket, make_store, is_waiting):
    data, url = put(bucket / "a.tar"), f"{web.url}/{bucket.name}/a.tar"
    shard = one(store := make_store(), url)
    with ThreadPoolExecutor(1) as pool, rank(tmp_path / "cache", url, 1000) as victim:
        web.fail("stall")
        victim.stdin.write(b"\n")
        wait_until(lambda: [path for path in tmp_path.rglob("*.partial") if path.read_bytes()[:500] == data[:500]])
        if is_waiting:
            waiting = pool.submit(read, store, shard)
            assert not wait([waiting], 0.2).done
        victim.kill()
        victim.wait()
        assert waiting.result() == data if is_waiting else read(store, shard, 0, 10) == data[:10]
    assert not list(tmp_path.rglob("*.partial"))
    assert read(store, shard) == data


def test_a_full_disk_costs_one_warning(tmp_path, web, bucket):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=16k none "$0" && exec "$@"', str(tmp_path)]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    data = put(bucket / "a.tar", 50_000)
    fill = ["sh", "-c", 'cat /dev/zero 2>/dev/null >"$0/other"; exec "$@"', str(tmp_path)]
    with rank(tmp_path, f"{web.url}/{bucket.name}/a.tar", 5000, [*mount, *fill]) as process:
        out, warnings = process.communicate(b"\n")
    assert out == data
    assert warnings.count(b"\n") == 1 and b"No space left on device" in warnings


def test_without_a_folder_threads_still_share_a_fetch(tmp_path, web, bucket, make_store, said):
    (tmp_path / "cache").touch()
    data, store = put(bucket / "a.tar"), make_store()
    shard = one(store, f"{web.url}/{bucket.name}/a.tar")
    web.reset()
    web.fail(lambda: wait_until(lambda: sum(flight.threads for flight in store._flights.values()) == 16))
    assert on_threads(lambda _: read(store, shard), range(16)) == [data] * 16
    assert len(web.requests) == len(said) == 1
