"""Predictions from a point estimate or from draws."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core import batches, weights
from jaxbayes.core.backend import float_dtype
from jaxbayes.core.compile import Program
from jaxbayes.core.keys import host_generator, typed_key
from jaxbayes.core.trees import Array, PyTree, count_of, take, to_device, to_host
from jaxbayes.estimation import sources
from jaxbayes.estimation.estimate import Estimate
from jaxbayes.estimation.generative import bind_with, require_independent
from jaxbayes.estimation.problem import no_prior, require_model
from jaxbayes.montecarlo.averages import bind
from jaxbayes.results.fit import Fit
from jaxbayes.results.problems import warn
from jaxbayes.run.memory import memory_limit
from jaxbayes.target import Model, prepare_data
from jaxbayes.target.checks import check_inputs
from jaxbayes.target.density import LogDensity
from jaxbayes.target.generative import GenerativeModel, unpacks, with_prior
from jaxbayes.target.inputs import whole_number


def pointwise(log_likelihood: LogDensity, params: PyTree, data: PyTree) -> Array:
    """The log-likelihood of each observation, in the form that `Program` takes."""
    return jnp.asarray(log_likelihood(params, data), float_dtype())


def _accumulate(
    program: Any, state: tuple[Array, Array], batch: PyTree, log_weights: Array, data: PyTree
) -> tuple[Array, Array]:
    """Add a batch to a running log-sum-exp, kept as a peak and a sum so that nothing drifts."""
    peak, total = state
    values = jax.vmap(program, (0, None))(batch, data)
    log_weights = log_weights.reshape(-1, *[1] * peak.ndim)
    values = jnp.where(log_weights > -jnp.inf, values + log_weights, -jnp.inf)
    highest = batches.fold(jnp.maximum, jnp.max, values)
    higher = jnp.maximum(peak, jnp.minimum(highest, jnp.finfo(peak.dtype).max))
    added = batches.fold(jnp.add, jnp.sum, jnp.exp(values - higher[None]))
    return higher, total * jnp.exp(peak - higher) + added


@unpacks
def log_predictive(model: Model, fit_or_estimate: Fit | Estimate, new_data: PyTree) -> Array:
    """The log predictive density of each observation in `new_data`.

    For an estimate it is the plug-in, log p(y′|θ*). For a fit it is log (1/S) Σₛ p(y′|θˢ), with
    the draws' weights if they have any; so too for a batch of estimates, such as a bootstrap.
    Memory grows with the observations, and not with the draws.

    >>> model = Model(lambda mu: 0.0, lambda mu, y: jax.scipy.stats.norm.logpdf(y, mu))
    >>> log_predictive(model, Fit(np.array([[-1.0, 1.0]])), [0.0]).round(2)
    array([-1.42], dtype=float32)
    """
    require_model(model, "log_predictive")
    model, fit_or_estimate, new_data = bind_with(model, fit_or_estimate, new_data, aliased=False)
    require_independent(model, "log_predictive")
    data = to_device(prepare_data(new_data))
    if isinstance(fit_or_estimate, Estimate) and fit_or_estimate.method == "mle":
        model = with_prior(model, no_prior)
    program = Program(pointwise, model.log_likelihood)
    if isinstance(fit_or_estimate, Estimate) and sources.is_point(fit_or_estimate):
        params = fit_or_estimate.params
        sources.check_belongs(model, params, data)
        if isinstance(result := program(params, data), jax.core.Tracer):
            return result
        sources.check_supports(model, batches.pooled(params, 0))
        warn(sources.unread_parameters(model, params, data))
        return _defined(np.array(to_host(result)))

    draws = sources.draws_for(model, fit_or_estimate, data)
    first, count = take(draws.values, 0), count_of(draws.values)
    sources.check_belongs(model, first, data)
    sources.check_supports(model, draws.values)
    warn(sources.unread_parameters(model, first, data))
    log_weights = np.zeros(count) if draws.log_weights is None else draws.log_weights
    log_weights = (log_weights - weights.log_sum_exp(log_weights)).astype(float_dtype())
    like = program.eval_shape(first, data)
    state = np.full(like.shape, np.finfo(like.dtype).min), np.zeros(like.shape, like.dtype)
    size = batches.even_size(count, batches.batch_size(program, first, data))
    accumulate = Program(_accumulate, program)
    for (batch, shares), real in batches.padded((draws.values, log_weights), size):
        shares[real:] = -np.inf
        # Waiting keeps batches from queueing up, each with its own memory.
        state = jax.block_until_ready(accumulate(state, batch, shares, data))
    peak, total = to_host(state)
    with np.errstate(divide="ignore"):
        return _defined(peak + np.log(total))


def _defined(values: np.ndarray) -> np.ndarray:
    if (missing := np.isnan(values)).any():
        raise ValueError(
            f"log_likelihood is NaN for {missing.sum()} of {missing.size} observations, first at "
            f"index {missing.argmax()}. Check their values, and that the fit is from this model."
        )
    return values


def _over_draws(program: Any, items: PyTree, shape: tuple[int, ...], *args: Any) -> PyTree:
    result = program.eval_shape(take(items, 0), *args)
    needed = math.prod(shape) * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(result))
    if needed > memory_limit() / 2:
        raise MemoryError(
            f"A value for each of {math.prod(shape)} draws would take {needed / 1e9:.1f} GB. Pass "
            "draws= to use fewer, or get the mean and sd, in little memory, from "
            "jaxbayes.expectation(function, fit, *args)."
        )
    values = batches.map_draws(program, items, *args)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), values)


def _equally_weighted(
    source: Fit | Estimate, count: int | None, generator: np.random.Generator
) -> tuple[PyTree, tuple[int, ...]]:
    """The draws as they are, or `count` of them, resampled if they have weights."""
    values, log_weights, shape = sources.draws_of(source)
    if count is not None:
        shape = 1, whole_number("draws", count)
    elif log_weights is None:
        return values, shape
    if log_weights is None:
        log_weights = np.zeros(count_of(values))
    return take(values, weights.systematic(generator, log_weights, math.prod(shape))), shape


def predict(
    function: Callable[..., PyTree],
    fit_or_estimate: Fit | Estimate,
    *args: Any,
    draws: int | None = None,
) -> PyTree:
    """`function(params, *args)` at an estimate, or at each draw of a fit.

    For a fit the result has leading axes (chains, draws), or (1, `draws`) if that is given.
    Weighted draws are resampled first, so a plain mean or quantile of the result is right.
    `expectation` gives the exact weighted mean without holding a value for each draw.

    >>> predict(lambda slope, x: slope * x, Fit(np.array([[1.0, 2.0]])), [1.0, 10.0]).tolist()
    [[[1.0, 10.0], [2.0, 20.0]]]
    """
    program, arrays = bind(function, args)
    if isinstance(fit_or_estimate, Estimate) and sources.is_point(fit_or_estimate):
        check_inputs(program, fit_or_estimate.params, arrays)
        result = program(fit_or_estimate.params, arrays)
        return jax.tree.map(lambda x: x if isinstance(x, jax.core.Tracer) else np.array(x), result)
    values, shape = _equally_weighted(fit_or_estimate, draws, np.random.default_rng(0))
    check_inputs(program, take(values, 0), arrays)
    return _over_draws(program, values, shape, arrays)


def _simulate(
    program: Any, draw_prior: Any, item: tuple[Array, PyTree], key: Array, arrays: PyTree
) -> PyTree:
    index, params = item
    key, prior_key = jax.random.split(jax.random.fold_in(key, index))
    return program(key, draw_prior(prior_key) if draw_prior else params, arrays)


@unpacks
def simulate(
    key: Array,
    simulator: Callable[..., PyTree],
    source: Fit | Estimate | Callable[[Array], PyTree] | None = None,
    *args: Any,
    draws: int | None = None,
    data: PyTree = None,
) -> PyTree:
    """Replicated data: `simulator(key, params, *args)` with a new key for each draw.

    `source` is a fit, for the posterior predictive; an estimate, for the plug-in; or a function
    `draw_prior(key)`, for the prior predictive. The result has leading axes (chains, draws): a
    fit's own, or (1, `draws`), where `draws` defaults to 1,000. `data` is one more argument.

    A model by `from_numpyro` is its own simulator, and without a `source` it draws from its prior.
    It returns each site that the source does not hold, and `data` replaces some of its arguments.

    >>> def simulator(key, mu, count):
    ...     return mu + jax.random.normal(key, (count,))
    >>> simulate(jax.random.key(0), simulator, jax.random.normal, 3, draws=5).shape
    (1, 5, 3)
    """
    args = args if data is None else (*args, data)
    if isinstance(simulator, GenerativeModel):
        # Its arguments may hold None, sizes or text, so they do not go the way of other data.
        model, given, args = simulator, args, ()
        source = (lambda key: {}) if source is None else source

        def simulator(key: Array, params: PyTree) -> PyTree:
            return model.simulate(key, params, *given)

    elif source is None:
        raise TypeError(
            "simulate needs a source: a fit, an estimate or a function draw_prior(key)."
        )
    program, arrays = bind(simulator, args)
    key, draw_prior = typed_key(key), source if callable(source) else None
    if draws is None and not isinstance(source, Fit):
        draws = 1000
    shape: tuple[int, ...]
    if callable(source):
        values, shape = None, (1, whole_number("draws", draws))
    else:
        values, shape = _equally_weighted(source, draws, host_generator(key))
    items = np.arange(math.prod(shape), dtype=np.uint32), values
    first = take(values, 0) if draw_prior is None else Program(draw_prior).eval_shape(key)
    check_inputs(functools.partial(program, key), first, arrays)
    return _over_draws(Program(_simulate, program, draw_prior), items, shape, key, arrays)
