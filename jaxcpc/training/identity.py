"""Recognise a stored run's model: by its initial weights, and by what it computes.

A jaxpr cannot be stored, because it changes with the version of JAX. So a checkpoint keeps the
model's outputs for a made-up batch. Both comparisons allow for another machine's rounding.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxcpc.models.cpc import CPC
from jaxcpc.training.checkpoints import model_leaves
from jaxcpc.training.devices import to_host
from jaxcpc.training.programs import compiled

KEPT_OUTPUTS = 4096
FIRST_PREDICTIONS = 256
"""Later ones are left out, since a recurrence may amplify rounding."""


def task(model: CPC, inputs: Array) -> tuple[Array, Array, Array]:
    """A model's predictions, the latents that they choose from, and the right choices."""
    with jax.default_matmul_precision("highest"):
        pairs = model.pairs(inputs, None, None)
    return pairs.queries, pairs.keys, jnp.asarray(pairs.positives)


def fingerprint(model: CPC, inputs: np.ndarray, *, training: bool = True) -> dict[str, np.ndarray]:
    """Some outputs in evaluation mode, and with `training` in the model's present mode too."""
    frozen = nnx.clone(model)
    frozen.eval()
    found = {"inputs": inputs}
    for mode, each in {"evaluation": frozen, **({"training": model} if training else {})}.items():
        queries, *others = jax.device_get(compiled(task, each)(inputs))
        outputs = queries[:, :FIRST_PREDICTIONS], *others
        for name, output in zip(("queries", "keys", "positives"), outputs, strict=True):
            values = np.asarray(output, np.float32).ravel()
            # A prime step visits every channel, and no version of NumPy can change it.
            places = np.arange(KEPT_OUTPUTS) * 2_147_483_647 % len(values)
            found[f"{mode}.{name}"] = values if len(values) <= KEPT_OUTPUTS else values[places]
    return found


def computes_the_same(model: CPC, stored: dict[str, np.ndarray], *, training: bool) -> bool:
    """Whether a model with a checkpoint's weights has its fingerprint. Version 1 kept none."""
    if not stored:
        return True
    try:
        found = fingerprint(model, stored["inputs"], training=training)
    except (TypeError, ValueError):  # It does not even take the same inputs.
        return False
    return all(_close(values, stored[name], 1e-3) for name, values in found.items())


def summarise(variables: Any) -> dict[str, list[float]]:
    """Each array's norm, and its product with a fixed irregular vector."""
    summary = {}
    for name, leaf in model_leaves(variables).items():
        values = to_host(leaf).astype(np.float64).ravel()
        values = values[np.isfinite(values)]
        product = values @ np.sin(np.arange(1.0, len(values) + 1) ** 1.5)
        summary[name] = [float(np.linalg.norm(values)), float(product)]
    return summary


def other_weights(given: dict[str, list[float]], stored: dict[str, list[float]]) -> list[str]:
    """The arrays in which two summaries differ."""
    return [name for name in given if not _close(given[name], stored.get(name, ()), 1e-5)]


def _close(found: Any, stored: Any, share: float) -> bool:
    """Whether the difference's norm is within this share of the stored values' norm."""
    found, stored = (np.where(np.isfinite(x), np.float64(x), 0) for x in (found, stored))
    return found.shape == stored.shape and bool(
        np.linalg.norm(found - stored) <= share * np.linalg.norm(stored)
    )
