import os
import random


def is_tar(name):
    return name.endswith(".tar")


def put(path, size=1000, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data := random.Random(f"{path.name} {seed}").randbytes(size))
    os.utime(path, (10**9 + seed, 10**9 + seed))
    return data


def one(store, url):
    ((shard,),) = store.list([url], is_tar)
    return shard


def read(store, shard, start=0, stop=None):
    stop = shard.size if stop is None else stop
    fd, offset = store.open(shard, start, stop)
    try:
        return os.pread(fd, stop - start, offset)
    finally:
        os.close(fd)
