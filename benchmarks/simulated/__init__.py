"""The tuner on simulated machines."""
