"""Benchmarks of `jaxbayes`."""
