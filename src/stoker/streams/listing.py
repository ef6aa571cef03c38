"""From what a user passes as ``paths`` to patterns, and from a local pattern to its shards."""

from __future__ import annotations

import glob
import itertools
import math
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

from stoker.errors import ShardError
from stoker.streams.shards import Shard

MAX_NAMES = 1_000_000
"""The most names that the braces of one pattern may stand for."""
HIDDEN = (".", "_")
"""Spark and its like begin the names of their logs and unfinished files so."""
DELTA_LOG = "_delta_log"

_SCHEME = r"[a-zA-Z][a-zA-Z0-9+.-]*://"
# A password may hold a slash, as the secret keys of S3 do.
_USERINFO = r"(?:[^/:@\[]*:(?!\d+(?:/|$))[^@]*@(?:[^/?]*@)?|[^/?]*@)"
# In an object store's URL a question mark is a wildcard, unless parameters follow.
_PARAMETERS = r"\?(?=[\w-]+=)"
_URL = re.compile(rf"(?P<scheme>{_SCHEME})(?P<userinfo>{_USERINFO})?(?P<rest>.*)", re.DOTALL)
_HOST = rf"{_USERINFO}?(?:\[[^\]/]*\])?"
_BEFORE_QUERY = rf"(?i:https?)://{_HOST}(?:(?!::)[^?])*|{_SCHEME}{_HOST}(?:(?!::|{_PARAMETERS}).)*"
_PIECE = re.compile(rf"(?:{_BEFORE_QUERY})(?:\?(?:(?!::{_SCHEME}).)*)?|(?:(?!::).)*")
_BRACES = re.compile(r"\{(?:(\d{1,100})\.\.(\d{1,100})|([^{},]*,[^{}]*))\}")
_NESTED = re.compile(r"\{[^{}]*\{[^{}]*(?:,|\.\.)")


def patterns_of(paths: Any) -> list[str]:
    """Each is a file, a folder or a glob: ``::`` is split and braces are expanded."""
    if isinstance(paths, (str, bytes, os.PathLike)):
        paths = [paths]
    elif isinstance(paths, (set, frozenset)):
        paths = sorted(paths)
    elif not isinstance(paths, Iterable):
        raise TypeError(f"paths must be a path, a URL or a list of those, not {type(paths).__name__}.")
    return [pattern for path in paths for pattern in _patterns(path)]


def is_remote(pattern: str) -> bool:
    return re.match(_SCHEME, pattern) is not None and not pattern.lower().startswith("file://")


def split_url(url: str) -> tuple[str, str, str, str]:
    """Its scheme in lower case, its userinfo, its host and path, and its query. The second and last may be secret."""
    match = _URL.fullmatch(url)
    assert match is not None
    scheme = match["scheme"][:-3].lower()
    rest, *query = re.split(r"\?" if scheme in ("http", "https") else _PARAMETERS, match["rest"], maxsplit=1)
    userinfo = match["userinfo"] or ""
    if scheme in ("az", "abfs", "abfss") and ":" not in userinfo:  # It is container@account.
        userinfo, rest = "", userinfo + rest
    return scheme, userinfo[:-1], rest, "".join(query)


def public_name(pattern: str) -> str:
    """Without the parts of a URL that may hold credentials."""
    if not is_remote(pattern):
        return pattern
    scheme, _, rest, _ = split_url(pattern)
    return f"{scheme}://{rest}"


def full_name(pattern: str) -> str:
    """As the names of its shards spell it."""
    if is_remote(pattern):
        return public_name(pattern).rstrip("/")
    path = os.path.join(os.getcwd(), pattern)
    return os.path.realpath(path) if ".." in path.split(os.sep) else os.path.normpath(path)


def list_local(pattern: str, wanted: Callable[[str], bool]) -> list[Shard]:
    """``wanted`` chooses among the files of a folder. A file that is named or matched is always a shard."""
    path = full_name(pattern)
    if os.path.lexists(path) or not glob.has_magic(pattern):
        shards = list(_shards_at(path, wanted))
        if not shards:
            raise FileNotFoundError(no_shards_in(path))
        return shards
    folder = _existing_folder(path)
    below = os.path.relpath(path, folder)
    matches = [each for each in glob.glob(below, root_dir=folder, recursive=True) if not _is_hidden(each, below)]
    found = {shard for each in matches for shard in _shards_at(os.path.normpath(os.path.join(folder, each)), wanted)}
    if not found:
        raise FileNotFoundError(nothing_matches(path))
    return sorted(found, key=lambda shard: shard.name)


def matches_name(name: str, pattern: str) -> bool:
    is_hidden = name.startswith(HIDDEN) and name[0] != pattern[:1]
    return not is_hidden and (name == pattern or fnmatchcase(name, pattern))


def _is_hidden(match: str, pattern: str) -> bool:
    """``glob`` itself hides only the names with a dot."""
    hidden = (name for name in match.split(os.sep) if name.startswith(HIDDEN))
    return not all(any(matches_name(name, part) for part in pattern.split(os.sep)) for name in hidden)


def delta_table(folder: str) -> ShardError:
    return ShardError(
        f"{folder} is a Delta table, whose folder also holds the files of rows that were replaced or deleted. "
        "Pass its current files, which deltalake.DeltaTable(folder).file_uris() gives, or export it as Parquet."
    )


def no_shards_in(folder: str) -> str:
    return (
        f"{folder} holds no shards: no Parquet, tar or JSONL file, or none of the format that was asked for. If the "
        'shards have other names, pass a pattern such as "folder/*.bin", with format=. Names that begin with '
        '"." or "_" are left out.'
    )


def nothing_matches(pattern: str) -> str:
    return f"No shard matches {pattern}. Check the folder and the pattern: * stays in one folder, and **/ goes below."


def _patterns(path: Any) -> Iterator[str]:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"Each of paths must be a path or a URL, not {type(path).__name__}.")
    text = os.fsdecode(path)
    if os.path.lexists(text):
        yield text
        return
    if "\n" in text or "\r" in text:
        raise ValueError("One of paths holds a line break. Pass a list of paths, each without one.")
    for piece in _pieces(text):
        if not piece.strip():
            raise ValueError("One of paths is empty. Pass a file, a folder, a pattern or a URL.")
        if piece.lstrip().lower().startswith("pipe:"):
            raise ValueError(
                'A path that begins with "pipe:" is a command, and stoker runs none. Pass the URL that it reads, such '
                'as "s3://bucket/train-{000..127}.tar", and any credentials as storage_options.'
            )
        if is_remote(piece):
            yield from _expand(piece)
        else:
            local = _local_path(piece)
            yield from [local] if os.path.lexists(local) else _expand(local, len(_existing_folder(local)))


def _pieces(text: str) -> Iterator[str]:
    """Split at ``::``, except in a URL's password, IPv6 address or query."""
    start = 0
    while start <= len(text):
        match = _PIECE.match(text, start)
        assert match is not None
        yield match[0]
        start = match.end() + 2


def _local_path(pattern: str) -> str:
    if match := re.match(r"file://(?:localhost(?=/))?", pattern, re.IGNORECASE):
        path = pattern[match.end() :]
        return path if os.path.lexists(path) else unquote(path, errors="surrogateescape")
    return os.path.expanduser(pattern)


def _existing_folder(pattern: str) -> str:
    """The deepest folder of the pattern that exists. Wildcards and braces in its name are taken literally."""
    folder = os.path.dirname(pattern)
    while folder and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return folder


def _expand(pattern: str, start: int = 0) -> Iterator[str]:
    if _NESTED.search(pattern, start):
        raise ValueError(f"{public_name(pattern)} has braces within braces. Pass a list of patterns instead.")
    groups = list(_BRACES.finditer(pattern, start))
    count = math.prod(each[3].count(",") + 1 if each[3] else abs(int(each[2]) - int(each[1])) + 1 for each in groups)
    if count > MAX_NAMES:
        raise ValueError(
            f"{public_name(pattern)} stands for more than {MAX_NAMES:,} names, which is the limit. Check its braces, "
            "or pass the folder or a pattern with *."
        )
    texts = _BRACES.split(pattern[start:])[:: _BRACES.groups + 1]
    for chosen in itertools.product(*map(_choices, groups)):
        yield pattern[:start] + "".join(text + choice for text, choice in zip(texts, (*chosen, ""), strict=True))


def _choices(braces: re.Match[str]) -> list[str]:
    first, last, listed = braces.groups()
    if listed:
        return listed.split(",")
    padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    width, step = max(len(first), len(last)) if padded else 0, 1 if int(first) <= int(last) else -1
    return [str(number).zfill(width) for number in range(int(first), int(last) + step, step)]


def _shards_at(path: str, wanted: Callable[[str], bool]) -> Iterator[Shard]:
    if os.path.isdir(path):
        return map(_shard, sorted(name for name in _files_below(path, ()) if wanted(name)))
    return iter([_shard(path)])


def _files_below(folder: str, above: tuple[str, ...]) -> Iterator[str]:
    """Links are followed, but not round a loop."""
    if (real := os.path.realpath(folder)) in above:
        return
    if os.path.isdir(os.path.join(folder, DELTA_LOG)):
        raise delta_table(folder)
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not entry.name.startswith(HIDDEN)]
    for entry in entries:
        yield from _files_below(entry.path, (*above, real)) if entry.is_dir() else [entry.path]


def _shard(path: str) -> Shard:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        what = "is a link to a file that does not exist" if os.path.islink(path) else "does not exist"
        raise FileNotFoundError(f"{path} {what}. Check the path, or leave it out.") from None
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} is a pipe or a device, and a shard is read more than once. Save it as a file.")
    return Shard(path, status.st_size, str(status.st_mtime_ns))
