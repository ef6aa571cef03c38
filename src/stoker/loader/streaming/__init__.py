"""Run a ``stoker.stream`` for a loader: its batches, its saved states and its report."""
