"""What the suite asks of a fresh process, and what comes back."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

CHAINS = 4


class Job(NamedTuple):
    """One library on one posterior with one seed."""

    posterior: str
    library: str
    metrics: list[str]
    seed: int
    draws: int
    float32: bool
    chain_method: str
    """How a JAX peer runs its chains: "devices" or "vmap"."""
    data: str | None
    """The folder of real data."""
    scratch: str
    """Holds `data.npz` and `init.npz`, and takes the results."""
    builds: str
    """Keeps what nutpie and Stan compile."""

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        """The posterior's "data" or "init", for a process that should not import JAX."""
        with np.load(Path(self.scratch) / f"{name}.npz") as stored:
            return dict(stored)


class Run(NamedTuple):
    """One run of four chains."""

    metric: str
    draws: dict[str, Any]
    """Each parameter, with leading axes (chains, draws)."""
    first_seconds: float | None
    """Of a first call; None when compilation was timed in an earlier process."""
    compiled_seconds: float
    """Of warm-up and sampling, once compiled."""
    gradients: int
    """Warm-up included."""
    divergences: int
