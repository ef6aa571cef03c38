"""What the always-on counters cost, and the picture of the report."""
