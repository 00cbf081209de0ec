"""Say so plainly when the installed Flax cannot work with the installed JAX."""

import sys
from importlib import metadata

try:
    from flax import nnx  # noqa: F401
except (AttributeError, ImportError, TypeError) as error:
    if isinstance(error, ModuleNotFoundError) and error.name == "flax":
        raise
    _PAIR = (
        "jax==0.12.1 flax==0.12.12" if sys.version_info >= (3, 12) else "jax==0.10.2 flax==0.12.8"
    )
    raise ImportError(
        f"Flax {metadata.version('flax')} does not work with JAX {metadata.version('jax')} "
        f"({error!s:.100}). Install a pair that does: pip install {_PAIR}"
    ) from error
