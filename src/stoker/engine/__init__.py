"""The ordered task stream and its executors."""
