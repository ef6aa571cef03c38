"""Small routines that any layer may need: checks of arguments, nested batches, files, units and text."""
