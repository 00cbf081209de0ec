"""Find a network's dense and convolutional layers in its trace, and see what passes through them.

Reading the trace finds `x @ w` however it was written: `Linear`, `Conv`, attention, LoRA, `einsum`
or the user's own. A weight that is used twice, or inside a `scan` or a `jit`, is not found.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.nn.tracing import Forward, variables

_RESHAPING = ("reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "transpose")


class Layer(NamedTuple):
    """A layer as a matrix that is applied at some positions, such as pixels or tokens."""

    equation: Any
    side: int  # which operand is the weight
    places: np.ndarray  # (inputs, outputs): places among the Bayesian weights, with any bias last

    @property
    def positions(self) -> int:
        return int(self.equation.outvars[0].aval.size // self.places.shape[1])

    def inputs(self, operand: jax.Array) -> jax.Array:
        """(positions, inputs), with a column of ones for the bias."""
        if self.equation.primitive is lax.conv_general_dilated_p:
            matrix = self.outputs(_patches(self.equation, operand))
        else:
            axes = self.equation.params["dimension_numbers"][0][1 - self.side]
            matrix = _columns(operand, axes)
        return jnp.pad(matrix, [(0, 0), (0, len(self.places) - matrix.shape[1])], constant_values=1)

    def outputs(self, result: Any) -> Any:
        """(positions, outputs) of an array shaped like the equation's result."""
        options = self.equation.params["dimension_numbers"]
        if self.equation.primitive is lax.conv_general_dilated_p:
            return _columns(result, options.out_spec[1:2])
        free = self.equation.invars[self.side].aval.ndim - len(options[0][self.side])
        return _columns(
            result, range(result.ndim - free, result.ndim) if self.side else range(free)
        )


def _columns(array: Any, axes: Sequence[int]) -> Any:
    """A matrix with these axes, in this order, as its columns."""
    others = [axis for axis in range(array.ndim) if axis not in axes]
    width = math.prod(array.shape[axis] for axis in axes)
    return array.transpose([*others, *axes]).reshape(-1, width)


def _patches(equation: Any, image: jax.Array) -> jax.Array:
    """The same convolution with an identity kernel, whose outputs are what the true one sees."""
    shape, axes = equation.invars[1].aval.shape, equation.params["dimension_numbers"].rhs_spec
    seen = [shape[axis] for axis in (*axes[2:], axes[1])]
    identity = jnp.eye(math.prod(seen), dtype=image.dtype).reshape(*seen, -1)
    kernel = identity.transpose(np.argsort([*axes[2:], axes[1], axes[0]]))
    return equation.primitive.bind(image, kernel, **equation.params)


def find_layers(forward: Forward) -> list[Layer]:
    trace, uses = forward.trace, collections.defaultdict(list)
    for equation in trace.equations:
        for variable in variables(equation.invars):
            uses[variable].append(equation)
    places = _places(forward, uses)
    layers = []
    for variable, place in places.items():
        (equation,) = uses[variable]
        side = next(i for i, operand in enumerate(equation.invars) if operand is variable)
        index = _matrix(equation, side, place)
        if index is None or trace.from_inputs.isdisjoint(variables(equation.invars)):
            continue
        layer, (result,) = Layer(equation, side, index), equation.outvars
        if [use.primitive for use in uses[result]] == [lax.add_p]:
            for bias in filter(places.__contains__, variables(uses[result][0].invars)):
                spread = layer.outputs(np.broadcast_to(places[bias], result.aval.shape))
                if places[bias].size == len(set(spread[0])) == index.shape[1]:
                    layer = layer._replace(places=np.vstack([index, spread[0]]))
        layers.append(layer)
    return layers


def _places(forward: Forward, uses: dict[Any, list[Any]]) -> dict[Any, np.ndarray]:
    """For each weight that is used once: its entries' places, in the shape in which it is used."""
    places, first = {}, 0
    for variable, leaf in zip(forward.trace.weights, forward.network.weights, strict=True):
        place, first = np.arange(first, first + leaf.size).reshape(leaf.shape), first + leaf.size
        while len(uses[variable]) == 1:
            (equation,) = uses[variable]
            name, result = equation.primitive.name, equation.outvars[0]
            if name not in _RESHAPING or result.aval.size != leaf.size:
                places[variable] = place
                break
            order = equation.params.get("permutation" if name == "transpose" else "dimensions")
            place = place.transpose(order) if order and name != "squeeze" else place
            place, variable = place.reshape(result.aval.shape), result
    return places


def _matrix(equation: Any, side: int, place: np.ndarray) -> np.ndarray | None:
    """The weight's places as (inputs, outputs), if the equation is a layer."""
    options = equation.params
    if equation.primitive is lax.dot_general_p and not options["dimension_numbers"][1][0]:
        return _columns(place, options["dimension_numbers"][0][side]).T
    ungrouped = options.get("feature_group_count") == options.get("batch_group_count") == 1
    if equation.primitive is lax.conv_general_dilated_p and side and ungrouped:
        axes = options["dimension_numbers"].rhs_spec
        return _columns(place, [*axes[2:], axes[1]]).T
    return None


def tapped(forward: Forward, layers: list[Layer]) -> Any:
    """`function(weights, fixed, features, nudges)` for one row: its outputs, with a nudge added to
    each layer's result, and each layer's operand. A nudge's gradient is that of the result."""
    trace, nudges, replaced = forward.trace, [], {}
    for layer in layers:
        result = layer.equation.outvars[0].aval
        adding = jax.make_jaxpr(lambda a, b: lax.add(a, b))(result, result).jaxpr
        nudges.append(adding.invars[1])
        replaced[id(layer.equation)] = [
            layer.equation.replace(outvars=adding.invars[:1]),
            adding.eqns[0].replace(outvars=layer.equation.outvars),
        ]
    equations = trace.rest if forward.staged else trace.equations
    run = trace.part(
        trace.weights + trace.fixed + (trace.features if forward.staged else trace.inputs) + nudges,
        [new for old in equations for new in replaced.get(id(old), [old])],
        [*trace.jaxpr.outvars, *(layer.equation.invars[1 - layer.side] for layer in layers)],
    )

    def function(weights: Any, fixed: Any, features: Any, nudges: Any) -> tuple[jax.Array, Any]:
        row = [array if forward.staged else array[None] for array in jax.tree.leaves(features)]
        outputs, *operands = run(*weights, *fixed, *row, *nudges)
        return outputs.reshape(1, *forward.output_shape), operands

    return function
