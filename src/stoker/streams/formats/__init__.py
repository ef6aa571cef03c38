"""The formats of shards."""

from stoker.streams.formats.names import FORMATS, format_of

__all__ = ["FORMATS", "format_of"]
