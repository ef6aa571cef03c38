"""Tests that hold what is released: names, flags, stored data and random numbers. ``write.py`` made the artefacts."""

import os

os.environ.setdefault("DGLBACKEND", "pytorch")  # Otherwise DGL writes a settings file into the home folder.
