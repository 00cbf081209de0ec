"""Ways to get from a problem to draws of its weights. Each runs under the one driver."""
