"""Faster versions of torchvision's transforms that give the same bits, and the hooks that put them in place."""
