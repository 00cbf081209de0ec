"""Warm-up: the metric, the step size and the schedule. All of it is NumPy on the host."""
