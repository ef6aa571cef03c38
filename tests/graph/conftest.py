import os

os.environ.setdefault("DGLBACKEND", "pytorch")  # Otherwise DGL writes a settings file into the home folder.
