import pyarrow.dataset as ds
import pytest

import stoker
from stoker.errors import ShardError, StateError
from tests.streams.shards import write_parquet

FOLDERS = [
    "lang=en/n=007/big=1/odd=+1",
    "lang=en/n=0xFFFFFFFF/big=3000000000",
    "lang=a%2Fb c=d/more/n=-2/odd=",
    "lang=__HIVE_DEFAULT_PARTITION__/n=__HIVE_DEFAULT_PARTITION__",
]


def items(rows):
    return [list(row.items()) for row in rows]


@pytest.mark.parametrize("columns", [None, ["n", "id", "lang"], ["lang"], ["id"]])
def test_folders_give_the_columns_that_pyarrow_gives(tmp_path, columns):
    root = tmp_path / "run=1 [a]"
    for number, folder in enumerate(FOLDERS):
        write_parquet(root / folder / "x=1.parquet", [{"id": number}, {"id": 10 + number}])
    expected = ds.dataset(root, partitioning="hive").to_table(columns).to_pylist()
    rows = list(stoker.stream(root, columns=columns))
    assert rows == expected
    assert not columns or items(rows) == items(expected)


def test_only_folders_below_what_all_paths_name_count(tmp_path):
    for lang in "de", "en":
        write_parquet(tmp_path / f"run=1/lang={lang}/id=5/a.parquet", [{"id": "own"}])
    de, en = ({"id": "own", "lang": lang} for lang in ("de", "en"))
    for pattern, rows in {"lang=e*/**/*.parquet": [en], "lang={de,en}": [de, en], "lang=en": [{"id": "own"}]}.items():
        assert list(stoker.stream(f"{tmp_path}/run=1/{pattern}")) == rows
    with pytest.raises(ShardError, match=r"no column 'lng'.*\['id', 'lang'\]"):
        list(stoker.stream(tmp_path / "run=1", columns="lng"))


def test_a_state_is_refused_once_a_partition_has_another_value(tmp_path):
    write_parquet(tmp_path / "lang=en/a.parquet", [{"id": 1}, {"id": 2}])
    with stoker.Loader(stoker.stream(tmp_path), batch_size=2, workers=0) as loader:
        state = loader.state_dict()
        assert [list(batch["lang"]) for batch in loader] == [["en", "en"]]
    (tmp_path / "lang=en").rename(tmp_path / "lang=de")
    with stoker.Loader(stoker.stream(tmp_path), batch_size=2, workers=0) as loader, pytest.raises(StateError):
        loader.load_state_dict(state)
