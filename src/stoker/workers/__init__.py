"""The life of worker processes."""
