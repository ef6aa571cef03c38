import collections
import itertools
import os
import pickle
import re
import struct
import tracemalloc

import numpy as np
import pytest
import torch

import stoker
from stoker.errors import StokerWarning
from stoker.sources import TokenShards, write_tokens
from stoker.sources.tokens import index as tokens_index
from stoker.sources.tokens import packing as tokens_packing
from stoker.system import mapped
from tests.support import descriptors

BOS = 50256
PACKINGS = ["bos", "stream", "best_fit"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/stoker/tokens"


def numbered(lengths, first=100_000, lead=0):
    """Every token but BOS is unique, and one more than the token before it in its document."""
    tokens = np.arange(first, first + lead + sum(lengths))
    tokens[lead + np.cumsum(lengths) - lengths] = BOS
    return tokens


def small(seed=0, size=5000):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(size) < 0.05, BOS, rng.integers(0, BOS, size))


def written(path, tokens):
    write_tokens(path, tokens)
    return path


def documents_of(tokens):
    return np.split(tokens, np.flatnonzero(tokens == BOS))[1:]


def packed_by_hand(tokens, width):
    rows, row = [], []
    for document in documents_of(tokens):
        row += document[: width - len(row)].tolist()
        if len(row) == width:
            rows.append(row)
            row = []
    return rows


def random_shards(folder, seed):
    rng = np.random.default_rng(seed)
    shards = [
        numbered(rng.integers(1, rng.choice([3, 20, 90]), rng.integers(1, 150)), 100_000 * (at + 1), rng.integers(4))
        for at in range(3)
    ]
    shards[1] = np.concatenate([shards[1], numbered([50], 900_000)])
    return shards, [written(folder / f"{at}.bin", tokens) for at, tokens in enumerate(shards)], int(rng.integers(1, 40))


@pytest.mark.parametrize("seed", range(12))
def test_bos_and_stream_rows_are_those_of_a_plain_loop(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(tokens_index, "_SCANNED_AT_ONCE", 37)
    shards, paths, seq_len = random_shards(tmp_path, seed)
    windows = [each[at : at + seq_len + 1].tolist() for each in shards for at in range(0, len(each) - seq_len, seq_len)]
    total = sum(map(len, shards))

    source = TokenShards(paths, seq_len)
    assert source[:].tolist() == [row for each in shards for row in packed_by_hand(each, seq_len + 1)]
    assert (source.total_tokens, source.dropped_tokens) == (total, total - source[:].size)
    source = TokenShards(paths, seq_len, "stream")
    assert source[:].tolist() == [row.tolist() for row in source] == windows
    assert source.dropped_tokens == sum(
        (len(each) - 1) % seq_len if len(each) > seq_len else len(each) for each in shards
    )


def check_best_fit(source, shards):
    """Returns the share that is dropped of the documents that fit a row, and how many of those go on in another."""
    rows, width = source[:], len(source[0])
    assert (rows[:, 0] == BOS).all()
    assert ((np.diff(rows) == 1) | (rows[:, 1:] == BOS) | (rows[:, :-1] == BOS)).all()
    body = rows[rows != BOS]
    assert len(np.unique(body)) == len(body)
    documents = [document for each in shards for document in documents_of(each)]
    whole_rows = {row.tobytes() for row in rows.astype(np.int64)}
    long = [document for document in documents if len(document) >= width]
    assert all(document[:width].tobytes() in whole_rows for document in long)
    openings = [document[1] for document in documents if len(document) > 1]
    rests = np.count_nonzero(~np.isin(rows[:, 1:][(rows[:, :-1] == BOS) & (rows[:, 1:] != BOS)], openings))
    short = sum(len(document) for document in documents if len(document) < width)
    kept = source.total_tokens - source.dropped_tokens
    assert len(body) < kept <= rows.size - rests
    assert rests or kept <= rows.size
    return 1 - (kept - len(long) * width) / max(1, short), rests


@pytest.mark.parametrize("seed", range(12))
def test_best_fit_rows_hold_stretches_of_documents_and_no_token_twice(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(tokens_packing, "_WINDOW", 23)
    shards, paths, seq_len = random_shards(tmp_path, seed)
    check_best_fit(TokenShards(paths, seq_len, "best_fit"), shards)


@pytest.mark.parametrize("seq_len", [1024, 2048, 8192])
def test_best_fit_drops_under_2_percent_of_web_like_documents_and_splits_none(tmp_path, seq_len):
    tokens = numbered(np.random.default_rng(0).lognormal(6, 1.1, 2000).astype(int) + 2)
    source = TokenShards(written(tmp_path / "a.bin", tokens), seq_len, "best_fit")
    dropped, rests = check_best_fit(source, [tokens])
    assert dropped < 0.02
    assert rests == 0
    assert source.dropped_tokens == len(tokens) - source[:].size


@pytest.mark.parametrize("window", [50, 16_384])
@pytest.mark.parametrize("lengths", [(60, 61), (55, 100), (34, 36)])
def test_best_fit_carries_cut_documents_on_where_no_choice_of_them_fits(tmp_path, monkeypatch, lengths, window):
    monkeypatch.setattr(tokens_packing, "_WINDOW", window)
    tokens = numbered(np.random.default_rng(0).integers(*lengths, 600))
    source = TokenShards(written(tmp_path / "a.bin", tokens), 99, "best_fit")
    dropped, rests = check_best_fit(source, [tokens])
    assert dropped < 0.02
    assert rests
    body = np.count_nonzero(source[:] != BOS)
    assert 0 <= 600 - (len(tokens) - source.dropped_tokens - body) <= 3  # The BOS tokens of the unfinished row.


def test_the_rows_that_saved_states_count_stay_the_same(tmp_path):
    source = TokenShards(written(tmp_path / "a.bin", numbered([3, 9, 4, 2, 5, 1, 4, 2], 1)), 5, "best_fit")
    assert np.where(source[:] == BOS, 0, source[:]).tolist() == [
        [0, 5, 6, 7, 8, 9],
        [0, 14, 15, 16, 0, 18],
        [0, 20, 21, 22, 23, 0],
        [0, 26, 27, 28, 0, 30],
    ]


@pytest.mark.parametrize("packing", PACKINGS)
def test_segment_ids_and_positions_restart_at_each_document(tmp_path, packing):
    path = written(tmp_path / "a.bin", small(size=150_000))
    batch = TokenShards(path, 64, packing, segment_ids=True, positions=True)[:]
    assert np.array_equal(batch["tokens"], TokenShards(path, 64, packing)[:])
    for row, segments, positions in zip(*(each[::29].tolist() for each in batch.values()), strict=True):
        assert segments == list(itertools.accumulate(row[1:], lambda n, token: n + (token == BOS), initial=1))
        assert positions == list(itertools.accumulate(row[1:], lambda n, token: (n + 1) * (token != BOS), initial=0))
    assert list(TokenShards(path, 64, packing, positions=True)[0]) == ["tokens", "positions"]


def test_the_writer_writes_llm_c_s_two_formats(tmp_path):
    write_tokens(tmp_path / "a.bin", [[BOS, 1], [], np.array([BOS, 2], np.uint16)])
    write_tokens(tmp_path / "new/b.bin", torch.tensor([128_000, 3]))
    write_tokens(tmp_path / "c.bin", iter([4, 5]), dtype="uint32")
    assert (tmp_path / "a.bin").read_bytes() == struct.pack("<3i1012x4H", 20240520, 1, 4, BOS, 1, BOS, 2)
    assert (tmp_path / "new/b.bin").read_bytes() == struct.pack("<3i1012x2I", 20240801, 7, 2, 128_000, 3)
    assert (tmp_path / "c.bin").read_bytes() == struct.pack("<3i1012x2I", 20240801, 7, 2, 4, 5)


@pytest.mark.parametrize(
    ("tokens", "dtype", "message"),
    [
        ([-1], None, "-1 does not fit"),
        ([70_000], "uint16", "70000"),
        ([1.5], None, "integers"),
        ([1], "int64", "uint16"),
    ],
)
def test_the_writer_refuses_what_does_not_fit_and_keeps_the_old_file(tmp_path, tokens, dtype, message):
    before = written(tmp_path / "a.bin", [1, 2]).read_bytes()
    with pytest.raises((ValueError, TypeError), match=message):
        write_tokens(tmp_path / "a.bin", tokens, dtype)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize("packing", PACKINGS)
def test_every_format_gives_the_same_rows_alone_or_together(tmp_path, packing):
    tokens, folder = small(), tmp_path / "data [1]"
    expected = TokenShards(written(folder / "a.bin", tokens), 16, packing)[:]
    write_tokens(folder / "b.BIN", tokens, "uint32")
    np.save(folder / "c.npy", tokens)
    tokens.astype("u2").tofile(folder / "d.bin")
    for junk in ("._a.bin", "README.md"):
        (folder / junk).write_text("junk")
    together = TokenShards(folder, 16, packing, file_dtype="uint16")
    order = np.random.default_rng(0).permutation(len(together))
    assert together[0].dtype == np.int32
    assert np.array_equal(together[order], np.tile(expected, (4, 1))[order])
    bare = TokenShards(folder / "d.bin", 16, packing, dtype=np.uint16)[:]
    assert bare.dtype == np.uint16
    assert np.array_equal(bare, expected)
    assert TokenShards(folder / "a.bin", 16, packing, dtype=torch.long)[[0]].dtype == np.int64


def test_paths_are_a_list_in_its_order_or_a_sorted_folder_or_glob(tmp_path):
    paths = tuple(str(written(tmp_path / f"data/{name}.bin", small())) for name in ("train_1", "train_2", "val"))
    assert TokenShards(tmp_path / "data", 8).paths == TokenShards(str(tmp_path / "**/*.bin"), 8).paths == paths
    assert TokenShards([paths[2], tmp_path / "data/train_*"], 8).paths == (paths[2], *paths[:2])


FAULTS = {
    "magic number 123": lambda data: struct.pack("<i", 123) + data[4:],
    "version 2": lambda data: data[:4] + struct.pack("<i", 2) + data[8:],
    "byte order": lambda data: np.frombuffer(data[:1024], "<i4").byteswap().tobytes() + data[1024:],
    "truncated": lambda data: data[:-3],
    "header ends": lambda data: data[:100],
    "empty": lambda data: b"",
    "wrong token count": lambda data: data + bytes(2),
    "says -1 tokens": lambda data: data[:8] + struct.pack("<i", -1) + data[12:],
    "no BOS": lambda data: data[:1024] + bytes(len(data) - 1024),
}


@pytest.mark.parametrize("dtype", [None, "int64"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_shard_is_named_when_the_source_opens(tmp_path, fault, dtype):
    good = written(tmp_path / "good.bin", small())
    (tmp_path / "bad.bin").write_bytes(FAULTS[fault](good.read_bytes()))
    with pytest.raises(ValueError, match=rf"bad\.bin.*{fault}"):
        TokenShards([good, tmp_path / "bad.bin"], 8, dtype=dtype)
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize(
    ("array", "cut", "message"),
    [(small().astype(">u2"), 0, "byte order"), (small() / 2, 0, "integers"), (small(), 8, "truncated")],
)
def test_a_bad_npy_file_is_named(tmp_path, array, cut, message):
    np.save(path := tmp_path / "bad.npy", array)
    os.truncate(path, path.stat().st_size - cut)
    with pytest.raises(ValueError, match=rf"bad\.npy.*{message}"):
        TokenShards(path, 8)


def test_bare_tokens_are_never_read_as_the_type_that_was_meant_for_the_output(tmp_path):
    small().astype("u2").tofile(bare := tmp_path / "bare.bin")
    for dtype in (None, "int32", "int64"):
        with pytest.raises(ValueError, match=r"bare\.bin.*file_dtype="):
            TokenShards(bare, 8, "stream", dtype=dtype)
    wide = written(tmp_path / "wide.bin", [BOS, 70_000, 1, 2])
    with pytest.raises(ValueError, match=r"bare\.bin.*unlike.*wide\.bin"):
        TokenShards([wide, bare], 2, dtype="uint16")
    with pytest.raises(ValueError, match=r"wide\.bin holds the token 70000"):
        TokenShards(wide, 2, dtype="uint16")[0]


def test_bad_arguments_are_named(tmp_path, monkeypatch):
    path = written(tmp_path / "data/a.bin", small())
    for missing in (tmp_path / "*.bin", tmp_path / "b.bin", tmp_path):
        with pytest.raises(FileNotFoundError, match=re.escape(str(missing))):
            TokenShards(missing, 8)
    for arguments, message in [
        (([], 8), "empty"),
        ((path, 0), "seq_len"),
        ((path, 8, "tight"), "packing"),
        ((path, 8, "bos", 128_000), "no BOS token 128000"),
        *(((path, 10**6, packing), "lower seq_len") for packing in PACKINGS),
    ]:
        with pytest.raises(ValueError, match=message):
            TokenShards(*arguments)
    with pytest.raises(TypeError, match="dtype"):
        TokenShards(path, 8, dtype="float32")
    with pytest.raises(ValueError, match="max_map_count"):
        monkeypatch.setattr(mapped, "most_mappings", lambda: 5004)
        TokenShards([path] * 3, 8)


@pytest.mark.parametrize("packing", ["bos", "best_fit"])
def test_an_index_is_built_once_and_again_only_if_it_or_its_shard_changed(tmp_path, cache, monkeypatch, packing):
    built, build = collections.Counter(), tokens_index._build
    monkeypatch.setattr(tokens_index, "_build", lambda *given: built.update([given[1].path[-5:]]) or build(*given))
    paths = [written(tmp_path / f"data/{name}.bin", small(size=20_000)) for name in "ab"]
    before = TokenShards(paths, 8, packing)[:]
    assert np.array_equal(TokenShards(paths, 8, packing)[:], before)
    assert built == {"a.bin": 1, "b.bin": 1}
    assert sorted(os.listdir(tmp_path / "data")) == ["a.bin", "b.bin"]

    times = paths[1].stat()
    with paths[1].open("r+b") as file:
        file.seek(20_000)
        file.write(np.full(500, BOS, "u2").tobytes())
    os.utime(paths[1], ns=(times.st_atime_ns, times.st_mtime_ns))
    after = TokenShards(paths, 8, packing)[:]
    assert built == {"a.bin": 1, "b.bin": 2}
    assert np.array_equal(after, TokenShards(paths, 8, packing, cache_dir=tmp_path / "other")[:])
    assert len(after) > len(before)

    indexes = list(cache.iterdir())
    assert len(indexes) == 2
    for index in indexes:
        index.write_bytes(index.read_bytes()[8:])
    assert np.array_equal(TokenShards(paths, 8, packing)[:], after)


@pytest.mark.parametrize("packing", ["bos", "best_fit"])
@pytest.mark.parametrize("other_seed", [0, 1])
def test_machines_with_their_own_shard_under_one_path_share_a_cache(tmp_path, cache, monkeypatch, packing, other_seed):
    path, build, inodes = written(tmp_path / "a.bin", small()), tokens_index._build, {}
    expected = TokenShards(path, 8, packing, cache_dir=tmp_path / "own")[:]

    def build_and_let_another_machine_open(index, *given):
        trailer, inodes[index] = build(index, *given), os.stat(index).st_ino
        monkeypatch.setattr(tokens_index, "_build", build)
        os.utime(written(path, small(other_seed)), (1, 1))
        TokenShards(path, 8, packing)
        return trailer

    monkeypatch.setattr(tokens_index, "_build", build_and_let_another_machine_open)
    assert np.array_equal(TokenShards(path, 8, packing)[:], expected)
    assert [os.stat(index).st_ino for index in inodes] == [*inodes.values()] != []
    assert len(os.listdir(cache)) == 1 + other_seed
    monkeypatch.setattr(tokens_index, "_build", None)
    assert len(TokenShards(path, 8, packing))


def test_the_writer_takes_documents_from_a_reused_buffer_or_an_array_of_objects(tmp_path):
    buffer = np.zeros(2, int)
    for documents in ((np.add(buffer, 1, out=buffer) for _ in range(2)), np.array([[1], [1, 2, 2]], object)):
        assert np.fromfile(written(tmp_path / "a.bin", documents), "u2", offset=1024).tolist() == [1, 1, 2, 2]


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path):
    path = written(tmp_path / "a.bin", small())
    with pytest.warns(StokerWarning, match="cache_dir="):
        assert TokenShards(path, 8, cache_dir=path / "cache")[:].tolist() == packed_by_hand(small(), 9)


@pytest.mark.parametrize("packing", ["bos", "best_fit"])
def test_indexing_takes_far_less_memory_than_the_shard(tmp_path, packing):
    path = written(tmp_path / "a.bin", np.tile(np.r_[BOS, np.ones(999)].astype("u2"), 16_000))
    tracemalloc.start()
    try:
        TokenShards(path, 1999, packing)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()


def test_many_shards_take_no_descriptors(tmp_path):
    path, before = written(tmp_path / "a.bin", small()), len(descriptors())
    source = TokenShards([path] * 1200, 8)
    assert len(descriptors()) <= before
    assert np.array_equal(source[-1], TokenShards(path, 8)[-1])


def test_a_pickle_holds_paths_and_refuses_a_shard_that_changed(tmp_path):
    source = TokenShards(path := written(tmp_path / "a.bin", small(size=100_000)), 8)
    data, rows = pickle.dumps(source), source[:]
    assert len(data) < 2000
    assert np.array_equal(pickle.loads(data)[:], rows)
    assert repr(pickle.loads(data)) == repr(source)
    assert f"{source.dropped_fraction:.1%} of 100,000 tokens dropped" in repr(source)
    write_tokens(path, small(1, 100_000))
    assert np.array_equal(source[:], rows)
    with pytest.raises(ValueError, match=r"a\.bin has changed"):
        pickle.loads(data)


def test_ranks_share_the_rows_and_resume(tmp_path):
    source = TokenShards(written(tmp_path / "a.bin", numbered([7] * 400)), 13)
    seen = []
    for rank in range(2):
        with stoker.Loader(source, 10, shuffle=True, shard=(rank, 2)) as loader:
            seen += itertools.islice(loader, 3)
            resumed = stoker.Loader(source, 10, shuffle=True, shard=(rank, 2))
            resumed.load_state_dict(loader.state_dict())
        seen += resumed
    assert sorted(np.concatenate(seen).tolist()) == source[:].tolist() != np.concatenate(seen).tolist()
