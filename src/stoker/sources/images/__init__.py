"""Images from folders, archives and LMDB files, decoded straight into batches."""

from stoker.sources.images.source import Images

__all__ = ["Images"]
