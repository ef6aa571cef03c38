"""Copies of batches to torch and JAX devices."""
