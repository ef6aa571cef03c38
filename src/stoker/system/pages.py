"""Let go of the pages of mapped files, so that reading through a large one does not add up in a process's memory."""

from __future__ import annotations

from collections.abc import Iterable

from stoker.system import files, mapped


class FilePages:
    """The read-only file mappings that hold the given addresses. Their owner must keep them mapped."""

    def __init__(self, addresses: Iterable[int]) -> None:
        mappings = files.MappedFiles()
        found = ((address, mappings.find(address, 1)) for address in addresses)
        self._ranges = {(address - at[1], at[0].size) for address, at in found if at and not at[0].writable}

    def release(self) -> None:
        """The page cache keeps them, and the next read maps them again."""
        for address, size in self._ranges:
            mapped.done_with(address, size)
