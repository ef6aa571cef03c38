"""What each stage does to the rows, in a plain loop and under a loader."""

import collections
import itertools
import pickle

import numpy as np
import pyarrow as pa
import pytest

import stoker
from stoker.streams import blocks
from tests.streams.corpus import id_of, ids, rows, write_corpus

ROWS = rows(0, 200)


def loaded(stream, **options):
    with stoker.Loader(stream, None, **{"workers": 0, "lanes": 1, **options}) as loader:
        return list(loader)


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "jsonl.gz", "tar"])
def test_a_plain_loop_gives_the_rows_in_file_order(tmp_path, kind):
    assert list(map(id_of, stoker.stream(write_corpus(tmp_path, kind)))) == list(range(200))


def doubled(batch):
    return {"id": [2 * each for each in batch["id"]]}


@pytest.mark.parametrize("run", [list, loaded, lambda stream: loaded(stream, workers=2)])
def test_stages_equal_their_plain_python(run):
    stream = (
        stoker.stream(ROWS)
        .filter(lambda row: row["id"] % 3)
        .map(doubled, batch_size=7)
        .flat_map(lambda row: range(row["id"] % 4))
        .map(lambda number: number + 1)
    )
    assert run(stream) == [each + 1 for at in range(200) if at % 3 for each in range(2 * at % 4)]


def test_flat_map_may_change_and_yield_one_dict():
    def crops(row):
        for row["crop"] in range(3):
            yield row

    assert [row["crop"] for row in stoker.stream(rows(0, 2)).flat_map(crops)] == [0, 1, 2] * 2


def test_a_filter_that_leaves_nothing_of_many_rows_is_warned_of(monkeypatch):
    monkeypatch.setattr(blocks, "_SUSPICIOUS_ROWS", 500)
    with pytest.warns(stoker.StokerWarning, match="none of [0-9,]+ consecutive rows"):
        assert list(stoker.stream(range(900)).filter(lambda number: number > 898)) == [899]


def test_a_stream_is_not_changed_by_its_methods_and_survives_a_pickle(tmp_path):
    stream = stoker.stream(write_corpus(tmp_path, "parquet"))
    stream.shuffle().filter(bool).repeat().take(3)
    assert list(pickle.loads(pickle.dumps(stream))) == ROWS


def test_each_seed_epoch_and_pass_has_an_order_of_its_own():
    stream = stoker.stream(ROWS).shuffle(1)
    with stoker.Loader(stream, 10, workers=0) as loader:
        epochs = [ids(loader), ids(loader)]
        loader.set_epoch(0)
        assert ids(loader) == epochs[0]
    twice = [row["id"] for row in stream.repeat(2)]
    orders = [*epochs, twice[200:], ids(stoker.Loader(stream.shuffle(2), 10)), ids(stoker.Loader(stream, 10, seed=5))]
    assert all(sorted(order) == list(range(200)) for order in orders)
    assert len(set(map(tuple, orders))) == len(orders)


def test_shards_that_are_sorted_by_label_give_mixed_batches(tmp_path):
    stream = stoker.stream(write_corpus(tmp_path, "jsonl.gz", sizes=[50] * 40)).shuffle()
    labels = [len(set(batch["id"] // 50)) for batch in stoker.Loader(stream, 64, drop_last=True)]
    assert np.mean(labels) > 20


def test_only_counted_streams_have_a_length(tmp_path):
    parquet, lines = (stoker.stream(write_corpus(tmp_path / kind, kind)) for kind in ("parquet", "jsonl"))
    counted = [parquet, parquet.map(str).repeat(2), parquet.take(9).take(30), lines.filter(bool).repeat().take(450)]
    assert [len(each) for each in counted] == [sum(1 for _ in each) for each in counted] == [200, 400, 9, 450]
    assert len(stoker.Loader(parquet, 32)) == 7
    for each in (lines, parquet.filter(bool), parquet.repeat(), stoker.Loader(lines, 4)):
        with pytest.raises(TypeError, match=r"no length.*repeat\(\).take\(n\)"):
            len(each)


def test_a_mix_keeps_its_weights_before_any_filter_and_applies_each_inputs_own_stages():
    first = stoker.stream(range(10)).map(lambda _: "a")
    second = stoker.stream(range(1000)).filter(lambda number: number % 2).map(lambda _: "b")
    counts = collections.Counter(stoker.mix([first, second], [3, 2]).repeat().take(4000))
    assert counts == pytest.approx({"a": 3000, "b": 1000}, abs=5)


def test_a_mix_ends_with_its_first_input_that_ends():
    found = list(stoker.mix([stoker.stream(range(10)), stoker.stream(range(100, 900))], [1, 1]))
    assert [each for each in found if each < 100] == list(range(10))
    assert len(found) in (19, 20, 21)


def test_pack_loses_no_token_and_bucket_keeps_its_budget():
    documents = stoker.stream(range(1, 300)).shuffle().map(lambda number: [number] * (number % 41 + 1))
    with stoker.Loader(documents.pack(32), 4, workers=2) as loader:
        tokens = np.concatenate([batch["tokens"][batch["segment_ids"] > 0] for batch in loader])
    assert sorted(tokens.tolist()) == sorted(itertools.chain.from_iterable(documents))
    batches = loaded(documents.map(lambda each: {"ids": np.array(each)}).bucket(lambda row: len(row["ids"]), 128))
    assert max(batch["ids"].size for batch in batches) <= 128
    assert sorted(row[0] for batch in batches for row in batch["ids"]) == list(range(1, 300))


@pytest.mark.parametrize("stream", [stoker.stream(range(0)), stoker.stream(range(20)).filter(lambda _: False)])
def test_a_stream_without_rows_is_empty_and_cannot_repeat(stream):
    assert loaded(stream, lanes=4) == []
    with pytest.raises(stoker.ShardError, match="repeat"):
        loaded(stream.repeat(), lanes=4)


NUMBERS = stoker.stream(range(9))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: NUMBERS.take(3).filter(bool), ValueError, "Put take last"),
        (lambda: NUMBERS.take(3).repeat(), ValueError, "Put take last"),
        (lambda: NUMBERS.map("text"), TypeError, "takes a function"),
        (lambda: NUMBERS.pack(0), ValueError, "length"),
        (lambda: NUMBERS[0], TypeError, "cannot be indexed.*Trainer"),
        (lambda: stoker.mix([NUMBERS.pack(4), NUMBERS], [1, 1]), ValueError, "after mix"),
        (lambda: stoker.mix([NUMBERS, range(3)], [1, 1]), TypeError, r"streams\[1\] is a range"),
        (lambda: stoker.mix([NUMBERS], [1, 1]), ValueError, "weight"),
        (lambda: stoker.stream(pa.table({"a": [1]})), TypeError, "A Table is neither"),
        (lambda: stoker.stream(collections.OrderedDict(train=ROWS)), TypeError, "one split"),
        (
            lambda: list(NUMBERS.map(lambda _: {"input_ids": np.ones((1, 5))}).bucket(len, 9)),
            ValueError,
            "return_tensors",
        ),
        (lambda: stoker.stream([]), ValueError, "empty"),
        (lambda: stoker.stream(range(3), columns="a"), TypeError, "read by index"),
        (lambda: list(NUMBERS.flat_map(str)), TypeError, "returned a str"),
        (lambda: list(NUMBERS.map(lambda some: some[1:], batch_size=4)), ValueError, "an item for each"),
        (lambda: loaded(NUMBERS, seeding="worker"), ValueError, "Leave out seeding"),
        (lambda: list(stoker.Loader(NUMBERS.bucket(int, 9), 4)), ValueError, "batch_size=None"),
        (lambda: stoker.Loader(range(4), lanes=2), ValueError, "lanes is for a stoker.stream"),
    ],
)
def test_misuse_is_refused_with_the_cure(build, error, message):
    with pytest.raises(error, match=message):
        build()
