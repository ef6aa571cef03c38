"""Seeds, and the generators that they are for."""
