"""CPC models: an encoder, a context network and a predictor, for each kind of data."""

import jaxcpc.versions  # noqa: F401
