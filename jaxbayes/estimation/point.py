"""Maximum likelihood and maximum a posteriori estimates."""

from typing import Any

import jax

from jaxbayes.core.keys import typed_key
from jaxbayes.core.trees import Array, PyTree
from jaxbayes.estimation.estimate import Estimate
from jaxbayes.estimation.minibatch import split_into_minibatches
from jaxbayes.estimation.problem import flatten_problem, no_prior, require_model
from jaxbayes.estimation.search import LARGEST_HESSIAN, Search, default_tolerance, find_mode
from jaxbayes.results.problems import warn
from jaxbayes.target import Model
from jaxbayes.target.density import LogDensity
from jaxbayes.target.generative import GenerativeModel, bind_problem, with_prior
from jaxbayes.target.inputs import whole_number


def map_estimate(
    model: Model | LogDensity,
    init: PyTree,
    supports: PyTree = None,
    *,
    data: PyTree = None,
    restarts: int = 0,
    batch_size: int | None = None,
    batch_steps: int = 1000,
    optimizer: Any = None,
    key: Array | None = None,
    max_steps: int = 5000,
    tolerance: float | None = None,
    hessian: bool | None = None,
) -> Estimate:
    """Maximise p(D|θ) p(θ) in the user's coordinates: no Jacobian enters.

    It warns if there is no unique optimum or it was not reached. It runs under `jit` and `vmap`,
    where it cannot warn: look at `converged` and `problems` afterwards.

    Args:
        model: a `Model`, or a log-density as `sample` takes it.
        init: the start, which gives the shapes.
        supports: in place of the model's.
        data: passed to the model.
        restarts: more searches, from starts scattered around `init`. The best is returned.
        batch_size: for large data, the rows in memory at once. `batch_steps` steps of the Optax
            `optimizer` (Adam by default) on random batches come first, then L-BFGS finishes on
            exact sums, so the answer and its checks are the same.
        key: for restarts and batches. It defaults to a fixed key.
        max_steps: the limit on L-BFGS steps.
        tolerance: in standard errors; 0.02 in float32 and 0.0001 in float64.
        hessian: whether to form the Hessian; by default up to 1,000 parameters. Without it there
            are no standard errors, and a flat direction can go unnoticed.

    >>> model = Model(lambda mu: -mu**2 / 2, lambda mu, y: -(y - mu) ** 2 / 2)
    >>> estimate = map_estimate(model, 0.0, data=[1.0, 2.0, 5.0])
    >>> f"{estimate.params:.2f} ± {estimate.standard_errors:.2f}", estimate.converged
    ('2.00 ± 0.50', True)
    """
    method = "mle" if getattr(model, "log_prior", None) is no_prior else "map_estimate"
    model, init, supports, data = bind_problem(model, init, supports, data)
    if isinstance(model, GenerativeModel) and model._aliases and method != "mle":
        model = with_prior(model, model._log_prior_without_jacobians)
    density, start, data = flatten_problem(
        model, init, data, supports, jacobian=False, caller=method
    )
    if tolerance is not None and not 0 < tolerance <= 1:
        raise ValueError(f"tolerance must be in (0, 1] standard errors, but it is {tolerance}.")
    minibatches = None
    if batch_size is not None:
        size = whole_number("batch_size", batch_size)
        minibatches = split_into_minibatches(density, start, data, size)
    elif optimizer is not None:
        raise ValueError("optimizer takes the minibatch steps, so it needs batch_size too.")
    search = Search(
        density,
        tolerance=tolerance or default_tolerance(start.dtype),
        method=method,
        max_steps=whole_number("max_steps", max_steps, 0),
        hessian=start.size <= LARGEST_HESSIAN if hessian is None else bool(hessian),
        restarts=whole_number("restarts", restarts, 0),
        minibatches=minibatches,
        optimizer=optimizer,
        batch_steps=whole_number("batch_steps", batch_steps, 0),
    )
    if restarts or minibatches:
        key = jax.random.key(0) if key is None else typed_key(key)
    estimate, _ = find_mode(search, start, data, key)
    if estimate.converged is False:
        warn(estimate.problems)
    return estimate


def mle(
    model: Model,
    init: PyTree,
    supports: PyTree = None,
    *,
    data: PyTree = None,
    restarts: int = 0,
    batch_size: int | None = None,
    batch_steps: int = 1000,
    optimizer: Any = None,
    key: Array | None = None,
    max_steps: int = 5000,
    tolerance: float | None = None,
    hessian: bool | None = None,
) -> Estimate:
    """Maximise p(D|θ) within the supports. The prior is never called.

    The options are those of `map_estimate`.

    >>> model = Model(lambda mu: -mu**2 / 2, lambda mu, y: -(y - mu) ** 2 / 2)
    >>> f"{mle(model, 0.0, data=[1.0, 2.0, 6.0]).params:.2f}"
    '3.00'
    """
    require_model(model, "mle")
    model, init, supports, data = bind_problem(model, init, supports, data)
    return map_estimate(
        with_prior(model, no_prior),
        init,
        data=data,
        supports=supports,
        restarts=restarts,
        batch_size=batch_size,
        batch_steps=batch_steps,
        optimizer=optimizer,
        key=key,
        max_steps=max_steps,
        tolerance=tolerance,
        hessian=hessian,
    )
