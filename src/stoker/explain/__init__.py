"""Measurements turned into something a person can read."""
