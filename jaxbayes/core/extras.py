"""Optional dependencies, imported on first use."""

import importlib
from typing import Any


def require(module: str, *, extra: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").split(".")[0] != module.split(".")[0]:
            raise
        raise ModuleNotFoundError(
            f'This needs {error.name}, from the "{extra}" extra. In a clone of jaxbayes, run: '
            f'pip install ".[{extra}]"',
            name=error.name,
        ) from None
