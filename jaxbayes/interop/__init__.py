"""NumPyro's models as ours. NumPyro itself is imported on first use."""
