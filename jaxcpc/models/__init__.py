"""CPC models: an encoder, a context network and a predictor, for each kind of data."""
