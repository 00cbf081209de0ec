"""`python -m benchmarks accelerator`: what to check and measure in a short visit to a device."""
