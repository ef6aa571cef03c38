"""Rows of columns, from memory, ``.npy`` files, Arrow files and TensorDict folders."""

from stoker.sources.table.source import Table

__all__ = ["Table"]
