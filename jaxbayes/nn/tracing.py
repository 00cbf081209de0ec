"""What one traced call of a network shows: its cost, its last layer, and its fixed part.

The fixed part is all that depends on the input but on no Bayesian weight, such as an encoder
under a Bayesian head. It is computed once for each row, and not once for each gradient or draw.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
from jax.extend import core

from jaxbayes.core import jaxprs
from jaxbayes.core.backend import on_cpu
from jaxbayes.core.batches import BATCH_VALUES, map_batches
from jaxbayes.core.compile import Program, Traced, cached, trace
from jaxbayes.nn.network import Arrays, Network

_MANY_ROWS = 37  # unlike any likely width


@dataclasses.dataclass(frozen=True)
class Forward:
    """A network for rows of one shape, as `outputs(weights, fixed, features(fixed, inputs))`."""

    network: Network
    trace: "Trace"
    staged: bool

    @classmethod
    def of(cls, network: Network, inputs: Any) -> "Forward":
        """What the network computes now, with the globals and closures that it reads."""
        arrays = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in network.leaves]

        def for_rows(count: int) -> Traced:
            rows = jax.tree.map(
                lambda a: jax.ShapeDtypeStruct((count, *a.shape[1:]), a.dtype), inputs
            )
            return trace(network, *network.separate(arrays), rows)

        def output_shape() -> tuple[int, ...]:
            shape = for_rows(_MANY_ROWS).results.shape
            if shape[:1] != (_MANY_ROWS,):
                raise ValueError(
                    f"For {_MANY_ROWS} rows of x the module returns shape {shape}. It must take a "
                    "batch, and return one output for each row along the first axis."
                )
            return shape[1:]

        one = for_rows(1)
        found = Trace(network, one, cached((one.computation, "rows"), output_shape))
        return cls(network, found, 2 * _cost(found.varying) < _cost(found.equations))

    def computes_as(self, other: "Forward") -> bool:
        """Whether both have the same operations and constants."""
        return self.trace.traced.same_as(other.trace.traced)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one row's outputs."""
        return self.trace.output_shape

    @property
    def cost(self) -> int:
        """Roughly the multiplications that `outputs` needs for one row."""
        return _cost(self.trace.varying if self.staged else self.trace.equations)

    @property
    def feature_size(self) -> int:
        return sum(math.prod(v.aval.shape) for v in self.trace.features)

    def widest(self, *, whole: bool = False) -> int:
        """The size of one row's largest intermediate array in `outputs`, or in the whole call."""
        trace = self.trace
        equations = trace.varying if self.staged and not whole else trace.equations
        made = [v for e in equations for v in e.outvars if v in trace.from_inputs]
        return max((math.prod(v.aval.shape) for v in made), default=1)

    @property
    def reverse_only(self) -> bool:
        """Whether a Bayesian weight passes through a `custom_vjp`, which has no forward mode."""
        return self._weights_meet("custom_vjp_call")

    def over_draws(self, function: Any, *draws: Any) -> Any:
        """`vmap`, unless that would make grouped convolutions, which are very slow on a CPU."""
        if on_cpu() and self._weights_meet("conv_general_dilated"):
            return jax.lax.map(lambda draw: function(*draw), draws)
        return jax.vmap(function)(*draws)

    def _weights_meet(self, primitive: str) -> bool:
        varying = self.trace.jaxpr.replace(eqns=self.trace.varying)
        return any(e.primitive.name == primitive for e in jaxprs.equations(varying))

    def order_of_use(self) -> list[int]:
        """Indices of the network's leaves, in the order that they are applied to the inputs."""
        trace, order = self.trace, []
        source = {v: i for i, v in enumerate(self.network.join(trace.weights, trace.fixed))}
        for equation in trace.equations:
            used = [source[v] for v in variables(equation.invars) if v in source]
            if used and trace.from_inputs.isdisjoint(equation.outvars):
                source.update(dict.fromkeys(equation.outvars, used[-1]))  # a reshaped weight
            else:
                order += used
        return order

    def last_layer(self) -> list[int]:
        """Indices of the leaves that sit beside the Bayesian weight that is applied last."""
        chosen, leaves = self.network.chosen, self.network.leaves
        used = [i for i in (*chosen, *self.order_of_use()) if i in chosen]
        last = ([i for i in used if len(leaves[i].shape) > 1] or used)[-1]
        layers = [leaf.name.rpartition(".")[0] for leaf in leaves]
        return [i for i in chosen if layers[i] == layers[last]]

    def features(self, fixed: Arrays, inputs: Any) -> Any:
        if not self.staged:
            return inputs
        trace = self.trace
        run = trace.part(trace.fixed + trace.inputs, trace.constant, trace.features)
        return jax.vmap(lambda row: run(*fixed, *(a[None] for a in row)))(jax.tree.leaves(inputs))

    def outputs(self, weights: Arrays, fixed: Arrays, features: Any) -> jax.Array:
        if self.staged:
            trace = self.trace
            run = trace.part(
                trace.weights + trace.fixed + trace.features, trace.rest, trace.jaxpr.outvars
            )
            outputs = jax.vmap(lambda row: run(*weights, *fixed, *row)[0])(features)
        else:
            outputs = self.network(weights, fixed, features)
        # A module that squeezes its outputs loses the row axis of a batch of one.
        return outputs.reshape(-1, *self.output_shape)


class Trace:
    """The equations for one row, sorted by what they depend on."""

    def __init__(self, network: Network, traced: Traced, output_shape: tuple[int, ...]) -> None:
        self.traced, self.output_shape = traced, output_shape
        self.jaxpr = jaxpr = traced.computation.jaxpr
        weights, arguments = network.chosen, list(jaxpr.invars)[len(traced.constants) :]
        first_input = len(network.leaves)
        self.weights, self.inputs = arguments[: len(weights)], arguments[first_input:]
        self.fixed = arguments[len(weights) : first_input]
        self.equations = list(jaxpr.eqns)
        self.from_inputs = _reached(self.inputs, self.equations)
        from_weights = _reached(self.weights, self.equations)
        self.varying = [e for e in self.equations if not from_weights.isdisjoint(e.outvars)]
        self.constant = [e for e in self.equations if from_weights.isdisjoint(e.outvars)]
        once = self.from_inputs - from_weights
        self.rest = [e for e in self.equations if once.isdisjoint(e.outvars)]
        needed = variables([v for e in self.rest for v in e.invars] + list(jaxpr.outvars))
        self.features = list(dict.fromkeys(v for v in needed if v in once))

    def part(self, arguments: list[Any], equations: list[Any], results: Any) -> Any:
        constants = self.traced.constants
        inputs = [*self.jaxpr.invars[: len(constants)], *arguments]
        jaxpr = self.jaxpr.replace(invars=inputs, eqns=equations, outvars=list(results))
        return functools.partial(jax.core.eval_jaxpr, jaxpr, [], *constants)


def variables(atoms: Any) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _reached(sources: list[Any], equations: list[Any]) -> set[Any]:
    reached = set(sources)
    for equation in equations:
        if not reached.isdisjoint(variables(equation.invars)):
            reached.update(equation.outvars)
    return reached


def _cost(equations: Any) -> int:
    total = 0
    for equation in equations:
        options = equation.params
        inner = [getattr(p, "jaxpr", p) for p in options.values()]
        bodies = [body.eqns for body in inner if hasattr(body, "eqns")]
        size = sum(math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars)
        if bodies:
            size = (options.get("length") or 1) * sum(map(_cost, bodies))
        elif equation.primitive.name == "dot_general":
            axes = options["dimension_numbers"][0][0]
            size *= math.prod(equation.invars[0].aval.shape[axis] for axis in axes)
        elif equation.primitive.name == "conv_general_dilated":
            kernel = equation.invars[1].aval.shape
            size *= math.prod(kernel) // kernel[options["dimension_numbers"].rhs_spec[0]]
        total += size
    return total


def linearized(function: Any, center: jax.Array, reverse_only: bool) -> tuple[jax.Array, Any]:
    """`function(center)`, and its derivative there as a function of the offset."""
    if not reverse_only:
        return jax.linearize(function, center)
    # The pullback is linear, so its own pullback is the derivative.
    outputs, pull = jax.vjp(function, center)
    push = jax.vjp(pull, outputs)[1]
    return outputs, lambda offset: push((offset,))[0]


def around(function: Any, center: jax.Array | None, reverse_only: bool) -> Any:
    """`function`, or if there is a `center` its first-order expansion there."""
    if center is None:
        return function
    outputs, derivative = linearized(function, center, reverse_only)
    return lambda vector: outputs + derivative(vector - center)


def rows_at_once(width: int, rows: int) -> int:
    """A batch size that bounds memory. It is a power of two, so that few sizes are compiled."""
    limit = 2 ** int(math.log2(max(1, BATCH_VALUES // width)))
    return min(limit, 1024, max(16, 2 ** math.ceil(math.log2(rows))))


def all_features(forward: Forward, fixed: Arrays, inputs: Any) -> Any:
    """`forward.features` of every row, as NumPy arrays."""
    if not forward.staged:
        return inputs
    size = rows_at_once(forward.widest(whole=True), len(jax.tree.leaves(inputs)[0]))
    program = Program(Forward.features, forward)
    return map_batches(lambda batch: program(fixed, batch), inputs, size)
