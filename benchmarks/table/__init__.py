"""Table beside torch, a bare gather and the disk."""
