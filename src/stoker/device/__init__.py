"""Pinning, and copies to torch and JAX devices."""
