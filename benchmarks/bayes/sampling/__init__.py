"""`jaxbayes.sample` against NumPyro, BlackJAX, nutpie and Stan."""
