"""Read a file of ``key label`` lines, however it was saved.

Keys may hold any separator, so the layout is not guessed from the text: it is the one under which the first lines'
keys exist.
"""

from __future__ import annotations

import codecs
import csv
import itertools
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from stoker.common.text import short
from stoker.sources.shared_list import SharedList

Split = Callable[[str], tuple[str, str]]
"""A line's key and label. Either is empty if the line has none."""

_SAMPLE = 64
_SEPARATORS = "\t,;|"
_TO_SPACES = str.maketrans(_SEPARATORS, " " * len(_SEPARATORS))
_BLOCK = 1 << 16
_PLAIN_LINES = re.compile(r"(?:[A-Za-z0-9_./+=@-]+[ \t,;|](?:0|[1-9][0-9]{0,17})\n)+")
_PADDING = " \t\r\n\xa0\ufeff\x1a,;|"
_QUOTES = "\"'"
_LAST_WORD = re.compile(r"(.*[^\s,;|])[\s,;|]+([^\s,;|]+)")
_LABEL_HEADING = re.compile(r"(label|class|target|category)(s|[ _]?(id|idx|index|name))?", re.IGNORECASE)
_KEY_HEADING = re.compile(r"(key|file|path|image|img)([ _]?(name|path|file|key|id))*", re.IGNORECASE)
_AFTER_IMAGE = re.compile(r"(.*\.(?:jpe?g|png|webp|bmp|gif|tiff?))\s+(.+)", re.IGNORECASE)
_EXTENSION = re.compile(r"\.[A-Za-z]{3,4}$")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_FIRST_NAME = -(1 << 62)


class Labels(NamedTuple):
    keys: SharedList[str]
    values: NDArray[np.int64]
    classes: list[str]


def read_labels(path: str, exists: Callable[[str], bool], place: str) -> Labels:
    """``exists`` says whether ``place`` holds a key. It is asked about a few lines only."""
    try:
        with _open(path) as file:
            sample = list(itertools.islice(_lines(file, 1, exists), _SAMPLE))
            if not sample:
                raise ValueError(f"The label file {path} is empty. It needs a line of `key label` for each image.")
            texts = [text for _, text in sample]
            split = _layout(texts, exists, path, place)
            first = _preamble(texts, split, exists)
            parser = _LineParser(path, split, set(texts[:first]))
            rest = parser.take_rest(file, sample[-1][0], exists)
            keys = SharedList(itertools.chain(parser.take(sample[first:]), rest))
    except (csv.Error, UnicodeDecodeError) as error:
        raise ValueError(f"The label file {path} is damaged ({error}). Save it again, as UTF-8.") from None
    return Labels(keys, *parser.finish())


def spellings(key: str) -> Iterator[str]:
    """What a key may have been before Windows or macOS saved it. The first is the key itself."""
    yield key
    plain = _recoded(key).replace("\\", "/").removeprefix("./")
    forms = (plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain))
    yield from (form for form in dict.fromkeys(forms) if form != key)


def _recoded(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode(errors="surrogateescape").decode("cp1252", "replace")
    return text


def _class_name(text: str) -> str:
    """Names that look alike are one class."""
    return " ".join(unicodedata.normalize("NFC", _recoded(text)).split())


def _open(path: str) -> TextIO:
    with open(path, "rb") as file:
        head = file.read(4096)
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return open(path, encoding="utf-32")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return open(path, encoding="utf-16")
    if b"\0" not in head:
        return open(path, encoding="utf-8-sig", errors="surrogateescape")
    for encoding, high, low in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        if 2 * high.count(0) > len(high) and 0 not in low:
            return open(path, encoding=encoding)
    raise ValueError(f"The label file {path} is not text. Save it as text or CSV, with `key label` on each line.")


def _lines(lines: Iterable[str], start: int, exists: Callable[[str], bool]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines, start):
        bare = line.strip(_PADDING)
        if bare and (bare[0] not in '#"' or _has_content(bare, exists)):
            yield number, line.strip("\n\ufeff")


def _has_content(line: str, exists: Callable[[str], bool]) -> bool:
    if line[0] == "#":
        return exists(_last_word(line)[0]) or bool(_EXTENSION.search(_last_word(line)[0]) and line[1] != " ")
    return bool(line.strip(_PADDING + '"'))


def _unquoted(text: str) -> str:
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in _QUOTES
    return text[1:-1].replace(2 * text[0], text[0]) if quoted else text


def _last_word(line: str) -> tuple[str, str]:
    words = line.strip().rsplit(None, 1)
    if len(words) == 2 and words[1].isdecimal() and words[0][-1] not in ",;|\"'":
        return words[0], words[1]
    line = line.strip(_PADDING)
    match = _LAST_WORD.fullmatch(line)
    return (_unquoted(match[1]), _unquoted(match[2])) if match else (line, "")


def _words(line: str) -> tuple[str, str]:
    """The first lines may not show that both keys and class names hold spaces. A key's extension does."""
    key, label = _last_word(line)
    if " " in key and not _EXTENSION.search(key) and (match := _AFTER_IMAGE.fullmatch(line.strip(_PADDING))):
        return match[1], _unquoted(match[2])
    return key, label


def _first_word(line: str) -> tuple[str, str]:
    first, *rest = line.strip(_PADDING).split(None, 1) or [""]
    return _unquoted(first), _unquoted("".join(rest))


def _fields(line: str, separator: str) -> list[str]:
    if '"' in line:
        return [field.strip() for field in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    return list(map(str.strip, line.split(separator)))


def _two_columns(separator: str) -> Split:
    def split(line: str) -> tuple[str, str]:
        if '"' not in line:
            key, found, label = line.strip(_PADDING).rpartition(separator)
            return (key.strip(_PADDING), label.strip()) if found else (label, "")
        *key_parts, label = list(filter(None, _fields(line, separator))) or [""]
        return (separator.join(key_parts), label) if key_parts else (label, "")

    return split


@dataclass(frozen=True)
class _NamedColumns:
    separator: str
    key: int
    label: int

    def __call__(self, line: str) -> tuple[str, str]:
        fields = _fields(line, self.separator)
        return (fields[self.key], fields[self.label]) if len(fields) > max(self.key, self.label) else (line, "")


def _swapped(split: Split) -> Split:
    return lambda line: split(line)[::-1]


def _named_columns(lines: list[str], hits: Callable[[Split], int]) -> Iterator[Split]:
    for line, separator in itertools.product(lines[:10], _SEPARATORS):
        headings = [heading.lower() for heading in _fields(line, separator)]
        named = [at for at, heading in enumerate(headings) if _LABEL_HEADING.fullmatch(heading)]
        named.sort(key=lambda at: (headings[at].endswith("name"), not headings[at].startswith("label")))
        if named and (named[0] != 1 or sum(map(bool, headings)) > 2):
            keys = [at for at, heading in enumerate(headings) if heading and at not in named]
            # Where keys are numbers, other columns hold them too. Failing a heading, an early one is a row number.
            keys.sort(key=lambda at: (not _KEY_HEADING.fullmatch(headings[at]), headings[at] != "id", -at))
            found = {split: hits(split) for split in (_NamedColumns(separator, key, named[0]) for key in keys)}
            yield from [split for split, count in found.items() if 2 * count > max(found.values())][:1]


def _layout(lines: list[str], exists: Callable[[str], bool], path: str, place: str) -> Split:
    def found(split: Split) -> list[str]:
        return list(filter(exists, {key for key, label in map(split, lines) if key and label and "\t" not in label}))

    def hits(split: Split) -> int:
        return len(found(split))

    delimited = list(map(_two_columns, _SEPARATORS))
    best = max([*_named_columns(lines, hits), *delimited, _words, _first_word], key=hits)
    swapped = max(map(_swapped, [*delimited, _first_word]), key=hits)
    if hits(swapped) > 2 * hits(best):
        best = swapped
        if all(map(str.isdecimal, found(swapped))):
            raise ValueError(
                f"The keys of {path} are not in {place}, though its labels are: it may be the label file of another "
                "collection. If its labels come first, say so with a header, such as `label,key`."
            )
    if not hits(best):
        raise ValueError(
            f"None of the first {len(lines)} lines of {path} holds a label and a key that is in {place}: "
            f"{short(_last_word(lines[-1])[0])}, for one, is not there or has no label. Each line needs `key label`. "
            "With more columns, a header must call one of them `label`."
        )
    return best


def _preamble(lines: list[str], split: Split, exists: Callable[[str], bool]) -> int:
    """How many lines are titles and headers. A leading row whose key is missing is data, to be named later."""
    rows = list(map(split, lines))
    first = next(at for at, (key, label) in enumerate(rows) if key and label and exists(key))
    later = {label for _, label in rows[first:]}

    def is_data(key: str, label: str) -> bool:
        if _EXTENSION.search(rows[first][0]):
            suffix = _EXTENSION.search(key)
            return suffix is not None and suffix[0].lower() not in (".csv", ".txt", ".tsv")
        return exists(key) or label in later or _integer(label) is not None

    return next((at + 1 for at in reversed(range(first)) if not is_data(*rows[at])), 0)


def _integer(text: str) -> int | None:
    try:
        number = float(text.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return None
    exact = number.is_integer() and abs(number) < 1 << 53 and "_" not in text
    return int(number) if exact and not _THOUSANDS.fullmatch(text) else None


class _LineParser:
    """Yields the keys and keeps the labels: a plain integer as itself, and other text as a code below all of those."""

    def __init__(self, path: str, split: Split, headers: set[str]) -> None:
        self._path, self._split, self._headers = path, split, headers
        self._key_first = any(split(f"key{separator}1") == ("key", "1") for separator in " " + _SEPARATORS)
        # In any other layout, the last word of an odd line would be another column's value.
        self._label_last = self._key_first and not isinstance(split, _NamedColumns)
        self._values = array("q")
        self._texts: dict[str, int] = {}
        self._first_lines: list[int] = []

    def take_rest(self, file: TextIO, done: int, exists: Callable[[str], bool]) -> Iterator[str]:
        """Like ``take``, but a block of nothing but plain lines is split in one call."""
        while block := file.readlines(_BLOCK):
            if self._key_first and _PLAIN_LINES.fullmatch(text := "".join(block)):
                words = text.translate(_TO_SPACES).split()
                self._values.extend(map(int, words[1::2]))
                yield from words[::2]
            else:
                yield from self.take(_lines(block, done + 1, exists))
            done += len(block)

    def take(self, lines: Iterable[tuple[int, str]]) -> Iterator[str]:
        append, texts, split = self._values.append, self._texts, self._split
        for number, line in lines:
            key, label = split(line)
            if key and label.isdecimal() and len(label) < 19 and (label[0] != "0" or label == "0"):
                append(int(label))
            elif key and label in texts:
                append(texts[label])
            elif line in self._headers:  # Files that were joined repeat theirs.
                continue
            else:
                if not (key and label) or ("\t" in label and '"' not in line):  # This line has another separator.
                    key, label = _words(line) if self._label_last else (line, "")
                if not label:
                    raise ValueError(f"Line {number} of {self._path}, {short(line)}, lacks its key or its label.")
                if label not in texts:
                    texts[label] = _FIRST_NAME + len(texts)
                    self._first_lines.append(number)
                append(texts[label])
            yield key

    def finish(self) -> tuple[NDArray[np.int64], list[str]]:
        values = np.frombuffer(self._values, np.int64)
        if not self._texts:
            return values, []
        distinct, counts = np.unique(values, return_counts=True)
        texts = [*map(_class_name, self._texts), *map(str, distinct[len(self._texts) :].tolist())]
        numbers = list(map(_integer, texts))
        rows: Counter[bool] = Counter()
        for number, count in zip(numbers, counts.tolist(), strict=True):
            rows[number is None] += count
        for text, number, line in zip(texts, numbers, self._first_lines, strict=False):
            if number is None and (rows[False] >= rows[True] or not any(map(str.isalpha, text))):
                raise ValueError(
                    f"Line {line} of {self._path} has the label {short(text)}, which is not a plain integer. "
                    "Labels are either integers or class names."
                )
        classes = sorted(set(texts)) if rows[True] else []
        index = {name: at for at, name in enumerate(classes)}
        meanings = np.array([index[text] for text in texts] if classes else numbers, np.int64)
        return meanings[np.searchsorted(distinct, values)], classes
