import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker.errors import FetchError
from stoker.streams.listing import list_local


def is_tar(name):
    return name.endswith(".tar")


def put(path, size=1000, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data := random.Random(f"{path.name} {seed}").randbytes(size))
    os.utime(path, (10**9 + seed, 10**9 + seed))
    return data


def one(store, url):
    ((shard,),) = store.find([url], is_tar)
    return shard


def read(store, shard, start=0, stop=None):
    stop = shard.size if stop is None else stop
    fd, offset = store.open(shard, start, stop)
    try:
        return os.pread(fd, stop - start, offset)
    finally:
        os.close(fd)


def on_threads(function, items):
    with ThreadPoolExecutor(64) as pool:
        return list(pool.map(function, items))


def all_text(error):
    return "" if error is None else f"{error!r} {vars(error)} {all_text(error.__cause__)} {all_text(error.__context__)}"


def check_patterns(store, url, bucket):
    """Each finds at ``url`` what it finds on disk."""
    names = ["1.tar", "2.tar", "10.bin", ".h.tar", "a/3.tar", "a/b/4.tar", "a/b/5.txt", "a/.git/6.tar", "ab/7 +é.tar"]
    for size, name in enumerate([*names, "c/x[1].tar", "c/x1.tar", "_8.tar", "a/_temporary/0/9.tar"]):
        put(bucket / name, size)
    patterns = ["", "/", "/a", "/a/", "/1.tar", "/10.bin", "/*.tar", "/*", "/[12].tar", "/a*/*.tar", "/**/*.tar", "/**"]
    patterns += ["/a/**/*.txt", "/**/b", "/*/b/4.tar", "/.*.tar", "/c/x[1].tar", "/ab/7 +é.tar"]
    patterns += ["/_*.tar", "/a/_temporary", "/*/_temporary/**/*.tar"]
    for pattern, shards in zip(patterns, store.find([url + each for each in patterns], is_tar), strict=True):
        local = list_local(f"{bucket}{pattern}", is_tar)
        assert [each.name for each in shards] == [each.name.replace(str(bucket), url) for each in local], pattern
        assert [read(store, each) for each in shards] == [(bucket / each.name).read_bytes() for each in local]


def check_what_is_not_there(store, url, bucket):
    put(bucket / "texts/a.txt")
    for pattern, words in {
        "/no.tar": "{} does not exist",
        "-no/a.tar": "{} does not exist",
        "/*.parquet": "No shard matches {}",
        "/no/*.tar": "No shard matches {}",
        "/texts": "{} holds no shards",
    }.items():
        with pytest.raises(FetchError, match=re.escape(words.format(url + pattern))):
            store.find([url + pattern], is_tar)
