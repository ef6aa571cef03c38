"""Benchmarks of stoker beside its peers. Run them from the repository's root with ``python -m``."""
