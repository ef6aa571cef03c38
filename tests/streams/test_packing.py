import array
import pickle

import numpy as np
import pytest

import stoker
from stoker.sources import TokenShards
from stoker.streams.packing import ids_of, pack
from tests.streams.shards import write_jsonl, write_parquet


def numbered(lengths):
    """Documents in which no id comes twice, and none is 0."""
    return np.split(np.arange(1, sum(lengths) + 1, dtype=np.int32), np.cumsum(lengths)[:-1])


def segments_of(rows):
    for row in rows:
        for number in range(1, row["segment_ids"].max() + 1):
            yield row["tokens"][row["segment_ids"] == number].tolist()


def padding_of(rows):
    return np.mean([row["segment_ids"] == 0 for row in rows])


@pytest.fixture(scope="module")
def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[pad]": 0, "a": 1, "b": 2}, "[pad]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_padding(length=5)
    return tokenizer


@pytest.mark.parametrize("seed", range(40))
def test_every_token_comes_once_and_only_a_document_longer_than_a_row_is_split(seed):
    rng = np.random.default_rng(seed)
    length = int(rng.choice([1, 2, 7, 64]))
    documents = numbered([length, *rng.integers(0, 3 * length, rng.integers(0, 60))])
    rows = pack(documents, length)
    pieces = [each[at : at + length].tolist() for each in documents for at in range(0, len(each), length)]
    assert sorted(segments_of(rows)) == pieces
    for row in rows:
        assert {name: (each.shape, each.dtype) for name, each in row.items()} == dict.fromkeys(
            ("tokens", "segment_ids", "positions"), ((length,), np.int32)
        )
        sizes = np.bincount(row["segment_ids"])[1:]
        padding = [0] * (length - sizes.sum())
        assert row["segment_ids"].tolist() == [*np.arange(1, len(sizes) + 1).repeat(sizes), *padding]
        assert row["positions"].tolist() == [*(at for size in sizes for at in range(size)), *padding]
        assert row["tokens"][sizes.sum() :].tolist() == padding


def test_the_order_of_rows_is_the_one_that_saved_states_count():
    rows = pack(numbered([2, 7, 3, 1, 4]), 5)
    expected = [[1, 2, 10, 11, 12], [3, 4, 5, 6, 7], [8, 9, 0, 0, 0], [13, 14, 15, 16, 17]]
    assert [row["tokens"].tolist() for row in rows] == expected


def test_documents_without_tokens_make_no_rows():
    assert pack([], 8) == pack([ids_of([]), ids_of(np.array([]))], 8) == []


def test_segments_and_positions_agree_with_those_of_token_shards(tmp_path):
    documents = [np.array([1, *range(2, size + 1)], np.int32) for size in (3, 5, 2, 6)]
    (row,) = pack(documents, 16)
    np.save(tmp_path / "shard.npy", row["tokens"].astype(np.uint16))
    shards = TokenShards(
        tmp_path / "shard.npy", 15, "stream", 1, segment_ids=True, positions=True, cache_dir=tmp_path / "cache"
    )
    np.testing.assert_equal(row, shards[0])


@pytest.mark.parametrize("median", [50, 300, 1000, 8000])
def test_a_block_of_web_documents_has_under_a_hundredth_of_padding(median):
    rng, shares = np.random.default_rng(0), []
    for _ in range(10):
        lengths = rng.lognormal(np.log(median), 1, 20_000).astype(int)
        count = max(256, lengths.cumsum().searchsorted(rng.integers(450_000, 550_000)))
        shares.append(padding_of(pack([np.ones(size, np.int32) for size in lengths[:count]], 4096)))
    assert np.mean(shares) < 0.01


@pytest.mark.parametrize("kind", ["parquet", "jsonl.zst"])
def test_shards_of_web_documents_are_packed_whole_with_under_a_hundredth_of_padding(tmp_path, kind):
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(400), 1, 12_000).astype(int)
    text = rng.integers(ord("a"), ord("z"), 1 << 20, np.uint8).tobytes().decode()
    rows = [{"text": text[at * 37 : at * 37 + 4 * size]} for at, size in enumerate(lengths)]  # Four letters a token.
    for number in range(2):
        path, part = tmp_path / f"{number}.{kind}", rows[number::2]
        write_parquet(path, part, row_group_size=1000) if kind == "parquet" else write_jsonl(path, part)
    documents = stoker.stream(tmp_path).shuffle().filter(lambda row: len(row["text"]) >= 400)
    packed = documents.map(lambda row: np.ones(len(row["text"]) // 4, np.int32)).pack(4096)
    with stoker.Loader(packed, batch_size=8, workers=0) as loader:
        tokens = np.concatenate([np.count_nonzero(batch["segment_ids"], axis=1) for batch in loader])
    assert tokens.sum() == lengths[lengths >= 100].sum()
    assert tokens.mean() > 0.99 * 4096


def test_a_pickled_row_does_not_carry_its_block():
    row = pack(numbered([64] * 100), 64)[0]
    assert len(pickle.dumps(row)) < 2 * 3 * 64 * 4


@pytest.mark.parametrize(
    "row",
    [
        [5, 0, 7],
        (5, 0, 7),
        list(np.array([5, 0, 7])),
        np.array([5, 0, 7], ">u2"),
        np.array([[5, 0, 7]]),
        array.array("H", [5, 0, 7]),
        {"tokens": [5, 0, 7]},
        {"input_ids": [5, 0, 7], "labels": [5, 0, 7], "text": "a"},
        {"input_ids": [5, 0, 7], "labels": 1},
        {"input_ids": [9, 5, 0, 7], "attention_mask": [0, 1, 1, 1]},
    ],
    ids=repr,
)
def test_ids_are_taken_from_any_usual_form(row):
    np.testing.assert_array_equal(ids_of(row), np.array([5, 0, 7], np.int32), strict=True)


def test_a_tokenizers_padding_is_not_packed(tokenizer):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("torch")
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[pad]")
    for tensors in (None, "np", "pt"):
        row = wrapped("a b a", padding="max_length", max_length=5, return_tensors=tensors)
        assert ids_of(row).tolist() == [1, 2, 1]
    assert ids_of(tokenizer.encode("b a")).tolist() == [2, 1]


def test_a_buffer_that_the_user_fills_again_does_not_change_earlier_ids():
    buffer = np.ones(3, np.int32)
    ids = ids_of(buffer)
    buffer[:] = 2
    assert ids.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("row", "error", "words"),
    [
        ("some text", TypeError, "not the str 'some text'"),
        (b"bytes", TypeError, "not the bytes"),
        (None, TypeError, "not the NoneType"),
        ({"text": "a", "id": 1}, TypeError, r"only the fields \['text', 'id'\]"),
        ({"tokens": ["a", "b"]}, ValueError, "has 'a'"),
        ([1, -100], ValueError, "has -100"),
        (np.array([1, -100]), ValueError, "has -100"),
        ([1, 2**31], ValueError, "has 2147483648"),
        (np.array([1, 2**32 + 5]), ValueError, "has 4294967301"),
        ([1, 2.5], ValueError, "has 2.5"),
        (np.array([1.0]), ValueError, "has 1.0"),
        ([1, None], ValueError, "has None"),
        ([[1, 2], [3]], ValueError, r"has \[1, 2\]"),
        (np.zeros((2, 3), int), ValueError, r"shape \(2, 3\)"),
        ({"input_ids": [1, 2], "attention_mask": [0]}, ValueError, "attention_mask of 1"),
        ({"input_ids": [1, 2], "labels": [-100, 2]}, ValueError, "keeps only the ids"),
    ],
)
def test_a_row_that_is_not_ids_is_refused_with_the_cause_and_the_cure(row, error, words):
    with pytest.raises(error, match=rf"{words}.*map\(\)"):
        ids_of(row)
