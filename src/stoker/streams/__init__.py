"""Rows straight from shards: their description, their order, and the process that reads them.

The words of this package:

- An *extent* is a range of a shard that is fetched and opened in one go.
- A *lane* is one share of the extents, read as a sequence of rows. The lanes take turns at the epoch's rows.
- A *place* is a row's position in the epoch, over all ranks.
- A *window* is a few extents of a lane, whose rows are shuffled together.
- A *block* is a run of a lane's source rows that passes the stages as one task.
- A *pass* is one time through an input. ``repeat`` makes several in an epoch.
"""

import sys


def is_stream(value: object) -> bool:
    """It imports nothing, so that a program without streams does not wait for this package to load."""
    return isinstance(value, getattr(sys.modules.get("stoker.streams.description"), "Stream", ()))
