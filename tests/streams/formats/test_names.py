import subprocess
import sys

import pytest

from stoker.streams.formats import FORMATS, format_of

MIB = 1 << 20


@pytest.mark.parametrize(
    ("name", "format", "sizes"),
    [
        ("s3://b/a.parquet", "parquet", (16 * MIB, 16 * MIB)),
        ("A.PARQUET", "parquet", (16 * MIB, 16 * MIB)),
        ("a.jsonl", "jsonl", (8 * MIB, 16 * MIB)),
        ("a.ndjson", "jsonl", (8 * MIB, 16 * MIB)),
        ("a.JSONL.ZST", "jsonl", (None, 16 * MIB)),
        ("a.json.gz", "jsonl", (None, 16 * MIB)),
        ("a.tar", "tar", (None, 384 * MIB)),
        ("a.tgz", "tar", (None, 64 * MIB)),
        ("a.tar.xz", "tar", (None, 64 * MIB)),
    ],
)
def test_a_name_gives_the_format_and_the_sizes_on_which_states_depend(name, format, sizes):
    assert format_of(name) == format
    assert FORMATS[format]().sizes(name) == sizes


@pytest.mark.parametrize("name", ["a.json", "a.gz", "a.tar.idx", "a.parquet.crc", "a.tar/README", "tar"])
def test_sidecars_have_no_format(name):
    assert format_of(name) is None


def test_planning_imports_no_decoder():
    code = """
import sys
from stoker.streams.formats import FORMATS
[format().sizes("a") for format in FORMATS.values()]
print([name for name in ("pyarrow", "msgspec", "backports.zstd") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
