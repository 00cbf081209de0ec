"""What `variational` does differently when it may look at only a batch of rows in each step.

Scaled up from B of N rows, a plain gradient has noise of √(N / B) posterior sds, which no number
of steps averages away. So a batch only estimates how the gradient differs from an exact one at an
anchor nearby (Johnson and Zhang, 2013), and that noise does not grow with N. Rows are drawn partly
by their leverage, or a batch would seldom hold any of the few that inform a rare category.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from jaxbayes.core import batches
from jaxbayes.core.compile import Program
from jaxbayes.core.trees import Array, PyTree
from jaxbayes.estimation.gaussian import Gaussian
from jaxbayes.estimation.lbfgs import descend
from jaxbayes.estimation.minibatch import Minibatches, take_rows
from jaxbayes.estimation.objective import HostObjective
from jaxbayes.estimation.problem import FlatDensity

Guess = tuple[Gaussian, np.ndarray | None]
_SUBSET = 2**16  # rows from which the first guess takes its curvature
_PASS = 2**13  # rows at a time, at least, in an exact sum
_CHECKED_TERMS = 2**30  # rows × draws in the importance check
_FEWEST_CHECKED = 100
_DIRECTIONS = 4  # random ones, along which a row's leverage is measured


class Anchored(NamedTuple):
    """The data, with the exact gradient of the log-density at one point."""

    data: PyTree
    anchor: Array
    gradient: Array


@dataclass(frozen=True)
class _Tempered(FlatDensity):
    """Of a `share` of the rows, with that share of the prior, so that the mode stays put."""

    batched: Minibatches
    share: float

    def __call__(self, vector: Array, data: PyTree) -> Array:
        return self.share * self.batched.prior(vector) + self.batched.terms(vector, data).sum()


def _leverages(batched: Minibatches, point: Array, moves: Array, data: PyTree) -> Array:
    """For each row, the squared slopes of its log-likelihood along `moves`. Padded at the end."""

    def of_batch(first: Array) -> Array:
        index = jax.numpy.minimum(first + jax.numpy.arange(batched.size), batched.rows - 1)
        batch = take_rows(data, batched.rows, index)
        _, slopes = jax.linearize(lambda vector: batched.terms(vector, batch), point)
        return (jax.vmap(slopes)(moves) ** 2).sum(0)

    return jax.lax.map(of_batch, jax.numpy.arange(0, batched.rows, batched.size)).ravel()


class LargeData:
    """A model's density over all rows, by batches and by a few exact passes."""

    def __init__(self, batched: Minibatches, start: Array, data: PyTree) -> None:
        self._batched, self._start, self._data = batched, start, data
        self._exact = replace(batched, size=min(batched.rows, max(batched.size, _PASS)))
        self._objective = HostObjective(self._exact, batched.density.layout, start, data)
        self._leverages = Program(_leverages, self._exact)

    def first_guess(
        self, key: Array, generator: np.random.Generator, guess: Callable[..., Guess]
    ) -> Guess:
        """`guess(density, start, data)` on some of the rows, then moved to the mode of all."""
        batched, flat, rows = self._batched, self._batched.density, self._batched.rows
        count = min(rows, max(_SUBSET, batched.size))
        index = np.sort(generator.choice(rows, count, replace=False))
        subset = take_rows(jax.device_get(self._data), rows, index)
        density = _Tempered(flat.logdensity, flat.layout, True, batched, count / rows)
        gaussian, root = guess(density, self._start, jax.device_put(subset))
        if root is None:
            ascend = Program(Minibatches.ascend, batched, None, 2000)
            mean = np.asarray(ascend(key, gaussian.mean, self._data))
            before, after = self._objective.at_rows(np.stack([gaussian.mean, mean]))[0]
            return gaussian._replace(mean=mean if after < before else gaussian.mean), None
        shrink = math.sqrt(count / rows)
        with np.errstate(all="ignore"):
            mode, _ = descend(
                self._objective, gaussian.mean, root * shrink, max_steps=30, target=0.1
            )
        return Gaussian(mode.position, gaussian.root * shrink), root * shrink

    def anchored_at(self, point: np.ndarray) -> Anchored:
        value, gradient = self._objective.value_and_gradient(point)
        if not np.isfinite(value + gradient).all():
            self._batched.density.refuse_start(self._start, self._data)
        return Anchored(self._data, point, -gradient)

    def draw_batches(
        self, generator: np.random.Generator, gaussian: Gaussian, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows of `count` batches, and weights with which each sums to an unbiased total."""
        rows, size, dtype = self._batched.rows, self._batched.size, self._start.dtype
        noise = generator.standard_normal((_DIRECTIONS, len(gaussian.mean)))
        moves = (gaussian.colour(noise) - gaussian.mean).astype(dtype)
        chances = np.array(self._leverages(gaussian.mean, moves, self._data), float)[:rows]
        chances[~np.isfinite(chances)] = 0
        chances += chances.mean() or 1  # Half the draws are uniform, which bounds every weight.
        chances /= chances.sum()
        index = generator.choice(rows, (count, size), p=chances)
        return index.astype(np.int32), (1 / (size * chances[index])).astype(dtype)

    def estimate(self, vector: Array, anchored: Anchored, index: Array, weights: Array) -> Array:
        """A function of `vector` whose gradient is, on average over batches, the log-density's."""
        batched = self._batched
        batch = take_rows(anchored.data, batched.rows, index)

        def scaled_up(vector: Array) -> Array:
            return batched.prior(vector) + (weights * batched.terms(vector, batch)).sum()

        correction = anchored.gradient - jax.grad(scaled_up)(anchored.anchor)
        return scaled_up(vector) + (vector * correction).sum()

    def logdensities(self, points: np.ndarray) -> np.ndarray:
        """The exact log-density at as many of the first points as is affordable.

        In float32 a term that all rows share, such as log σ, is rounded alike in each, and over
        millions of rows that adds up to several nats. So this sum is in float64 where it can be.
        """
        points = points[: max(_FEWEST_CHECKED, _CHECKED_TERMS // self._batched.rows)]
        exact = replace(self._exact, size=min(self._exact.rows, 1024))

        def evaluate(points: np.ndarray) -> np.ndarray:
            values = batches.map_draws(Program(exact), points, self._data, size=_FEWEST_CHECKED)
            return np.where(values < np.inf, values, -np.inf).astype(float)

        if jax.default_backend() != "tpu":
            # A model may fix its own types, as in the carry of a scan.
            with contextlib.suppress(TypeError), jax.enable_x64(True):
                return evaluate(points)
        return evaluate(points.astype(self._start.dtype))
