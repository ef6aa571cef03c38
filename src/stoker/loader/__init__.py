"""What to compute: epochs, order and resume."""
