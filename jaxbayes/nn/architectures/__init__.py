"""Networks that are ready to be made Bayesian. Each is an ordinary NNX module."""
