"""``stoker.map`` and ``stoker.imap``. Only a ``Dataset`` or ``output=`` makes them import pyarrow."""
