"""Benchmarks of `jaxcpc`."""
