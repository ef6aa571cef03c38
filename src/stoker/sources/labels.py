"""Read a file of ``key label`` rows into keys, labels and classes."""

from __future__ import annotations

import functools
import itertools
import re
import unicodedata
from array import array
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.common import text_tables
from stoker.common.text import short
from stoker.common.text_tables import SEPARATORS, Row
from stoker.sources.label_layouts import EXTENSION, Exists, Layout, find_layout, integer
from stoker.sources.shared_list import SharedList


class Labels(NamedTuple):
    keys: SharedList[str]
    values: NDArray[np.int64]
    classes: list[str]


def read_labels(path: str, exists: Exists, place: str) -> Labels:
    """``exists`` says whether ``place`` holds a key. It is asked about the first rows, and about each class."""
    codes, lines, values = dict[str, int](), list[int](), array("q")
    file_names = False

    def refusal(line: int, what: str) -> ValueError:
        return ValueError(f"Line {line} of {path} {what}")

    def is_comment(line: str) -> bool:
        keys = Layout(" ", -1).pick(line.split(" "))[0], re.split(f"[{SEPARATORS}]", line)[0]
        # Another column, such as one of Excel's #N/A, may come first.
        cells = re.split(r'[\t;|,"]', line) + line.split('"')
        return not any(map(exists, keys)) and (
            line[1:2] == " " or not (any(map(EXTENSION.search, keys)) or any(map(exists, cells)))
        )

    def rows(separator: str, padded: bool = False, start: int = 1) -> Iterator[Row]:
        return text_tables.rows(file, separator, path, is_comment, padded, start)

    def add_label(label: str, key: str, line: int) -> None:
        nonlocal file_names
        file_names |= bool(extension := EXTENSION.search(key))
        if file_names and not (extension or exists(key)):  # Such as a total.
            raise refusal(line, f"has the label {short(label)}, but no key of {place}. Fix or remove it.")
        codes[label] = len(lines)
        lines.append(line)

    def keys(layout: Layout, headings: list[list[str]]) -> Iterator[str]:
        start, _ = next(itertools.islice(rows(layout.separator), len(headings), None))
        plain = not (layout.columns or layout.label_first)
        for some, labels in text_tables.plain_pairs(file, layout.separator, start) if plain else ():
            at = 0
            for label in itertools.filterfalse(codes.__contains__, dict.fromkeys(labels)):
                add_label(label, some[at := labels.index(label, at)], start + at)
            values.extend(map(codes.__getitem__, labels))
            start += len(some)
            yield from some
        for line, cells in rows(layout.separator, start=start):
            key, label = cells[0].strip(), cells[-1].strip()
            if not (plain and len(cells) == 2 and label in codes and key and key[-1] not in ",;|'"):
                if cells in headings:  # Files that were joined repeat theirs.
                    continue
                key, label = layout.pick(cells)
                if not (key and label):
                    row = short(layout.separator.join(cells))
                    raise refusal(line, f"is {row}, which lacks its key or its label, or has extra cells. Fix it.")
                if label not in codes:
                    add_label(label, key, line)
            values.append(codes[label])
            yield key

    with text_tables.open_text(path) as file:
        layout, headings = find_layout(rows, functools.cache(exists), path, place)
        found = SharedList(keys(layout, headings))
    names = [" ".join(unicodedata.normalize("NFC", label).split()) for label in codes]  # Those that look alike are one.
    numbers = list(map(integer, names))
    if None not in numbers:
        return Labels(found, np.array(numbers, np.int64)[values], [])

    index = {name: at for at, name in enumerate(sorted(set(names)))}
    mostly_numbers = np.array([number is not None for number in numbers])[values].mean() >= 0.5
    real = set[str]()
    for row, code in enumerate(values):
        if names[code] not in real and exists(found[row]):
            real.add(names[code])
    for name, number, line in zip(names, numbers, lines, strict=True):
        label = f"has the label {short(name)}"
        if number is None and (mostly_numbers or not re.search(r"[^\W\d_]|\d-\d", name)):
            raise refusal(line, f"{label}, which is not a plain integer. Give only integers, or only class names.")
        if name not in real:
            raise refusal(line, f"{label}, but no key of that class is in {place}. Fix or remove its lines.")
        if any(other in index for other in spellings(name) if other != name):
            raise refusal(line, f"{label}, which is also there in another encoding. Save all of it as UTF-8.")
    return Labels(found, np.array([index[name] for name in names], np.int64)[values], list(index))


def spellings(key: str) -> Iterator[str]:
    """What a key may be called on a disk of Windows, macOS or an old Linux. The first is the key itself."""
    yield key
    names = [key.replace("\\", "/").removeprefix("./")]
    for encoding in () if key.isascii() else ("cp1252", "latin-1"):
        with suppress(UnicodeError):
            raw = names[0].encode(encoding, "surrogateescape")
            names += raw.decode("cp1252", "surrogateescape"), raw.decode("utf-8", "surrogateescape")
    forms = (form for name in names for form in (name, *(unicodedata.normalize(nf, name) for nf in ("NFC", "NFD"))))
    yield from (form for form in dict.fromkeys(forms) if form != key)
