import os

from tests.device.stand_in import keep_busy, stand_in  # noqa: F401

os.environ.setdefault("DGLBACKEND", "pytorch")  # Otherwise DGL writes a settings file into the home folder.
