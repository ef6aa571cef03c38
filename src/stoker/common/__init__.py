"""Small routines that any layer may need: checks of arguments, nested batches, dtypes, files, units and text."""
