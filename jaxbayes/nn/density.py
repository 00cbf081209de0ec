"""A network's log-density as a plain `Model`, for the rest of jaxbayes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxbayes.nn import inputs as reading
from jaxbayes.nn.distributions import LogLikelihood
from jaxbayes.nn.inputs import working
from jaxbayes.nn.preparation import prepare
from jaxbayes.nn.priors import LogPrior, Prior
from jaxbayes.target import Model
from jaxbayes.target.supports import positive

_NOISE = "noise_std"


def as_model(
    module: nnx.Module,
    x: Any,
    y: Any,
    likelihood: str | LogLikelihood = "gaussian",
    *,
    bayesian: Any = None,
    prior: Prior | LogPrior | None = None,
    noise: Any = None,
    standardize: bool | None = None,
) -> tuple[Model, dict[str, np.ndarray]]:
    """The model that `fit` would infer, and a start for it. Its data is `(x, y)` in raw units.

    The parameters are the Bayesian weights by path, and "noise_std" if the noise is learned.
    `x` and `y` give only the shapes and the units, so the model also scores new data. For a mode,
    pass `Prior(learn_scale=False)`.

    >>> from jaxbayes.nn import MLP
    >>> x, y = np.arange(6.0).reshape(3, 2), np.array([1.0, 0.0, 2.0])
    >>> model, init = as_model(MLP(2, [], 1, rngs=nnx.Rngs(0)), x, y)
    >>> sorted(init), model.log_likelihood(init, (x, y)).shape
    (['head.bias', 'head.kernel', 'noise_std'], (3,))
    """
    task = prepare(
        module,
        x,
        y,
        likelihood=likelihood,
        bayesian=bayesian,
        prior=prior,
        noise=noise,
        standardize=standardize,
    )
    if task.coding.classes is not None:
        raise ValueError(
            "A Model's data must be numbers. Number the labels first, with "
            "np.unique(y, return_inverse=True)."
        )
    objective, data, coding = task.objective, task.data._replace(rows=None), task.coding
    network, family = objective.forward.network, objective.likelihood
    learned, scale = family.noise == "learned", coding.target_units.scale
    data_type = task.data.rows.targets.dtype

    def position(params: dict[str, Any]) -> jax.Array:
        weights = jnp.concatenate([jnp.ravel(params[leaf.name]) for leaf in network.weights])
        noise = [jnp.log(params[_NOISE] / scale) - data.log_unit] if learned else []
        return jnp.concatenate([(weights - data.prior_mean) / data.prior_scale, *noise])

    def log_prior(params: dict[str, Any]) -> jax.Array:
        jacobian = 0.0 if objective.custom_prior else -np.log(data.prior_scale).sum()
        if learned:
            jacobian -= jnp.log(params[_NOISE]).sum()
        return objective.log_prior(position(params), data) + jacobian

    def log_likelihood(params: dict[str, Any], observations: tuple[Any, Any]) -> jax.Array:
        x, y = observations
        arrays, structure = jax.tree.flatten(reading.like(x, coding.example))
        arrays = [
            array if unit is None else unit.apply(array).astype(coding.dtype)
            for array, unit in zip(arrays, coding.input_units, strict=True)
        ]
        at, rows = position(params), len(y)
        weights = network.unflatten(objective.weights(at, data))
        outputs = network(weights, data.fixed, jax.tree.unflatten(structure, arrays))
        distribution = family(jnp.atleast_1d(outputs), objective.log_noise(at, data))
        if family.name != "custom":
            y = jnp.reshape(y, (rows, *family.target_shape(outputs.shape[1:])))
        if family.name == "gaussian":
            values = distribution.log_density(coding.target_units.apply(y))
            values -= np.broadcast_to(np.log(scale), y.shape)
        else:
            values = distribution.log_density(jnp.asarray(y, data_type))
        if task.mask_input is not None:
            real = jax.tree.leaves(x)[task.mask_input] != 0
            values = jnp.where(real.reshape(real.shape + (1,) * (values.ndim - 2)), values, 0)
        return values.reshape(rows, -1).sum(axis=1)

    weights = network.unflatten(objective.weights(task.start, data))
    init = {leaf.name: array for leaf, array in zip(network.weights, weights, strict=True)}
    if learned:
        init[_NOISE] = working(np.exp(objective.log_noise(task.start, data)) * scale)
    return Model(log_prior, log_likelihood, {_NOISE: positive} if learned else None), init
