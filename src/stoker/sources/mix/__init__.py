"""Several sources as one, in set proportions."""

from stoker.sources.mix.source import Mix

__all__ = ["Mix"]
