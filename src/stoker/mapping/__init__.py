"""``stoker.map``, ``imap`` and ``filter``. Only a ``Dataset`` or ``output=`` makes them import pyarrow."""
