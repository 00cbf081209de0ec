"""Priors over weights. Methods work in units of the prior, where every weight is about N(0, 1)."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxbayes.nn.network import Network, Pretrained

LogPrior = Callable[[Mapping[str, jax.Array]], jax.Array]

_DEGREES = 4.0  # of the scaled inverse chi-square prior on a learned variance
_NUDGE = 0.1  # of the usual scale, for weights that adjust a pretrained network


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prior:
    """A Gaussian prior that keeps a layer's outputs near the size of its inputs.

    A kernel has standard deviation `scale / sqrt(fan_in)`, or `scale` if `fan_in` is false, and a
    bias has `bias_scale`. With `learn_scale`, `MCLMC` and `NUTS` give each array's variance an
    inverse-gamma factor, integrated out: a multivariate Student t with 4 degrees of freedom.
    The other methods hold that factor at one; the joint mode would shrink every weight to zero.

    >>> prior = Prior(scale=0.5, learn_scale=False)
    """

    scale: float = 1.0
    bias_scale: float = 1.0
    fan_in: bool = True
    learn_scale: bool = True

    def __post_init__(self) -> None:
        for name in ("scale", "bias_scale"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be a positive number, not {getattr(self, name)}.")


def moments(
    prior: Prior, module: Any, network: Network, weights: Sequence[Any]
) -> tuple[np.ndarray, np.ndarray]:
    """The prior mean and standard deviation of every Bayesian weight, as two vectors."""
    nodes = {".".join(map(str, path)): node for path, node in nnx.iter_graph(module)}
    means, scales = [], []
    for leaf, value in zip(network.weights, weights, strict=True):
        parent, _, role = leaf.name.rpartition(".")
        mean: Any = 0.0
        if role == "scale":  # the gain of a normalisation layer
            mean, scale = 1.0, 0.25 * prior.scale
        elif role == "bias" or (len(leaf.shape) < 2 and role.startswith("b")):
            scale = prior.bias_scale
        else:
            fan_in = _fan_in(nodes.get(parent), leaf.shape) if prior.fan_in else 1
            scale = prior.scale / math.sqrt(fan_in) * (_NUDGE if role == "lora_b" else 1.0)
        if isinstance(nodes.get(leaf.name), Pretrained):
            mean, scale = np.asarray(value, np.float64).ravel(), scale * _NUDGE
        means.append(np.broadcast_to(mean, leaf.size))
        scales.append(np.full(leaf.size, scale))
    return np.concatenate(means), np.concatenate(scales)


def _fan_in(layer: Any, shape: tuple[int, ...]) -> int:
    if isinstance(layer, nnx.Embed):
        return shape[-1]  # as Flax initialises it: rows of about unit length
    if isinstance(layer, nnx.Linear | nnx.LinearGeneral):
        return int(np.prod(layer.in_features))
    return math.prod(shape[:-1])


def log_density(network: Network, whitened: jax.Array, *, learn_scale: bool) -> jax.Array:
    """The normalised log-density of weights that are given in units of their prior."""
    if not learn_scale:
        return -0.5 * (jnp.sum(whitened**2) + whitened.size * math.log(2 * math.pi))
    sizes = [leaf.size for leaf in network.weights]
    total = jnp.zeros((), whitened.dtype)
    for part in jnp.split(whitened, np.cumsum(sizes)[:-1]):
        power = (_DEGREES + part.size) / 2
        constant = math.lgamma(power) - math.lgamma(_DEGREES / 2)
        constant -= part.size / 2 * math.log(_DEGREES * math.pi)
        total += constant - power * jnp.log1p(jnp.sum(part**2) / _DEGREES)
    return total
