"""Readers and batching, in NumPy only."""
