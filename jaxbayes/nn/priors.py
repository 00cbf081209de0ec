"""Priors over weights. Methods work in units of the prior, where every weight is about N(0, 1)."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from flax import nnx

from jaxbayes.nn.network import Network, Pretrained
from jaxbayes.nn.tracing import Forward

LogPrior = Callable[[Mapping[str, jax.Array]], jax.Array]

_HIDDEN, _LAST = math.sqrt(2), 5.0
_DEGREES = 4.0  # of the scaled inverse chi-square prior on a learned variance
_NUDGE = 0.1  # of the usual scale, for weights that adjust a pretrained network


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prior:
    """A Gaussian prior: a kernel has standard deviation `scale / sqrt(fan_in)`.

    By default `scale` is √2, which keeps a layer's outputs near the size of its inputs, and 5 in
    the last layer, which leaves the size of the function to the data. A number applies to every
    layer. `fan_in=False` drops the division. A bias has standard deviation `bias_scale`, and the
    gain of a normalisation layer is 1 ± 0.25.

    With `learn_scale`, `MCLMC` and `NUTS` let the data choose a factor on each array's variance.
    If a single layer is Bayesian, the factor is inverse-gamma and is integrated out: a multivariate
    Student t with 4 degrees of freedom. Hidden layers would shrink too far that way, so with them
    the factor can only widen the prior. The other methods hold it at one.

    >>> standard_normal = Prior(scale=1.0, fan_in=False, learn_scale=False)
    """

    scale: float | None = None
    bias_scale: float = 1.0
    fan_in: bool = True
    learn_scale: bool = True

    def __post_init__(self) -> None:
        for name, value in (("scale", self.scale), ("bias_scale", self.bias_scale)):
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number, not {value}.")


def moments(
    prior: Prior, module: Any, forward: Forward, weights: Sequence[Any]
) -> tuple[np.ndarray, np.ndarray]:
    """The prior mean and standard deviation of every Bayesian weight, as two vectors."""
    nodes = {".".join(map(str, path)): node for path, node in nnx.iter_graph(module)}
    network, means, scales = forward.network, [], []
    kernels = [i for i in forward.order_of_use() if len(network.leaves[i].shape) > 1]
    for index, leaf, value in zip(network.chosen, network.weights, weights, strict=True):
        parent, _, role = leaf.name.rpartition(".")
        mean: Any = 0.0
        if role == "scale":  # the gain of a normalisation layer
            mean, scale = 1.0, 0.25
        elif role == "bias" or (len(leaf.shape) < 2 and role.startswith("b")):
            scale = prior.bias_scale
        else:
            scale = prior.scale or (_LAST if kernels[-1:] in ([], [index]) else _HIDDEN)
            scale /= math.sqrt(_fan_in(nodes.get(parent), leaf.shape) if prior.fan_in else 1)
            scale *= _NUDGE if role == "lora_b" else 1.0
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
    density = _student if network.is_one_layer else _widening
    parts = jnp.split(whitened, np.cumsum(sizes)[:-1])
    return jnp.sum(jnp.stack([density(jnp.sum(part**2), part.size) for part in parts]))


def _student(square: jax.Array, size: int) -> jax.Array:
    power = (_DEGREES + size) / 2
    constant = math.lgamma(power) - math.lgamma(_DEGREES / 2)
    constant -= size / 2 * math.log(_DEGREES * math.pi)
    return constant - power * jnp.log1p(square / _DEGREES)


def _widening(square: jax.Array, size: int) -> jax.Array:
    """Gaussian while the weights' mean square is below one, with the Student's tail beyond."""
    half, tail = size / 2, _DEGREES / 2
    beyond = math.exp(half * math.log(half) - half - math.lgamma(half)) / tail
    constant = half * math.log(2 * math.pi) + math.log(scipy.special.gammainc(half, half) + beyond)
    ratio = square / size
    return -half * jnp.minimum(ratio, 1) - (half + tail) * jnp.log(jnp.maximum(ratio, 1)) - constant
