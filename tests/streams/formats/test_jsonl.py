import codecs
import json
import random

import pytest

from stoker.errors import ShardError
from tests.streams.formats.reading import RangeStore, opened, read
from tests.streams.shards import compress, write_bytes, write_jsonl

NAMES = ["a.jsonl", "a.jsonl.zst"]


def write(path, data):
    return write_bytes(path, compress(data, path))


@pytest.mark.parametrize("name", NAMES)
def test_values_are_those_of_json(tmp_path, name):
    values = [
        *("123456789012345678901234567890", "-9223372036854775809", "-0", "-0.0", "1.0", "1E400", "1e-400", "0.1"),
        *("NaN", "-Infinity", "null", "true", "[[], {}]", '{"a": 1, "a": 2}', "2.2250738585072011e-308"),
        *(r'"\ud800"', r'"\ud83d\ude00"', r'"\u0000\/"', '"\u2028\x85é"'),
    ]
    lines = [f'{{"v": {value}}}' for value in values]
    assert repr(read(write(tmp_path / name, "\n".join(lines).encode()))) == repr(list(map(json.loads, lines)))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "text",
    [
        b'{"a": 1}\r\n{"a": 2}\r\n',
        b'{"a": 1}\n{"a": 2}',
        codecs.BOM_UTF8 + b'{"a": 1}\n' + codecs.BOM_UTF8 + b'{"a": 2}\n',
        codecs.BOM_UTF8 + b'\r\n{"a": 1}\n \t\r\n\n  {"a":\r2} \n\n ',
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, name, text):
    assert read(write(tmp_path / name, text)) == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("text", [b"", b"\n", b" \r\n ", codecs.BOM_UTF8])
def test_a_file_without_lines_has_no_rows(tmp_path, name, text):
    assert read(write(tmp_path / name, text)) == []


@pytest.mark.parametrize("seed", range(4))
def test_every_line_belongs_to_one_extent_wherever_the_cuts_fall(tmp_path, seed):
    rng = random.Random(seed)
    rows = [{"n": "é" * rng.randrange(20)} for _ in range(8)]
    text = "".join(json.dumps(row, ensure_ascii=False) + rng.choice(["\n", "\r\n", "\n\n", "\n \n"]) for row in rows)
    path = write_bytes(
        tmp_path / "a.jsonl", codecs.BOM_UTF8 * (seed % 2) + (text if seed < 2 else text.strip()).encode()
    )
    for step in (1, 2, 3, 7, 30, 100):
        assert read(path, step=step) == read(path, step=step, store=RangeStore()) == rows


def test_a_line_may_span_many_extents(tmp_path):
    rows = [{"n": "x" * length} for length in (10, 3_000_000, 10, 70_000, 10, 700_000)]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    assert read(path, step=100_000) == read(path, step=100_000, store=RangeStore()) == rows


def test_an_extent_fetches_little_more_than_its_own_bytes(tmp_path):
    path, store = write_jsonl(tmp_path / "a.jsonl", [{"n": "x" * 990}] * 3000), RangeStore()
    with opened(path, 1_000_000, 2_000_000, store=store) as contents:
        assert (contents.rows, contents.nbytes) == (1000, 999_000)
    assert len(store.requests) <= 2
    assert sum(stop - start for start, stop in store.requests) < 1_070_000


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": ', "is not JSON"),
        (b"{} {}", "is not JSON"),
        (b"{}\r{}", "holds objects with only CR"),
        (b"[1]", "is not a JSON object"),
        (b"null", "is not a JSON object"),
        (b'{"a": "\xe9"}', "is not UTF-8"),
        pytest.param(b"[" * 100_000, "cannot be parsed", id="deep"),
    ],
)
def test_a_bad_line_is_an_error_in_its_own_place(tmp_path, name, line, cause):
    path = write(tmp_path / name, b'{"a": 1}\n\n' + line + b'\n{"a": 2}\n')
    first, error, last = read(path, ("a",))
    assert (first, last) == ({"a": 1}, {"a": 2})
    assert isinstance(error, ShardError)
    assert str(error).startswith(f"Line 3 of {path} {cause}")


def test_a_bad_line_in_a_later_extent_is_named_by_its_byte(tmp_path):
    path = write_bytes(tmp_path / "a.jsonl", b"{}\n" * 10 + b"{\n")
    assert str(read(path, step=20)[-1]).startswith(f"The line at byte 30 of {path} is not JSON")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_wide_encoding_reads_like_utf8_unless_it_is_cut(tmp_path, name, encoding):
    # One byte of the first letter is that of a newline.
    rows = [{"a": "\u010a\N{CAT}" * 100_000 * n} for n in range(3)]
    data = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows).encode(encoding)
    assert read(write(tmp_path / name, data), step=100_001, store=RangeStore()) == rows
    with pytest.raises(ShardError, match=rf"{name} begins like {encoding.upper()}, but is damaged"):
        read(write(tmp_path / name, data[:-1]))


def test_the_encoding_is_found_across_frames(tmp_path):
    frames = [compress(bytes([byte]), "a.gz") for byte in '{"a": 1}'.encode("utf-16")]
    assert read(write_bytes(tmp_path / "a.jsonl.gz", b"".join(frames))) == [{"a": 1}]


def test_columns_choose_keys_in_their_order(tmp_path):
    rows = read(write_jsonl(tmp_path / "a.jsonl", [{"a": 1, "b": 2, "c": 3}, {"a": 4}]), ("c", "a"))
    assert [list(row.items()) for row in rows] == [[("c", 3), ("a", 1)], [("a", 4)]]


def test_a_line_with_none_of_the_columns_is_named(tmp_path):
    row, lacking = read(write_jsonl(tmp_path / "a.jsonl", [{"txt": None}, {"text": "a"}]), ("txt",))
    assert row == {"txt": None}
    with pytest.raises(ShardError, match=r"Line 2 of .*a\.jsonl has none of the columns \['txt'\].*\['text'\]"):
        raise lacking


def test_a_line_past_the_limit_is_refused_before_its_end_is_fetched(tmp_path):
    path, store = write_bytes(tmp_path / "a.jsonl", b"{}\n"), RangeStore()
    with path.open("ab") as file:
        file.truncate(10 << 30)
    with pytest.raises(ShardError, match=r"line at byte 3 of .*a\.jsonl is longer than the limit of 64"):
        read(path, store=store)
    assert max(stop for _, stop in store.requests) < 80 << 20
