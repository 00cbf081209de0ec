"""A posterior's draws as pure JAX functions and as NNX modules, from raw inputs to raw outputs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxbayes.core import jaxprs
from jaxbayes.nn import inputs as reading
from jaxbayes.nn import tracing
from jaxbayes.nn.coding import check_values
from jaxbayes.nn.predictor import Predictor


def function_of(predictor: Predictor, fixed: Any, center: Any, x: Any) -> Any:
    """The outputs for `x`, as a function of one draw's Bayesian weights."""
    coding, network = predictor.coding, predictor.network
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x)):
        raw = reading.like(reading.map_inputs(lambda _, a: jnp.asarray(a), x), coding.example)
    else:
        raw = coding.read(x)
    inputs = coding.convert(raw)
    check_values(predictor.module, network, inputs)
    inputs = jax.tree.map(jnp.asarray, inputs)

    def plain(vector: jax.Array) -> jax.Array:
        return network(network.unflatten(vector), fixed, inputs)

    draw = tracing.around(plain, center, predictor.fitted.reverse_only)
    return lambda vector: _in_raw_units(predictor, draw(vector))


def _in_raw_units(predictor: Predictor, outputs: jax.Array) -> jax.Array:
    units = predictor.coding.target_units
    if predictor.likelihood.noise != "per_input":
        return outputs if units.is_identity else units.undo(outputs)
    normal: Any = predictor.likelihood(outputs, predictor.log_noise[0, 0])
    std = normal.std * np.array(units.scale, ndmin=outputs.ndim)
    return jnp.concatenate([units.undo(normal.mean), std], axis=-1)


class _Held:
    """Keeps a predictor out of a module's state."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor


class Draw(nnx.Module):
    """One draw of a network that is standardised or linearised. `network` is the user's module,
    with the drawn weights; if it is linearised, it has those of the mode, and `offset` the rest."""

    def __init__(self, predictor: Predictor, weights: np.ndarray, center: Any) -> None:
        self.network = _built(predictor, weights if center is None else center)
        self.offset = None if center is None else nnx.Param(jnp.asarray(weights - center))
        self._held = _Held(predictor)

    def __call__(self, *inputs: Any, **named: Any) -> jax.Array:
        predictor = self._held.predictor
        x = named or (inputs if isinstance(predictor.coding.example, tuple) else inputs[0])
        weights, fixed = predictor.network.separate(predictor.network.arrays(self.network))
        vector = jnp.concatenate([array.ravel() for array in weights])
        if self.offset is None:
            return function_of(predictor, fixed, None, x)(vector)
        return function_of(predictor, fixed, vector, x)(vector + self.offset[...])


def _built(predictor: Predictor, weights: np.ndarray) -> Any:
    network = predictor.network
    return network.build(*jax.tree.map(jnp.array, (network.unflatten(weights), predictor.fixed)))


def module_of(predictor: Predictor, weights: np.ndarray) -> nnx.Module:
    """The user's own module with these weights, if that computes the draw, and else a `Draw`."""
    coding, center = predictor.coding, predictor.center
    center = None if center is None or _is_affine(predictor) else center
    raw = all(
        unit is None or unit.is_identity for unit in (*coding.input_units, coding.target_units)
    )
    if raw and center is None and predictor.likelihood.noise != "per_input":
        return _built(predictor, weights)
    return Draw(predictor, weights, center)


def _is_affine(predictor: Predictor) -> bool:
    """Whether the derivative is the same for all weights, as it is for a final dense layer."""
    network, coding = predictor.network, predictor.coding
    inputs = coding.convert(coding.example)
    inputs = jax.tree.map(lambda a: np.ones((1, *a.shape[1:]), a.dtype), inputs)

    def derivative(center: jax.Array, offset: jax.Array, fixed: Any) -> jax.Array:
        def outputs(vector: jax.Array) -> jax.Array:
            return network(network.unflatten(vector), fixed, inputs)

        return tracing.linearized(outputs, center, predictor.fitted.reverse_only)[1](offset)

    jaxpr = jax.make_jaxpr(derivative)(predictor.center, predictor.center, predictor.fixed).jaxpr
    return not any(v is jaxpr.invars[0] for e in jaxprs.live_equations(jaxpr) for v in e.invars)
