"""Estimate mutual information from samples, with the InfoNCE bound.

For any score f, log N − InfoNCE is a lower bound on I(x; y), and the best score is
log p(y | x) / p(y) plus a function of x (van den Oord, Li and Vinyals 2018). The score here is an
inner product of two small networks. It is trained on one part of the pairs, stopped on a second
and measured on a third, because a bound measured on pairs it has seen is not a bound.
"""

import dataclasses
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

from jaxcpc.loss import info_nce, info_nce_with_metrics
from jaxcpc.loss.checks import check_count

__all__ = ["MutualInformation", "mutual_information"]

_FEWEST_PAIRS = 50
_MOST_INTEGER_CATEGORIES = 64
_STEPS_A_ROUND = 20
_PATIENCE = 10


@dataclasses.dataclass(frozen=True)
class MutualInformation:
    """What `mutual_information` found."""

    nats: float
    """log N − loss on held-out pairs. Up to its noise, it is below the true value."""
    standard_error: float
    """That noise. It does not cover the gap to the true value."""
    ceiling: float
    """log N, which the estimate cannot exceed."""
    log_ratio: Callable[[ArrayLike, ArrayLike], np.ndarray] = dataclasses.field(repr=False)
    """`log_ratio(x, y)` is the learned log p(y | x) / p(y), for each pair of rows."""


def mutual_information(
    key: Array,
    x: ArrayLike,
    y: ArrayLike,
    *,
    batch_size: int = 256,
    steps: int = 2000,
    width: int = 64,
    learning_rate: float = 3e-3,
) -> MutualInformation:
    """A lower bound on the mutual information of independent pairs (x[i], y[i]), in nats.

    Args:
        key: A random key.
        x: One row a pair; further axes are flattened. Strings, booleans and integers with at
            most 64 values are categories. Other numbers may have any scale.
        y: Likewise.
        batch_size: N, the candidates for each pair. At most a fifth of the pairs are used.
        steps: The most training steps. Training ends sooner when it stops helping.
        width: Of the networks' hidden layers and outputs.
        learning_rate: Adam's.

    >>> x, noise = np.random.default_rng(0).normal(size=(2, 2000))
    >>> estimate = mutual_information(jax.random.key(0), x, x + noise, steps=100)
    >>> bool(abs(estimate.nats - np.log(2) / 2) < 3 * estimate.standard_error)
    True
    """
    for name, value in ("batch_size", batch_size), ("steps", steps), ("width", width):
        check_count(name, value)
    if batch_size < 2 or not 0 < learning_rate < math.inf:
        raise ValueError(
            "batch_size must be at least 2 and learning_rate positive, "
            f"not {batch_size} and {learning_rate}."
        )
    x, y = _pairs(x, y)
    if len(x) < _FEWEST_PAIRS:
        raise ValueError(f"An estimate needs at least {_FEWEST_PAIRS} pairs, not {len(x)}.")
    encode_x, encode_y = _encoder("x", x), _encoder("y", y)
    rng = np.random.default_rng(np.asarray(jax.random.bits(key, (4,))))
    fifth = len(x) // 5
    size = min(batch_size, fifth)
    test, validation, training = (
        (encode_x(x[part]), encode_y(y[part]))
        for part in np.split(rng.permutation(len(x)), [fifth, 2 * fifth])
    )
    towers = _train(rng, training, _batches(validation, size), steps, width, learning_rate)

    losses = np.asarray(_losses(towers, *_batches(test, size)), float).ravel()[:fifth]
    nats, ceiling = math.log(size) - losses.mean(), math.log(size)
    if nats > ceiling - 1:
        warnings.warn(
            f"The estimate, {nats:.2f} nats, is near its ceiling of log {size} = {ceiling:.2f}, so "
            "the true value may be far larger. Raise batch_size, with five times as many pairs.",
            stacklevel=2,
        )
    marginal = training[1][:4096]

    def log_ratio(x: ArrayLike, y: ArrayLike) -> np.ndarray:
        x, y = _pairs(x, y)
        return np.asarray(_log_ratio(towers, encode_x(x), encode_y(y), marginal))

    error = losses.std(ddof=1) / math.sqrt(len(losses))
    return MutualInformation(float(nats), float(error), ceiling, log_ratio)


def _pairs(x: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    x, y = np.atleast_1d(x), np.atleast_1d(y)
    if len(x) != len(y) or not x.size or not y.size:
        raise ValueError(f"x and y need one row for each pair, not shapes {x.shape} and {y.shape}.")
    return x.reshape(len(x), -1), y.reshape(len(y), -1)


def _encoder(name: str, sample: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Fit a map to features of order 1. It is one-to-one, so it keeps the information."""
    columns = [_column_encoder(name, column) for column in sample.T]

    def encode(rows: np.ndarray) -> np.ndarray:
        if rows.shape[1] != len(columns):
            raise ValueError(f"{name} must have {len(columns)} values a row, not {rows.shape[1]}.")
        parts = [encode_column(rows[:, i]) for i, encode_column in enumerate(columns)]
        return np.column_stack(parts).astype(np.float32)

    return encode


def _column_encoder(name: str, sample: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    if sample.dtype == object:
        sample = np.array(sample.tolist())
    levels = np.unique(sample) if sample.dtype.kind in "biuUS" else None
    if levels is not None and (
        sample.dtype.kind in "US" or len(levels) <= _MOST_INTEGER_CATEGORIES
    ):
        return lambda column: column[:, None] == levels[None, :]

    def finite(column: np.ndarray) -> np.ndarray:
        column = column.astype(float, casting="unsafe" if column.dtype == object else "same_kind")
        if not np.isfinite(column).all():
            raise ValueError(f"{name} holds missing or infinite values. Drop those pairs.")
        return column

    low, centre, high = np.quantile(finite(sample), [0.16, 0.5, 0.84])
    scale = (high - low) / 2 or finite(sample).std() or 1
    # Nearly linear within a few scales, and logarithmic for outliers.
    return lambda column: 3 * np.arcsinh((finite(column) - centre) / (3 * scale))


def _batches(pairs: tuple[np.ndarray, ...], size: int) -> tuple[np.ndarray, ...]:
    """Whole batches; the last is filled from the first pairs."""
    rows = np.arange(math.ceil(len(pairs[0]) / size) * size).reshape(-1, size) % len(pairs[0])
    return tuple(side[rows] for side in pairs)


def _new_tower(rng: np.random.Generator, features: int, width: int) -> dict[str, np.ndarray]:
    def matrix(rows: int, gain: float) -> np.ndarray:
        return rng.normal(0, gain / math.sqrt(rows), (rows, width)).astype(np.float32)

    return {
        "first": matrix(features, 1),
        "second": matrix(width, 1),
        "last": matrix(width, 0.1),
        "skip": matrix(features, 0.1),
        "biases": np.zeros((3, 1, width), np.float32),
    }


def _embed(tower: dict[str, Array], rows: Array) -> Array:
    hidden = jax.nn.silu(rows @ tower["first"] + tower["biases"][0])
    hidden = jax.nn.silu(hidden @ tower["second"] + tower["biases"][1])
    return hidden @ tower["last"] + rows @ tower["skip"] + tower["biases"][2]


def _train(
    rng: np.random.Generator,
    training: tuple[np.ndarray, np.ndarray],
    validation: tuple[np.ndarray, ...],
    steps: int,
    width: int,
    learning_rate: float,
) -> Any:
    """Train in rounds, and return the towers that did best on the validation batches."""
    import optax

    best = towers = tuple(_new_tower(rng, side.shape[1], width) for side in training)
    state = jax.jit(optax.scale_by_adam().init)(towers)
    lowest, stale = float(np.mean(_losses(towers, *validation))), 0
    size, length = validation[0].shape[1], min(steps, _STEPS_A_ROUND)
    for _ in range(steps // length):
        rows = np.stack([rng.choice(len(training[0]), size, replace=False) for _ in range(length)])
        towers, state = _round(towers, state, learning_rate, training[0][rows], training[1][rows])
        loss = float(np.mean(_losses(towers, *validation)))
        if not math.isfinite(loss):
            raise FloatingPointError("Training diverged. Lower learning_rate.")
        if loss < lowest:
            best, lowest, stale = towers, loss, 0
        elif (stale := stale + 1) == _PATIENCE:
            break
        elif stale == _PATIENCE // 2:
            learning_rate /= 2
    return best


@partial(jax.jit, donate_argnames="state")
def _round(towers: Any, state: Any, learning_rate: Any, xs: Array, ys: Array) -> tuple:
    import optax

    def step(carry: tuple, batch: tuple) -> tuple[tuple, None]:
        towers, state = carry
        gradients = jax.grad(lambda towers: info_nce(*map(_embed, towers, batch)))(towers)
        updates, state = optax.scale_by_adam().update(gradients, state)
        return (jax.tree.map(lambda w, u: w - learning_rate * u, towers, updates), state), None

    return jax.lax.scan(step, (towers, state), (xs, ys))[0]


@jax.jit
def _losses(towers: Any, xs: Array, ys: Array) -> Array:
    return jax.lax.map(
        lambda batch: info_nce_with_metrics(*map(_embed, towers, batch))[1].losses, (xs, ys)
    )


@jax.jit
def _log_ratio(towers: Any, x: Array, y: Array, marginal: Array) -> Array:
    """The score less its function of x, which follows from E[ratio] = 1 under p(y)."""
    queries, others = _embed(towers[0], x), _embed(towers[1], marginal)
    offsets = jax.lax.map(lambda query: jax.nn.logsumexp(others @ query), queries, batch_size=256)
    return jnp.sum(queries * _embed(towers[1], y), axis=1) - offsets + math.log(len(others))
