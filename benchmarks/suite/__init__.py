"""What the benchmarks share: fresh processes, the results folder, and the list of slices."""
