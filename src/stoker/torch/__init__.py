"""The drop-in for torch."""
