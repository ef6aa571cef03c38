"""Tables that are saved as text: their bytes as lines, and their lines as cells by CSV's rules."""

from __future__ import annotations

import csv
import gzip
import io
import itertools
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

SEPARATORS = "\t;|, "
PADDING = SEPARATORS + "\n\xa0\ufeff\x1a"
Row = tuple[int, list[str]]
"""The number of its first line, and its cells."""

_NARROW, _WIDE = ["utf_8", "cp1252", "latin_1"], ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_BLOCK, _LONGEST_CELL = 1 << 16, 1 << 26


@contextmanager
def open_text(path: str | os.PathLike[str], numbers: bool = False) -> Iterator[TextIO]:
    """The file may be gzipped. Below the first block, a table of ``numbers`` says nothing more of its encoding."""
    with open(path, "rb") as file:
        data: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        longest_cell = csv.field_size_limit(_LONGEST_CELL)
        try:
            if not (encoding := _encoding(_sample(data, numbers))):
                raise ValueError(f"{path} is damaged, or is not text. Save it again as CSV, in UTF-8.")
            data.seek(0)
            with io.TextIOWrapper(data, encoding, "surrogateescape") as text:
                yield text
        except (UnicodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is damaged ({error}). Download or save it again.") from None
        finally:
            csv.field_size_limit(longest_cell)


def _encoding(sample: bytes) -> str | None:
    """A table is not prose: the library, if it scores one, takes sound UTF-8 for another encoding.

    Shown one character, it takes the first encoding that decodes. Only the order of wide bytes needs its scores.
    """
    import charset_normalizer

    encodings, shown = (_WIDE, 512) if b"\0" in sample else (_NARROW, 1)
    match = charset_normalizer.from_bytes(
        sample, steps=1, chunk_size=shown, threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False
    ).best()
    return match.encoding if match is not None and "\0" not in str(match) else None


def _sample(data: io.BufferedIOBase, numbers: bool) -> bytes:
    """The library would hold a whole file in memory several times, and more blocks of ASCII tell it nothing."""
    sample = b""
    while len(sample) < (1 if numbers else 16 * _BLOCK) and (block := data.read(_BLOCK)):
        while len(block) < 2 * _BLOCK and not block[-2:].isascii() and (more := data.read(4)):  # Within a character.
            block += more
        if not (sample and block.isascii()):
            sample += block
    return sample


def rows(
    file: TextIO, separator: str, path: object, is_comment: Callable[[str], bool], padded: bool = False, start: int = 1
) -> Iterator[Row]:
    """Without blank rows, comments and, unless ``padded``, the empty cells at a row's end."""
    file.seek(0)
    numbered = itertools.islice(enumerate(file, 1), start - 1, None)
    for number, line in numbered:
        bare = line.rstrip(PADDING).lstrip("\ufeff ")
        if not bare or ("#" in bare and bare.lstrip(PADDING)[0] == "#" and is_comment(bare.lstrip(PADDING))):
            continue
        if '"' not in bare:
            yield number, (line.strip("\ufeff \n") if padded else bare).split(separator)
            continue
        try:
            cells = _quoted(line.lstrip("\ufeff "), (line for _, line in numbered), separator)
        except csv.Error as error:
            raise ValueError(
                f"Line {number} of {path} opens a quote that is not closed at the end of a cell ({error}). "
                "Close it, and double any quote within a cell."
            ) from None
        while cells and not (padded or cells[-1].strip(PADDING)):
            cells.pop()
        if cells:
            yield number, cells


def plain_pairs(file: TextIO, separator: str, start: int) -> Iterator[tuple[list[str], list[str]]]:
    """The two columns of a block of lines at a time, for as long as each line is a word and a number."""
    file.seek(0)
    plain = re.compile(rf"(?:[A-Za-z0-9_./+=@-]+{re.escape(separator)}[0-9]+\n)+")
    lines = itertools.islice(file, start - 1, None)
    while plain.fullmatch(block := "".join(itertools.islice(lines, 2048))):
        cells = block.replace(separator, " ").split()
        yield cells[::2], cells[1::2]


def _quoted(line: str, later: Iterator[str], separator: str) -> list[str]:
    """Only a cell that takes in later lines is read strictly, so that spaces may follow a closing quote."""
    line = line.removesuffix("\n") + "\n"
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    if cells[-1].endswith("\n"):
        return next(csv.reader(itertools.chain([line], later), delimiter=separator, skipinitialspace=True, strict=True))
    return cells
