"""The Gibbs sweep of Bayesian matrix factorisation, as a kernel.

    rating[u, i] ~ N(users[u, 0] + items[i, 0] + users[u, 1:] · items[i, 1:], 1 / noise_precision)
    users[u] ~ N(μ, Λ⁻¹),  μ ~ N(0, (2Λ)⁻¹),  Λ ~ Wishart(I, rank + 3),  and likewise the items
    noise_precision ~ Gamma(1, 0.01)

μ and Λ are not part of the position: the density integrates them out, and each sweep draws them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbayes.core.backend import on_cpu
from jaxbayes.core.noise import Stream, stream
from jaxbayes.kernels import Kernel
from jaxbayes.models.bpmf import rows
from jaxbayes.models.bpmf.rows import Side
from jaxbayes.models.common.blocks import data_of, names_in, restrict, whole_of

MEAN_WEIGHT = 2.0
EXTRA_FREEDOM = 2
"""Degrees of freedom beyond the dimension: the fewest at which a new user's variance is finite."""
NOISE_SHAPE, NOISE_RATE = 1.0, 0.01


class Ratings(NamedTuple):
    by_user: Side
    by_item: Side
    size: Array


class State(NamedTuple):
    position: Any
    means: Array
    """μ of the users and of the items."""
    precisions: Array


class Info(NamedTuple):
    training_error: Array
    """The root mean square residual."""


def _posterior(vectors: Array) -> tuple[Array, Array]:
    """The mean and the inverse scale matrix of the Normal-Wishart given `vectors`."""
    (count, size), mean = vectors.shape, vectors.mean(0)
    centred, weight = vectors - mean[None], count / (MEAN_WEIGHT + count)
    scatter = jnp.matmul(centred.T, centred, precision="highest")
    spread = MEAN_WEIGHT * weight * jnp.outer(mean, mean)
    return weight * mean, jnp.eye(size, dtype=vectors.dtype) + scatter + spread


def _populations(noise: Stream, sides: list[Array], chi_squared: Array) -> tuple[Array, Array]:
    """μ and Λ of both sides, by Bartlett's decomposition."""

    def draw(centre: Array, scale: Array, count: Array, diagonal: Array, normal: Array) -> tuple:
        bartlett = jnp.tril(normal[1:], -1) + jnp.diag(jnp.sqrt(diagonal))
        lower = jnp.linalg.cholesky(scale)
        root = jax.scipy.linalg.solve_triangular(lower, bartlett, lower=True, trans=1)
        shift = jax.scipy.linalg.solve_triangular(bartlett, normal[0], lower=True, trans=1)
        mean = centre + (lower * shift[None]).sum(1) / jnp.sqrt(MEAN_WEIGHT + count)
        return mean, jnp.matmul(root, root.T, precision="highest")

    centres, scales = map(jnp.stack, zip(*map(_posterior, sides), strict=True))
    counts, size = jnp.array([len(side) for side in sides], centres.dtype), centres.shape[1]
    normal = noise.normal((2, size + 1, size), centres.dtype)
    return jax.vmap(draw)(centres, scales, counts, chi_squared, normal)


@dataclass(frozen=True)
class Gibbs(Kernel):
    tiled: bool | None = None

    def init(self, logdensity: Any, position: Any) -> State:
        data_of(logdensity, Ratings, "bpmf")
        users = whole_of(logdensity, position)["users"]
        size = users.shape[1]
        return State(position, *(jnp.zeros(s, users.dtype) for s in ((2, size), (2, size, size))))

    def step(self, key: Array, logdensity: Any, state: State) -> tuple[State, Info]:
        data, noise = data_of(logdensity, Ratings, "bpmf"), stream(key)
        whole, moving = whole_of(logdensity, state.position), names_in(logdensity, state.position)
        sides = [whole["users"], whole["items"]]
        size, dtype = sides[0].shape[1], sides[0].dtype
        # Each gamma draw is a loop to compile, so all are made together.
        freedom = [len(side) + size + EXTRA_FREEDOM - jnp.arange(size) for side in sides]
        shapes = jnp.concatenate([*freedom, 2 * NOISE_SHAPE + data.size[None]]).astype(dtype) / 2
        gammas = jnp.exp(noise.fork(0).log_gamma(shapes))
        means, precisions = _populations(noise.fork(1), sides, 2 * gammas[:-1].reshape(2, size))
        priors = jnp.concatenate([precisions, (precisions * means[:, None]).sum(2)[..., None]], 2)
        tiled = not on_cpu() if self.tiled is None else self.tiled
        draw, errors = rows.in_tiles if tiled else rows.in_turn, None
        for number, (name, other) in enumerate([("users", "items"), ("items", "users")]):
            if name in moving:
                normal = noise.fork(2 + number).normal(whole[name].shape, dtype)
                whole[name], errors = draw(
                    data[:2][number], whole[other], priors[number], whole["noise_precision"], normal
                )
        error = _squared_error(whole, data) if errors is None else jnp.maximum(errors, 0).sum()
        whole["noise_precision"] = gammas[-1] / (NOISE_RATE + error / 2)
        position = restrict(logdensity, state.position, whole)
        return State(position, means, precisions), Info(jnp.sqrt(error / data.size))


def gibbs() -> Gibbs:
    """A kernel that draws the users, the items and the noise from their exact conditionals.

    It needs the data and the position that `prepare` returns. Inside `jaxbayes.gibbs` it moves
    only the parameters of its block.
    """
    return Gibbs()


def _squared_error(position: dict[str, Array], data: Ratings) -> Array:
    side = jax.tree.map(jnp.asarray, data.by_user)
    users = jnp.asarray(position["users"])[rows.owners(side)][:, None]
    items = jnp.asarray(position["items"]).at[side.partners].get(mode="clip")
    fitted = users[..., 0] + items[..., 0] + (users[..., 1:] * items[..., 1:]).sum(-1)
    return jnp.where(side.partners < len(position["items"]), (side.values - fitted) ** 2, 0).sum()


def logdensity(position: dict[str, Array], data: Ratings) -> Array:
    """The log posterior density, up to a constant."""
    precision = position["noise_precision"]
    value = (NOISE_SHAPE - 1 + data.size / 2) * jnp.log(precision)
    value -= precision * (NOISE_RATE + _squared_error(position, data) / 2)
    for vectors in (position["users"], position["items"]):
        freedom = sum(vectors.shape) + EXTRA_FREEDOM
        value -= freedom / 2 * jnp.linalg.slogdet(_posterior(vectors)[1])[1]
    return value
