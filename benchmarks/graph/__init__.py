"""Neighbour sampling beside DGL and PyG."""
