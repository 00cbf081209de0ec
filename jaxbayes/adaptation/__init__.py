"""Tuning: its contract, its schedule, and the strategies. They run in NumPy and in JAX alike."""
