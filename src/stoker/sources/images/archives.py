"""Images in tar and zip files, read in place."""

from __future__ import annotations

import os
import posixpath
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.sources.identity import Files
from stoker.sources.images.collection import CURE, Collection, by_folder, is_hidden, is_image, names_beside
from stoker.sources.labels import Labels, read_labels, spellings

SUFFIXES = (".tar", ".zip", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")

_TAR, _STORED, _DEFLATED, _FOLDER, _ABSENT = range(5)
_COMPRESSED = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_LABEL = ".cls"
_NO_CRC = -1
_ZIP_HEADER = struct.Struct("<4s22xHH")


class _Member(NamedTuple):
    kind: int
    archive: int = 0
    offset: int = 0
    size: int = 0
    unpacked: int = 0
    crc: int = _NO_CRC


class Archives(Collection):
    _crcs: NDArray[np.int64] | None = None
    """Each row's, if the archives are zip files."""
    _beside: dict[str, NDArray[np.int64]] | None = None
    """For each suffix, each row's member."""

    def __init__(self, paths: list[str], labels: str | None, beside: Sequence[str] = ()) -> None:
        self._paths = sorted(paths)
        self.path = paths[0] if len(paths) == 1 else f"the {len(paths)} archives in {os.path.commonpath(paths)}"
        self._stoker_files = self._new_files()
        members = self._gather(beside, labelled=labels is not None)
        root, shared = _common_folders([name for name in members if is_image(name)])

        def find(key: str) -> str | None:
            names = (prefix + each for each in spellings(key) for prefix in ("", root, shared))
            return next((name for name in names if name in members and members[name].kind != _FOLDER), None)

        def row_names() -> Iterator[str]:
            return (root + key if labels is None else find(key) or "" for key in self.index.keys)

        if labels is None:
            self.index = self._by_name(members, root)
        else:
            self.index = read_labels(labels, lambda key: find(key) is not None, self.path)
        if beside:
            self._beside = {
                suffix: _table((_sidecar(name, members, suffix) for name in row_names()), members) for suffix in beside
            }
        table = _table(row_names(), members)
        self._members = np.ascontiguousarray(table[:, :-1])
        self._crcs = table[:, -1].copy() if (table[:, -1] != _NO_CRC).any() else None
        self._identify(self._stoker_files)

    def _new_files(self) -> Files:
        files = Files(CURE)
        files.note(*self._paths)
        return files

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_stoker_files" not in state and np.isin(self._members[:, 0], (_STORED, _DEFLATED)).any():
            listed = (member for number, path in enumerate(self._paths) for _, member in _list(path, number))
            crcs = {member[1:3]: member.crc for member in listed}
            self._crcs = np.array([crcs.get(tuple(place), _NO_CRC) for place in self._members[:, 1:3].tolist()])

    def _gather(self, beside: Sequence[str], *, labelled: bool) -> dict[str, _Member]:
        members: dict[str, _Member] = {}
        for number, path in enumerate(self._paths):
            listed = {name: each for name, each in _list(path, number) if not any(map(is_hidden, name.split("/")))}
            nested = any("/" in name and is_image(name) for name in listed)
            if len(self._paths) > 1 and not (labelled or nested or any(name.endswith(_LABEL) for name in listed)):
                stem = os.path.splitext(os.path.basename(path))[0]  # One archive for each class, as ImageNet comes.
                listed = {f"{stem}/{name}": each for name, each in listed.items()}
            repeated = (name for name in listed if name in members)
            if twice := next((name for name in repeated if _is_data(name) or name.endswith(tuple(beside))), None):
                raise ValueError(
                    f"{twice!r} is in both {self._paths[members[twice].archive]} and {path}. "
                    "Names must differ between archives that are read as one."
                )
            members.update(listed)
        return members

    def _by_name(self, members: dict[str, _Member], root: str) -> Labels:
        inside = {name.removeprefix(root): each for name, each in members.items() if name.startswith(root)}
        keys = sorted((key for key, each in inside.items() if each.kind != _FOLDER and is_image(key)), key=_order)
        if any(name.endswith(_LABEL) for name in inside) and any(
            _sidecar(key, inside, _LABEL) in inside for key in keys
        ):
            index = by_folder(keys, iter(()), [], self.path)
            index.values[:] = [self._label_beside(key, inside) for key in keys]
            return index
        loose = [key for key in keys if "/" not in key]
        classes = {key.partition("/")[0] for key, each in inside.items() if "/" in key or each.kind == _FOLDER}
        return by_folder(loose, (key for key in keys if "/" in key), sorted(classes), self.path)

    def _label_beside(self, key: str, members: dict[str, _Member]) -> int:
        member = members.get(_sidecar(key, members, _LABEL))
        text = b"" if member is None else self._bytes(member, f"The {_LABEL} file of {key!r} in {self.path}")
        try:
            return int(text.decode("utf-8-sig"))
        except ValueError:
            raise ValueError(f"The {_LABEL} file of {key!r} in {self.path} is missing, or holds no integer.") from None

    def describe(self, row: int) -> str:
        member = _Member(*self._members[row].tolist())
        return f"{self.index.keys[row]!r} in {self.path if member.kind == _ABSENT else self._paths[member.archive]}"

    def _read(self, row: int) -> bytes:
        member = _Member(*self._members[row].tolist())
        if member.kind == _ABSENT:
            raise KeyError(f"The label file names {self.index.keys[row]!r}, which is not in {self.path}.")
        self.check_size(row, max(member.size, member.unpacked))
        return self._bytes(
            member if self._crcs is None else member._replace(crc=int(self._crcs[row])), self.describe(row)
        )

    def read_beside(self, row: int, suffix: str) -> bytes:
        assert self._beside is not None
        member, name = _Member(*self._beside[suffix][row].tolist()), f"The {suffix} file of {self.describe(row)}"
        if member.kind in (_ABSENT, _FOLDER):
            raise FileNotFoundError(f"{name} does not exist.")
        self.check_size(row, max(member.size, member.unpacked))
        return self._bytes(member, name)

    def _bytes(self, member: _Member, name: str) -> bytes:
        with self._stoker_files.open(self._paths[member.archive]) as file:
            try:
                return _extract(file, member)
            except (ValueError, zlib.error, struct.error) as error:
                raise ValueError(f"{name} cannot be read: the archive is damaged ({error}). Copy it again.") from None


def _extract(file: BinaryIO, member: _Member) -> bytes:
    offset = member.offset
    if member.kind != _TAR:
        magic, *lengths = _ZIP_HEADER.unpack(os.pread(file.fileno(), _ZIP_HEADER.size, offset))
        if magic != b"PK\x03\x04":
            raise ValueError("its header is gone")
        offset += _ZIP_HEADER.size + sum(lengths)
    data = os.pread(file.fileno(), member.size, offset)
    if member.kind == _DEFLATED:
        data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, member.unpacked + 1)
    if len(data) != member.unpacked:
        raise ValueError(f"it gave {len(data)} bytes of {member.unpacked}")
    if member.crc != _NO_CRC and zlib.crc32(data) != member.crc:
        raise ValueError("its bytes do not match their CRC")
    return data


def _order(key: str) -> tuple[str, ...]:
    folder, _, name = key.rpartition("/")
    return folder.partition("/")[0], folder, name


def _is_data(name: str) -> bool:
    return is_image(name) or name.endswith(_LABEL)


def _sidecar(key: str, members: dict[str, _Member], suffix: str) -> str:
    own, shared = names_beside(key, suffix)
    return own if own in members else shared


def _table(names: Iterable[str], members: dict[str, _Member]) -> NDArray[Any]:
    absent = _Member(_ABSENT)
    return np.fromiter((members.get(name, absent) for name in names), np.dtype((np.int64, len(_Member._fields))))


def _common_folders(names: list[str]) -> tuple[str, str]:
    """The folders around the classes, as in ``tar cf train.tar data/train``, and those around all images."""
    root = shared = posixpath.commonpath({posixpath.dirname(name) for name in names} or {""})
    if not any("/" in name[len(shared) + 1 :] for name in names):
        root = shared.rpartition("/")[0]
    return root and root + "/", shared and shared + "/"


def _list(path: str, number: int) -> Iterator[tuple[str, _Member]]:
    with open(path, "rb") as file:
        head = file.read(512)
    is_tar = head[257:262] == b"ustar"
    for magic, tool in _COMPRESSED.items():
        if head.startswith(magic) and not is_tar:
            raise ValueError(f"{path} is compressed with {tool}, so it cannot be read at random. Decompress it first.")
    try:
        for name, member in (_zip if head.startswith(b"PK") and not is_tar else _tar)(path, number):
            yield _plain(name), member
    except (tarfile.TarError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a whole tar or zip file, nor a folder or an LMDB ({error}).") from None


def _plain(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")


def _tar(path: str, number: int) -> Iterator[tuple[str, _Member]]:
    files: dict[str, _Member] = {}
    links: dict[str, str] = {}
    with open(path, "rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
        while (entry := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]
            name = _plain(entry.name)
            if entry.isdir():
                yield name, _Member(_FOLDER)
            elif entry.islnk() or entry.issym():
                links[name] = _plain(posixpath.join(posixpath.dirname(name) if entry.issym() else "", entry.linkname))
            elif entry.issparse() and _is_data(name):
                raise ValueError(f"{name!r} in {path} is stored with holes. Make the file without `tar --sparse`.")
            elif entry.isfile():
                files[name] = _Member(_TAR, number, entry.offset_data, entry.size, entry.size)
        # tarfile takes a cut or a damaged header for the end.
        if os.pread(file.fileno(), tarfile.BLOCKSIZE, archive.offset) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it breaks off at byte {archive.offset}")
    yield from files.items()
    for name, target in links.items():
        if target in files:
            yield name, files[target]
        elif is_image(name):
            raise ValueError(f"{name!r} in {path} is a link to {target!r}, which is not in it. Make it with `tar -h`.")


def _zip(path: str, number: int) -> Iterator[tuple[str, _Member]]:
    kinds = {zipfile.ZIP_STORED: _STORED, zipfile.ZIP_DEFLATED: _DEFLATED}
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            name = _zip_name(entry)
            if name.endswith("/"):
                yield name, _Member(_FOLDER)
            elif entry.compress_type in kinds and not entry.flag_bits & 1:
                kind = kinds[entry.compress_type]
                yield name, _Member(kind, number, entry.header_offset, entry.compress_size, entry.file_size, entry.CRC)
            elif is_image(name):
                raise ValueError(f"{name!r} in {path} is encrypted, or neither stored nor deflated. Use `zip -0`.")


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """Many tools write UTF-8 without saying so, and some write backslashes."""
    name = entry.filename.replace("\\", "/")
    try:
        return name if entry.flag_bits & 0x800 else name.encode("cp437").decode()
    except UnicodeError:
        return name
