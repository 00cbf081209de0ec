"""From ratings to a posterior."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxbayes.core.backend import float_dtype, on_cpu
from jaxbayes.core.keys import host_generator
from jaxbayes.core.storage import PathLike
from jaxbayes.models.bpmf import rows
from jaxbayes.models.bpmf.ratings import as_columns
from jaxbayes.models.bpmf.result import Fit
from jaxbayes.models.bpmf.sweep import Ratings, State, gibbs
from jaxbayes.models.common import ids, running
from jaxbayes.results.problems import Problem, warn
from jaxbayes.target.inputs import whole_number


def fit(
    key: jax.Array,
    users: Any,
    items: Any,
    ratings: Any,
    rank: int = 10,
    sweeps: int = 200,
    *,
    chains: int = 1,
    warmup: int | None = None,
    draws: int | None = None,
    progress: bool | None = None,
    checkpoint: PathLike | None = None,
) -> Fit:
    """Sample the posterior of a low-rank model of ratings, with biases and learned noise.

    Ratings are standardised first, so their scale does not matter. A repeated (user, item) counts
    as a further observation.

    Args:
        users, items: One id for each rating: integers or strings.
        rank: The number of factors, beside the biases.
        sweeps: Passes over the ratings, warm-up included.
        chains: Predictions pool all chains.
        warmup: Sweeps before the first draw; by default a fifth of them.
        draws: Draws stored for each chain, evenly spaced; by default up to 200, or 512 MB.
        progress, checkpoint: As in `jaxbayes.sample`.

    >>> users, items = ["ann", "ann", "bo", "bo"] * 10, [7, 8, 7, 8] * 10
    >>> model = fit(jax.random.key(0), users, items, [5, 1, 1, 5] * 10, rank=1)
    >>> model.predict(["ann", "bo"], [7, 7]).mean.round().tolist()
    [5.0, 1.0]
    """
    users, items, values = as_columns(users, items, ratings)
    (users, user_rows), (items, item_rows) = ids.encode(users), ids.encode(items)
    offset, scale = float(values.mean()), float(values.std() or 1.0)
    shape = len(users), len(items)
    chains, generator = whole_number("chains", chains), host_generator(key)
    starts = [_start(generator, shape, rank) for _ in range(chains)]
    data = _arrange(user_rows, item_rows, (values - offset) / scale, shape)
    size = chains * sum(shape) * (rank + 1) * float_dtype().itemsize
    run, problems = running.run_sweeps(
        key,
        gibbs(),
        starts,
        _keep,
        data=data,
        progress=progress,
        checkpoint=checkpoint,
        label="BPMF",
        **running.plan(sweeps, warmup, draws, share=0.2, most=200, draw_bytes=size),
    )
    problems += _problems(run.draws["noise_precision"])
    warn(problems)
    pairs = np.stack([user_rows, item_rows], 1)
    return Fit(users, items, run.draws, offset, scale, pairs, problems)


def prepare(
    key: jax.Array, users: Any, items: Any, ratings: Any, *, rank: int = 10
) -> tuple[Ratings, dict[str, np.ndarray]]:
    """The data and a random start, for running `gibbs` under `jaxbayes.sample`.

    The position holds `users` and `items` (a row for each sorted id: a bias, then the factors)
    and `noise_precision`. The priors suit ratings of mean 0 and variance 1, so standardise yours.
    """
    users, items, values = as_columns(users, items, ratings)
    (users, user_rows), (items, item_rows) = ids.encode(users), ids.encode(items)
    shape = len(users), len(items)
    return _arrange(user_rows, item_rows, values, shape), _start(host_generator(key), shape, rank)


def _arrange(
    users: np.ndarray, items: np.ndarray, values: np.ndarray, shape: tuple[int, int]
) -> Ratings:
    values, length = values.astype(float_dtype()), 4 if on_cpu() else 16
    return Ratings(
        rows.arrange(users, items, values, shape, length),
        rows.arrange(items, users, values, shape[::-1], length),
        np.asarray(len(values), np.int32),  # type: ignore[arg-type]
    )


def _start(
    generator: np.random.Generator, shape: tuple[int, int], rank: int
) -> dict[str, np.ndarray]:
    size, dtype = whole_number("rank", rank) + 1, float_dtype()
    users, items = (generator.normal(0, 0.3, (count, size)).astype(dtype) for count in shape)
    return {"users": users, "items": items, "noise_precision": np.asarray(2, dtype)}


def _keep(state: State) -> dict[str, jax.Array]:
    return state.position | {"means": state.means, "precisions": state.precisions}


def _problems(precision: np.ndarray) -> Iterator[Problem]:
    """The noise level is identified, unlike the factors, and it falls until a chain settles."""
    if not np.isfinite(precision).all():
        raise FloatingPointError(
            "The sampler overflowed, as it can in float32 when ratings have almost no noise. Call "
            'jax.config.update("jax_enable_x64", True) first, or lower the rank.'
        )
    if (quarter := precision.shape[1] // 4) < 4:
        return
    levels = -0.5 * np.log(precision)
    parts = np.concatenate([levels[:, :quarter], levels[:, -quarter:]])
    gap = np.ptp(parts.mean(1))
    if gap > max(0.03, 3 * levels[:, -quarter:].std(1).mean()):
        yield Problem(
            "unsettled",
            f"The noise level differs by {np.expm1(gap):.0%} between chains, or between early and "
            "late draws, so predictions may be poor. Raise sweeps.",
        )
