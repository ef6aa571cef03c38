"""What runs in a worker, whichever executor it belongs to."""
