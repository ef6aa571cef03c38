import collections

import numpy as np
import pytest

from stoker.streams.buckets import bucket, checked_length


def one_batch(rows):
    (batch,) = bucket(rows, [1] * len(rows), 100)
    return batch


def examples(lengths):
    return [
        {"input_ids": [number + 1] * size, "attention_mask": [1] * size, "labels": [number] * size}
        for number, size in enumerate(lengths)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_every_row_comes_once_in_a_batch_that_keeps_to_the_budget(seed):
    rng = np.random.default_rng(seed)
    budget = int(rng.integers(1, 200))
    lengths = rng.integers(0, budget + 1, rng.integers(1, 80)).tolist()
    rows = [{"number": number, "name": str(number), "ids": [7] * size} for number, size in enumerate(lengths)]
    batches = bucket(rows, lengths, budget)
    assert sorted(number for batch in batches for number in batch["number"]) == list(range(len(rows)))
    for batch in batches:
        own = [lengths[number] for number in batch["number"]]
        assert batch["ids"].size <= budget
        assert batch["ids"].dtype == np.int64
        assert batch["ids"].tolist() == [[7] * size + [0] * (max(own) - size) for size in own]
        assert batch["lengths"].tolist() == own
        assert batch["name"] == list(map(str, batch["number"]))


def test_batches_have_little_padding_and_do_not_come_in_order_of_length():
    lengths = np.random.default_rng(0).integers(1, 512, 1000).tolist()
    batches = bucket(examples(lengths), lengths, 4096)
    assert sum(lengths) / sum(batch["input_ids"].size for batch in batches) > 0.95
    widths = [batch["input_ids"].shape[1] for batch in batches]
    assert abs(np.corrcoef(widths, range(len(widths)))[0, 1]) < 0.4


def test_a_fine_tuning_batch_equals_that_of_transformers():
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[pad]": 0}, "[pad]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[pad]")
    expected = transformers.DataCollatorForSeq2Seq(tokenizer, return_tensors="np")(examples([5, 3, 1]))
    np.testing.assert_equal(bucket(examples([5, 3, 1]), [5, 3, 1], 15), [dict(expected)])


def test_unsigned_labels_are_widened_to_hold_the_ignored_label():
    batch = one_batch([{"labels": np.array([255, 1], np.uint8)}, {"labels": np.array([2], np.uint8)}])
    assert batch["labels"].tolist() == [[255, 1], [2, -100]]


@pytest.mark.parametrize("shape", [lambda t: (t,), lambda t: (t, 4), lambda t: (2, t), lambda t: (1, 4, t)])
def test_audio_is_padded_along_its_axis_of_time(shape):
    long, short = np.ones(shape(9), np.float32), np.ones(shape(6), np.float32)
    rows = [{"audio": {"array": each, "sampling_rate": 16_000}} for each in (long, short)]
    (batch,) = bucket(rows, [9, 6], 18)
    padded = np.pad(short, [(0, most - size) for most, size in zip(long.shape, short.shape, strict=True)])
    np.testing.assert_array_equal(batch["audio"]["array"], np.stack([long, padded]), strict=True)
    assert batch["audio"]["sampling_rate"].tolist() == [16_000] * 2
    assert batch["lengths"].tolist() == [9, 6]


def test_tensors_stay_tensors_of_their_type():
    torch = pytest.importorskip("torch")
    batch = one_batch([{"x": torch.ones(size, dtype=torch.bfloat16), "y": torch.tensor(size)} for size in (2, 1)])
    assert (batch["x"].dtype, batch["x"].tolist()) == (torch.bfloat16, [[1, 1], [1, 0]])
    assert torch.equal(batch["y"], torch.tensor([2, 1]))


def test_rows_may_be_sequences_or_tuples_of_fields():
    assert one_batch([[1, 2], [3]]).tolist() == [[1, 2], [3, 0]]
    pair = collections.namedtuple("pair", "ids name")
    batch = one_batch([pair([1, 2], "a"), pair([], "b")])
    assert (batch.ids.tolist(), batch.name) == ([[1, 2], [0, 0]], ["a", "b"])


def test_fields_that_are_not_numbers_stay_lists_and_a_missing_one_is_none():
    batch = one_batch([{"words": ["a", "b"], "score": 1, "lengths": 5}, {"words": [], "lengths": 6}])
    assert (batch["words"], batch["score"], batch["lengths"].tolist()) == ([["a", "b"], []], [1, None], [5, 6])


def test_no_rows_make_no_batches():
    assert bucket([], [], 8) == []


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([[1, 2], None], "a sequence of numbers in some rows and None"),
        ([[1, None], [1]], "other values among its numbers"),
        ([np.ones((2, 5)), np.ones((1, 6))], "along one axis"),
        ([np.ones((1, 5)), np.ones(5)], "along one axis"),
        ([[2**60 + 1], [0.5]], "would change some of the values"),
    ],
)
def test_a_field_that_cannot_be_padded_is_named(values, words):
    with pytest.raises(ValueError, match=rf"The field \['x'\].*{words}"):
        one_batch([{"x": each} for each in values])


def test_a_length_is_any_integer_up_to_the_budget():
    assert [checked_length(each, 8) for each in (0, np.int32(3), 8)] == [0, 3, 8]
    with pytest.raises(ValueError, match=r"length 9 does not fit into max_tokens=8.*filter"):
        checked_length(9, 8)
    with pytest.raises(ValueError, match="at least 0, not -1"):
        checked_length(-1, 8)
    for length in (1.5, None, True, [1]):
        with pytest.raises(TypeError, match="length_of must return an integer"):
            checked_length(length, 8)
