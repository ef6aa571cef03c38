"""``stoker doctor``: check the machine and, given a script, watch its first batches on its own loader."""
