"""Callbacks that put every rank's place in a stream into a trainer's checkpoints."""
