"""The log posterior that every method works on.

A position is one vector: the Bayesian weights in units of their prior, then the log of each
learned noise level. `LogPosterior` is the static half of the problem and `Data` holds its arrays.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbayes.nn import priors
from jaxbayes.nn.distributions import Distribution
from jaxbayes.nn.likelihoods import LOG_NOISE_MEAN, LOG_NOISE_STD, Likelihood
from jaxbayes.nn.network import Arrays
from jaxbayes.nn.tracing import Forward


class Rows(NamedTuple):
    features: Any
    targets: Any
    counts: Any  # the weight of each term of the likelihood: 1 as a rule, and 0 for padding


class Data(NamedTuple):
    rows: Any  # `Rows`, or None for a program that is given them in batches
    fixed: Arrays
    prior_mean: Any
    prior_scale: Any
    log_unit: Any  # for each output: the log of the known noise, or of the targets' spread
    stride: Any  # how far an optimiser steps in each coordinate, at most 1

    @property
    def size(self) -> int:
        """The number of rows at hand."""
        return len(self.rows.targets)


@dataclasses.dataclass(frozen=True)
class LogPosterior:
    forward: Forward
    likelihood: Likelihood
    learn_scale: bool
    custom_prior: priors.LogPrior | None
    rows: int  # in the whole data set

    @property
    def size(self) -> int:
        """The number of Bayesian weights."""
        return self.forward.network.size

    def weights(self, position: Any, data: Data) -> Any:
        return data.prior_mean + data.prior_scale * position[: self.size]

    def log_noise(self, position: Any, data: Data) -> Any:
        learned = self.likelihood.noise == "learned"
        return data.log_unit + position[self.size :] if learned else data.log_unit

    def outputs(self, position: jax.Array, data: Data, features: Any) -> jax.Array:
        weights = self.forward.network.unflatten(self.weights(position, data))
        return self.forward.outputs(weights, data.fixed, features)

    def distribution(self, position: jax.Array, data: Data, features: Any) -> Distribution:
        outputs = self.outputs(position, data, features)
        return self.likelihood(outputs, self.log_noise(position, data))

    def log_likelihood(self, position: jax.Array, data: Data, rows: Rows) -> jax.Array:
        values = self.distribution(position, data, rows.features).log_density(rows.targets)
        return jnp.sum(values * rows.counts)

    def log_prior(self, position: jax.Array, data: Data, released: Any = True) -> jax.Array:
        """Until `released`, learned scales are held at one."""
        network = self.forward.network
        noise = jax.scipy.stats.norm.logpdf(position[self.size :], LOG_NOISE_MEAN, LOG_NOISE_STD)
        if self.custom_prior is None:
            whitened = position[: self.size]
            density = priors.log_density(network, whitened, learn_scale=False)
            if self.learn_scale:
                learned = priors.log_density(network, whitened, learn_scale=True)
                density = jnp.where(released, learned, density)
            return noise.sum() + density
        weights = network.unflatten(self.weights(position, data))
        named = {leaf.name: array for leaf, array in zip(network.weights, weights, strict=True)}
        return noise.sum() + self.custom_prior(named)

    def estimate(self, position: jax.Array, data: Data, rows: Rows) -> jax.Array:
        """The log posterior, with the likelihood of `rows` scaled to the whole data set."""
        share = len(rows.targets) / self.rows
        return self.log_prior(position, data) + self.log_likelihood(position, data, rows) / share

    def __call__(self, position: jax.Array, data: Data, released: Any = True) -> jax.Array:
        log_prior = self.log_prior(position, data, released)
        return log_prior + self.log_likelihood(position, data, data.rows)


def minibatch(
    key: jax.Array, data: Data, size: int, step: jax.Array, cursor: jax.Array
) -> tuple[Rows, jax.Array]:
    """The next rows, and the cursor after them.

    The rows were shuffled once. Each epoch walks through them from a random place, which visits
    each row once, as a new permutation would, at a cost that does not grow with the data.
    """
    if size >= data.size:
        return data.rows, cursor
    new_epoch = step % (data.size // size) == 0
    cursor = jnp.where(new_epoch, jax.random.randint(key, (), 0, data.size, cursor.dtype), cursor)
    index = (cursor + jnp.arange(size)) % data.size
    return jax.tree.map(lambda a: jnp.asarray(a)[index], data.rows), cursor + size
