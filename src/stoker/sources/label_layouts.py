"""The layout of a label file. Keys may hold any separator, so it is the one under which the first rows' keys exist."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import NamedTuple

from stoker.common.text import short
from stoker.common.text_tables import SEPARATORS, Row

Exists = Callable[[str], bool]

_SAMPLE = 64
_LABEL_HEADING = re.compile(r"(label|class|target|category)(s|[ _]?(id|idx|index|name))?")
_KEY_HEADING = re.compile(r"(key|file|path|image|img)([ _]?(name|path|file|key|id))*")
EXTENSION = re.compile(r"\.(?!csv|tsv|txt)[a-z][a-z0-9]{2,3}$", re.IGNORECASE)
_IMAGE = r"(?i:\.(?:jpe?g|png|webp|bmp|gif|tiff?))"
_AFTER_IMAGE = re.compile(rf'(.*{_IMAGE})(?: +|[\s,;|]+(?!.*[,;|]))([^\s,;|"][^\t"]*)')
_LAST_WORD = re.compile(r'(.*[^\s,;|])[\s,;|]+([^\s,;|"]+)')
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_COLUMNS = "With more columns, a header must call one of them `label`."


class Layout(NamedTuple):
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
        match = None if EXTENSION.search(key) else _AFTER_IMAGE.fullmatch(line)
        if not (key and label) or key[-1] in ",;|" or label[0] in ",;|" or (self.separator == " " and "\t" in label):
            match, key, label = match or _LAST_WORD.fullmatch(line), line, ""
        return (_bare(match[1]), _bare(match[2])) if match else (key, label)


def find_layout(
    rows: Callable[..., Iterator[Row]], exists: Exists, path: str, place: str
) -> tuple[Layout, list[list[str]]]:
    """The layout, and the titles and headers above the data."""
    samples: dict[str, list[list[str]]] = {separator: [] for separator in SEPARATORS}
    named, unclosed = list[Layout](), None
    for separator, sample in samples.items():
        try:
            sample += (cells for _, cells in itertools.islice(rows(separator), _SAMPLE))
            named += _named([cells for _, cells in itertools.islice(rows(separator, True), _SAMPLE)], separator, exists)
        except ValueError as error:  # The quotes may be right under another separator.
            unclosed = error

    def found(layout: Layout) -> set[str]:
        pairs = (layout.pick(cells) for cells in samples[layout.separator] if len(cells) > 1)
        return {key for key, label in pairs if key and (label or layout.columns) and exists(key)}

    best = max([*named, *(Layout(each, -1) for each in SEPARATORS), Layout(" ", 1)], key=lambda x: len(found(x)))
    swapped = max((Layout(each, 1, label_first=True) for each in SEPARATORS), key=lambda x: len(found(x)))
    if len(found(swapped)) > 2 * len(found(best)):
        best = swapped
        if all(map(str.isdecimal, found(swapped))):
            raise ValueError(
                f"The keys of {path} are not in {place}, though its labels are: it may be the label file of another "
                "collection. If its labels come first, say so with a header, such as `label,key`."
            )
    if not found(best):
        keys = [Layout(" ", -1).pick(cells)[0] for cells in samples[" "]]
        cause = f"{short(keys[-1])}, for one, is not there or has no label" if keys else "it is empty"
        raise unclosed or ValueError(
            f"No line at the top of {path} holds a label and a key of {place}: {cause}. "
            f"Each line needs `key label`. {_COLUMNS}"
        )
    sample = samples[best.separator]
    start = _first_data_row(sample, best, exists)
    # `0.jpg 3 train` has the form of `0.jpg tabby cat`.
    labels = [best.pick(cells)[1] for cells in sample[start:]]
    phrases = [at for at, x in enumerate(labels) if " " in x and x not in map(_bare, sample[start + at])]
    header = _words(sample[start - 1]) if start else []
    is_header = _is_header(header) or any(_LABEL_HEADING.fullmatch(word.lower()) for word in header[1:-1])
    is_wide = len(header) > 2 and is_header and len(phrases) == len(labels)
    if phrases and (is_wide or all(integer(each.partition(" ")[0]) is not None for each in labels)):
        line, _ = next(itertools.islice(rows(best.separator), start + phrases[0], None))
        raise ValueError(
            f"Line {line} of {path} has the label {short(labels[phrases[0]])}. If that is so, quote it. {_COLUMNS}"
        )
    return best, sample[:start]


def _named(sample: list[list[str]], separator: str, exists: Exists) -> Iterator[Layout]:
    """The layout that a header gives, if any. A title above it may speak of labels too."""
    if separator == " ":
        sample = [list(filter(None, cells)) for cells in sample]
    for header in reversed(list(itertools.takewhile(lambda cells: not any(map(exists, cells)), sample[:10]))):
        names = [_bare(name).lower() for name in (_words(header) if separator == " " else header)]
        labels = [at for at, name in enumerate(names) if _LABEL_HEADING.fullmatch(name)]
        labels.sort(key=lambda at: (names[at].endswith("name"), not names[at].startswith("label")))
        if labels == [0] and len(names) == 2:
            yield Layout(separator, 1, label_first=True)
        elif labels and len(names) > 2:
            last = dict(enumerate(sample[-1]))
            if separator == " " and len(labels) > 1 and integer(last.get(labels[0], "")) is None:
                return  # `class label` may be one heading.
            # A column with no heading is pandas' index: row numbers, or the keys.
            keys = [at for at, name in enumerate(names) if name or not last.get(at, "0").isdecimal()]
            keys = [at for at in keys if at not in labels]
            # Where keys are numbers, other columns hold them too. Failing a heading, an early one is a row number.
            keys.sort(key=lambda at: (not _KEY_HEADING.fullmatch(names[at]), names[at] != "id", -at))
            hits = {at: sum(map(exists, {_bare(cells[at]) for cells in sample if at < len(cells)})) for at in keys}
            most = max(hits.values(), default=0)
            likely = [at for at in keys if 2 * hits[at] > most]
            yield from (Layout(separator, columns=(at, labels[0], len(names))) for at in likely[:1])
        if labels:
            return


def _first_data_row(sample: list[list[str]], layout: Layout, exists: Exists) -> int:
    """A leading row whose key is missing is data if it is like the others."""
    pairs = list(map(layout.pick, sample))
    first = next(at for at, (key, _) in enumerate(pairs) if key and exists(key))
    later = {label for _, label in pairs[first:] if label}

    def is_data(cells: list[str], key: str, label: str) -> bool:
        is_labelled = len(cells) > 1 and (label in later or integer(label) is not None)
        if not EXTENSION.search(pairs[first][0]):
            return is_labelled or any(map(exists, [key, *cells]))
        if is_labelled and any(map(_is_header, sample[: sample.index(cells)])):
            return True
        return bool(EXTENSION.search(key)) or any(re.search(_IMAGE + "$", _bare(cell)) for cell in cells)

    return next((at + 1 for at in reversed(range(first)) if not is_data(sample[at], *pairs[at])), 0)


def _is_header(cells: list[str]) -> bool:
    return any(_KEY_HEADING.fullmatch(_bare(cell).lower()) for cell in cells)


def _words(header: list[str]) -> list[str]:
    """``file name`` is one heading, even where spaces separate them."""
    return re.sub(r"(?i)\b(file|image|class|label|category|target) (name|id)\b", r"\1_\2", " ".join(header)).split()


def _bare(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == "'" else cell


def integer(text: str) -> int | None:
    with suppress(ArithmeticError):
        number = Decimal(text.replace(",", ".").replace("\u2212", "-"))
        if abs(number) < 1 << 63 and number == int(number) and "_" not in text and not _THOUSANDS.fullmatch(text):
            return int(number)
    return None
