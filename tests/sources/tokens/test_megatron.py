import pickle
import struct
from pathlib import Path

import numpy as np
import pytest

from stoker.sources import TokenShards, write_tokens
from stoker.sources.tokens import megatron
from tests.sources.tokens.megatron_files import write_megatron

BOS = 50256
PACKINGS = ["bos", "stream", "best_fit"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def corpus(seed=0, count=120):
    """Every token is its place in the corpus. Some documents are empty."""
    lengths = np.random.default_rng(seed).integers(0, 30, count)
    return np.split(np.arange(lengths.sum()), lengths.cumsum()[:-1])


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize(("seed", "dtype"), list(enumerate(["uint16", "int32", "int16", "int64"])))
def test_the_index_gives_the_rows_and_documents_that_bos_tokens_would(tmp_path, monkeypatch, packing, seed, dtype):
    monkeypatch.setattr(megatron, "_AT_ONCE", 7)
    documents = corpus(seed)
    prefix = write_megatron(tmp_path / "a", documents, dtype, sentence=4 + 9 * seed, modes=seed == 1)
    write_tokens(tmp_path / "marked.bin", [[BOS, *each[1:]] for each in documents if len(each)])
    options = {"seq_len": 15 + seed, "packing": packing, "segment_ids": True, "positions": True}
    source, marked = TokenShards(prefix, **options), TokenShards(tmp_path / "marked.bin", **options)
    found, expected = source[:], marked[:]
    assert source.dropped_tokens == marked.dropped_tokens
    assert np.array_equal(np.where(expected["tokens"] == BOS, BOS, found["tokens"]), expected["tokens"])
    assert (np.diff(found["tokens"])[found["positions"][:, 1:] > 0] == 1).all()
    assert found["tokens"].max() < BOS
    both = pickle.loads(pickle.dumps(TokenShards([tmp_path / "marked.bin", prefix, prefix], **options)))
    order = np.random.default_rng(0).permutation(len(both))
    for name, column in both[order].items():
        assert np.array_equal(column, np.concatenate([expected[name], found[name], found[name]])[order])
        assert name == "tokens" or np.array_equal(found[name], expected[name])


def test_a_pair_opens_once_by_either_name_its_prefix_its_folder_or_a_glob(tmp_path):
    (folder := tmp_path / "data").mkdir()
    prefix = write_megatron(folder / "web.v2_text_document", corpus())
    prefix.mkdir()
    rows = TokenShards(prefix, 8, "bos")[:]
    names = [f"{prefix}.bin", f"{prefix}.idx"]
    for paths in (*names, names, folder, folder / "*", folder / "*.bin", folder / "*.idx"):
        assert np.array_equal(TokenShards(paths, 8, "bos", dtype="int64")[:], rows)


def test_a_bin_whose_type_is_given_stays_bare_tokens(tmp_path):
    prefix = write_megatron(tmp_path / "a", [[*each, BOS] for each in corpus()])
    assert (TokenShards(f"{prefix}.bin", 8, "bos", file_dtype="uint16")[:][:, 0] == BOS).all()
    assert TokenShards(prefix, 8, "bos", file_dtype="uint16")[0][0] == 0
    with pytest.raises(ValueError, match=r"a\.idx says .* uint16, not int32"):
        TokenShards(f"{prefix}.bin", 8, file_dtype="int32")


def test_an_index_that_is_rewritten_gives_its_new_documents(tmp_path):
    prefix = write_megatron(tmp_path / "a", np.arange(60).reshape(-1, 10))
    assert TokenShards(prefix, 3, "bos")[:][:, 0].tolist() == [0, 10, 20, 30, 40, 50]
    write_megatron(tmp_path / "b", np.arange(60).reshape(-1, 20))
    (tmp_path / "b.idx").replace(tmp_path / "a.idx")
    assert TokenShards(prefix, 3, "bos")[:][:, 0].tolist() == [0, 20, 40]


def put(data, at, code, value):
    return data[:at] + struct.pack(code, value) + data[at + struct.calcsize(code) :]


FAULTS = [
    ("idx", lambda data: b"TNTIDX" + data[6:], "magic number"),
    ("idx", lambda data: put(data, 9, "<Q", 2), "version 2"),
    ("idx", lambda data: put(data, 17, "B", 7), "no integers"),
    ("idx", lambda data: put(data, 17, "B", 9), "no integers"),
    ("idx", lambda data: put(data, 18, "<Q", 1 << 60), "truncated"),
    ("idx", lambda data: data[:20], "truncated"),
    ("idx", lambda data: b"", "truncated"),
    ("idx", lambda data: data[:-8], "truncated"),
    ("idx", lambda data: data + b"\0", "counts are wrong"),
    ("idx", lambda data: put(data, 38, "<i", 9), "do not follow each other"),
    ("idx", lambda data: put(data, len(data) - 8, "<q", 5), "do not cover"),
    ("idx", lambda data: put(data, len(data) - 24, "<q", 1), "out of order"),
    ("bin", lambda data: data[:-2], "truncated"),
    ("bin", lambda data: data + bytes(2), "too long"),
]


@pytest.mark.parametrize(("suffix", "damage", "message"), FAULTS)
@pytest.mark.parametrize("name", ["a", "a.bin"])
def test_a_damaged_pair_is_named_when_it_opens(tmp_path, suffix, damage, message, name):
    path = Path(f"{write_megatron(tmp_path / 'a', np.arange(60).reshape(-1, 10))}.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=rf"a\.{suffix} .*{message}"):
        TokenShards(tmp_path / name, 8)


def test_an_index_without_its_tokens_is_named(tmp_path):
    Path(f"{write_megatron(tmp_path / 'a', corpus())}.bin").unlink()
    with pytest.raises(FileNotFoundError, match=r"a\.idx has no a\.bin"):
        TokenShards(tmp_path / "a", 8)
