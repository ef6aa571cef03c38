"""Whole epochs over datasets that are already in memory."""
