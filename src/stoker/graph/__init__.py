"""Graph mini-batches: neighbour sampling whose memory can be predicted and bounded."""
