"""Read a file of ``key label`` rows. Keys may hold any separator, so the layout is the one under which they exist."""

from __future__ import annotations

import functools
import itertools
import re
import unicodedata
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.common import text_tables
from stoker.common.text import short
from stoker.common.text_tables import SEPARATORS, Row
from stoker.sources.shared_list import SharedList

Exists = Callable[[str], bool]

_SAMPLE = 64
_LABEL_HEADING = re.compile(r"(label|class|target|category)(s|[ _]?(id|idx|index|name))?")
_KEY_HEADING = re.compile(r"(key|file|path|image|img)([ _]?(name|path|file|key|id))*")
_EXTENSION = re.compile(r"\.(?!csv|tsv|txt)[a-z][a-z0-9]{2,3}$", re.IGNORECASE)
_IMAGE = r"(?i:\.(?:jpe?g|png|webp|bmp|gif|tiff?))"
_AFTER_IMAGE = re.compile(rf'(.*{_IMAGE})(?: +|[\s,;|]+(?!.*[,;|]))([^\s,;|"][^\t"]*)')
_LAST_WORD = re.compile(r'(.*[^\s,;|])[\s,;|]+([^\s,;|"]+)')
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_COLUMNS = "With more columns, a header must call one of them `label`."


class Labels(NamedTuple):
    keys: SharedList[str]
    values: NDArray[np.int64]
    classes: list[str]


def read_labels(path: str, exists: Exists, place: str) -> Labels:
    """``exists`` says whether ``place`` holds a key. It is asked about the first rows, and about each class."""
    codes, lines, values = dict[str, int](), list[int](), array("q")

    def refusal(line: int, what: str) -> ValueError:
        return ValueError(f"Line {line} of {path} {what}")

    def is_comment(line: str) -> bool:
        keys = _Layout(" ", -1).pick(line.split(" "))[0], re.split(f"[{SEPARATORS}]", line)[0]
        return not any(exists(key) or (line[1:2] != " " and _EXTENSION.search(key)) for key in keys)

    def rows(separator: str) -> Iterator[Row]:
        return text_tables.rows(file, separator, path, is_comment)

    def keys(layout: _Layout, headings: list[list[str]]) -> Iterator[str]:
        plain, file_names = not (layout.columns or layout.label_first), False
        for line, cells in itertools.islice(rows(layout.separator), len(headings), None):
            key, label = cells[0].strip(), cells[-1].strip()
            if not (plain and len(cells) == 2 and label in codes and key and key[-1] not in ",;|'"):
                if cells in headings:  # Files that were joined repeat theirs.
                    continue
                key, label = layout.pick(cells)
                if not (key and label):
                    row = short(layout.separator.join(cells))
                    raise refusal(line, f"is {row}, which lacks its key or its label, or has extra cells. Fix it.")
                if label not in codes:
                    file_names |= bool(extension := _EXTENSION.search(key))
                    if file_names and not (extension or exists(key)):  # Such as a total.
                        raise refusal(line, f"has the label {short(label)}, but no key of {place}. Fix or remove it.")
                    codes[label] = len(lines)
                    lines.append(line)
            values.append(codes[label])
            yield key

    with text_tables.open_text(path) as file:
        layout, headings = _find_layout(rows, functools.cache(exists), path, place)
        found = SharedList(keys(layout, headings))
    names = [" ".join(unicodedata.normalize("NFC", label).split()) for label in codes]  # Those that look alike are one.
    numbers = list(map(_integer, names))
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
        if number is None and (mostly_numbers or not any(map(str.isalpha, name))):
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
    with suppress(UnicodeError):
        raw = names[0].encode("cp1252", "surrogateescape")
        names += raw.decode("cp1252", "surrogateescape"), raw.decode("utf-8", "surrogateescape")
    forms = (form for name in names for form in (name, *(unicodedata.normalize(nf, name) for nf in ("NFC", "NFD"))))
    yield from (form for form in dict.fromkeys(forms) if form != key)


class _Layout(NamedTuple):
    separator: str
    cut: int = 0
    """Of two columns, one may hold the separator: a row is cut before its cell 1, or before its cell -1."""
    label_first: bool = False
    columns: tuple[int, int, int] | None = None
    """Of more columns: the key's, the label's, and how many the header names."""

    def pick(self, cells: list[str]) -> tuple[str, str]:
        """The key and the label. Either is empty if the row has none."""
        if self.columns:
            key_at, label_at, width = self.columns
            cells = list(filter(None, cells)) if self.separator == " " else cells
            least = width if self.separator == " " else max(key_at, label_at) + 1
            return (_bare(cells[key_at]), _bare(cells[label_at])) if least <= len(cells) <= width else ("", "")
        cells = cells if cells[0].strip() else list(itertools.dropwhile(lambda cell: not cell.strip(), cells))
        key, label = _bare(self.separator.join(cells[: self.cut])), _bare(self.separator.join(cells[self.cut :]))
        if self.label_first:
            return label, key
        # A row may have another separator than the first ones, or spaces in both its key and its label.
        line = self.separator.join(cells).strip()
        match = None if _EXTENSION.search(key) else _AFTER_IMAGE.fullmatch(line)
        if not (key and label) or key[-1] in ",;|" or label[0] in ",;|" or (self.separator == " " and "\t" in label):
            match, key, label = match or _LAST_WORD.fullmatch(line), line, ""
        return (_bare(match[1]), _bare(match[2])) if match else (key, label)


def _find_layout(
    rows: Callable[[str], Iterator[Row]], exists: Exists, path: str, place: str
) -> tuple[_Layout, list[list[str]]]:
    """The layout, and the titles and headers above the data."""
    samples: dict[str, list[list[str]]] = {separator: [] for separator in SEPARATORS}
    unclosed = None
    for separator, sample in samples.items():
        try:
            sample += (cells for _, cells in itertools.islice(rows(separator), _SAMPLE))
        except ValueError as error:  # The quotes may be right under another separator.
            unclosed = error

    def found(layout: _Layout) -> set[str]:
        pairs = (layout.pick(cells) for cells in samples[layout.separator] if len(cells) > 1)
        return {key for key, label in pairs if key and (label or layout.columns) and exists(key)}

    named = [layout for each in SEPARATORS for layout in _named(samples[each], each, exists)]
    best = max([*named, *(_Layout(each, -1) for each in SEPARATORS), _Layout(" ", 1)], key=lambda x: len(found(x)))
    swapped = max((_Layout(each, 1, label_first=True) for each in SEPARATORS), key=lambda x: len(found(x)))
    if len(found(swapped)) > 2 * len(found(best)):
        best = swapped
        if all(map(str.isdecimal, found(swapped))):
            raise ValueError(
                f"The keys of {path} are not in {place}, though its labels are: it may be the label file of another "
                "collection. If its labels come first, say so with a header, such as `label,key`."
            )
    if not found(best):
        keys = [_Layout(" ", -1).pick(cells)[0] for cells in samples[" "]]
        cause = f"{short(keys[-1])}, for one, is not there or has no label" if keys else "it is empty"
        raise unclosed or ValueError(
            f"No line at the top of {path} holds a label and a key of {place}: {cause}. "
            f"Each line needs `key label`. {_COLUMNS}"
        )
    sample = samples[best.separator]
    start = _first_data_row(sample, best, exists)
    # `0.jpg 3 train` has the form of `0.jpg tabby cat`.
    phrases = [x for cells in sample[start:] if " " in (x := best.pick(cells)[1]) and x not in map(_bare, cells)]
    wide = (start and len(_words(sample[start - 1])) > 2) or all(each.split()[0].isdecimal() for each in phrases)
    if wide and len(phrases) == len(sample) - start:
        line, _ = next(itertools.islice(rows(best.separator), start, None))
        raise ValueError(
            f"Line {line} of {path} has the label {short(phrases[0])}. If that is so, quote it. {_COLUMNS}"
        )
    return best, sample[:start]


def _named(sample: list[list[str]], separator: str, exists: Exists) -> Iterator[_Layout]:
    """The layout that a header gives, if any. A title above it may speak of labels too."""
    if separator == " ":
        sample = [list(filter(None, cells)) for cells in sample]
    for header in reversed(list(itertools.takewhile(lambda cells: not any(map(exists, cells)), sample[:10]))):
        names = [_bare(name).lower() for name in (_words(header) if separator == " " else header)]
        labels = [at for at, name in enumerate(names) if _LABEL_HEADING.fullmatch(name)]
        labels.sort(key=lambda at: (names[at].endswith("name"), not names[at].startswith("label")))
        if labels == [0] and len(names) == 2:
            yield _Layout(separator, 1, label_first=True)
        elif labels and len(names) > 2:
            keys = [at for at, name in enumerate(names) if name and not _LABEL_HEADING.fullmatch(name)]
            # Where keys are numbers, other columns hold them too. Failing a heading, an early one is a row number.
            keys.sort(key=lambda at: (not _KEY_HEADING.fullmatch(names[at]), names[at] != "id", -at))
            hits = {at: sum(map(exists, {_bare(cells[at]) for cells in sample if at < len(cells)})) for at in keys}
            most = max(hits.values(), default=0)
            yield from [_Layout(separator, columns=(at, labels[0], len(names))) for at in keys if 2 * hits[at] > most][
                :1
            ]
        if labels:
            return


def _first_data_row(sample: list[list[str]], layout: _Layout, exists: Exists) -> int:
    """A leading row whose key is missing is data if it is like the others."""
    pairs = list(map(layout.pick, sample))
    first = next(at for at, (key, _) in enumerate(pairs) if key and exists(key))
    later = {label for _, label in pairs[first:] if label}

    def is_data(cells: list[str], key: str, label: str) -> bool:
        if _EXTENSION.search(pairs[first][0]):
            return bool(_EXTENSION.search(key)) or any(re.search(_IMAGE + "$", _bare(cell)) for cell in cells)
        return any(map(exists, [key, *cells])) or (len(cells) > 1 and (label in later or _integer(label) is not None))

    return next((at + 1 for at in reversed(range(first)) if not is_data(sample[at], *pairs[at])), 0)


def _words(header: list[str]) -> list[str]:
    """``file name`` is one heading, even where spaces separate them."""
    return re.sub(r"(?i)\b(file|image|class|label) (name|id)\b", r"\1_\2", " ".join(header)).split()


def _bare(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == "'" else cell


def _integer(text: str) -> int | None:
    with suppress(ArithmeticError):
        number = Decimal(text.replace(",", ".").replace("\u2212", "-"))
        if abs(number) < 1 << 63 and number == int(number) and "_" not in text and not _THOUSANDS.fullmatch(text):
            return int(number)
    return None
