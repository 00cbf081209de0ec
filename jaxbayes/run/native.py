"""Compile a small CPU program as one native function.

XLA's CPU runtime dispatches every operation of a loop on its own, which costs several times what a
small model's gradient does, and it compiles each as a module of its own. XLA can instead emit a
whole call as one function, and does so for loops that it thinks small. This module asks for that
wherever every operation is one that the emitter is known to handle. On the eight schools it makes a
NUTS gradient ten times cheaper and compilation three times shorter.
"""

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

_EMITTED = frozenset(
    """
    abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type broadcast_in_dim cbrt ceil clamp closed_call clz concatenate cond
    convert_element_type copy cos cosh cumlogsumexp cummax cummin cumprod cumsum custom_jvp_call
    custom_vjp_call digamma div dot_general dynamic_slice dynamic_update_slice empty empty2 eq erf
    erf_inv erfc exp exp2 expm1 floor gather ge gt integer_pow iota is_finite jit le le_to lgamma
    log log1p logistic lt lt_to max min mul ne neg nextafter not one_minus_square or pad polynomial
    population_count pow random_bits random_fold_in random_gamma random_seed random_split
    random_unwrap random_wrap reduce reduce_and reduce_max reduce_min reduce_or reduce_prod
    reduce_sum rem reshape rev round rsqrt scan scatter scatter-add select_n shard_map shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh slice split sqrt square squeeze stack
    stop_gradient sub tan tanh tile transpose unstack while xor
    """.split()  # noqa: SIM905
)
_MOVES = frozenset({"broadcast_in_dim", "dynamic_slice", "dynamic_update_slice", "gather", "slice"})
_UNEMITTED_TYPES = ("bfloat16", "float16", "complex64", "complex128")
_LARGEST = 2**18  # Beyond this many values an operation outweighs its dispatch, and uses threads.
_LONGEST_SUM = 2**13  # Longer sums keep XLA's pairwise order, for accuracy in float32.


class Survey(NamedTuple):
    """What a traced program asks of the compiler."""

    emitted: bool
    """Every operation is one that can go into a native function."""
    largest: int
    """The most values that any arithmetic operation touches."""
    longest_sum: int

    @property
    def small(self) -> bool:
        return self.largest <= _LARGEST


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        inner = list(core.jaxprs_in_params(equation.params))
        yield equation, bool(inner)
        for child in inner:
            yield from _equations(child)


def _product_size(equation: Any) -> int:
    """The multiplications in a product of two matrices, or zero if either is a vector."""
    (summed, _), (batch, _) = equation.params["dimension_numbers"]
    left, right = (variable.aval for variable in equation.invars)
    inner = math.prod(left.shape[axis] for axis in summed)
    shared = max(1, inner * math.prod(left.shape[axis] for axis in batch))
    rows, columns = left.size // shared, right.size // shared
    return rows * columns * shared if min(rows, columns) > 1 else 0


def _hoisted(jaxpr: Any) -> list[Any]:
    """The constants that JAX passes to every function as further arguments, as 0.12 does."""
    if not getattr(jax.config, "jax_use_simplified_jaxpr_constants", False):
        return []
    holders = [jaxpr]
    for equation, _ in _equations(jaxpr):
        holders += core.jaxprs_in_params(equation.params)
    constants = {id(x): x for holder in holders for x in getattr(holder, "consts", ())}
    limit = getattr(jax.config, "jax_embedded_constants_max_bytes", 0)
    return [x for x in constants.values() if x.ndim and x.nbytes > limit]


def survey(jaxpr: Any) -> Survey:
    """Look through a jaxpr and all that it calls."""
    emitted, largest, longest_sum = True, 0, 0
    for equation, calls in _equations(jaxpr):
        name, variables = equation.primitive.name, [*equation.invars, *equation.outvars]
        emitted &= name in _EMITTED
        if calls or name in _MOVES:
            continue
        shapes = [getattr(variable.aval, "shape", ()) for variable in variables]
        largest = max(largest, *map(math.prod, shapes), 0)
        types = {str(getattr(variable.aval, "dtype", "")) for variable in variables}
        emitted &= not any(name in types for name in _UNEMITTED_TYPES)
        if name == "dot_general":
            # The emitter writes a product of two matrices as a naive loop.
            emitted &= len(types) == 1 and _product_size(equation) <= 2**12
            largest = max(largest, 2 * _product_size(equation))
        if name == "reduce_sum":
            longest_sum = max(longest_sum, math.prod(shapes[0]) // max(1, math.prod(shapes[-1])))
    return Survey(emitted, largest, longest_sum)


def as_one_function(function: Callable[..., Any], jaxpr: Any) -> Callable[..., tuple[Any, Any]]:
    """`function`, marked for XLA to emit whole. Only where `survey` has passed its `jaxpr`.

    The emitter aborts the process if an argument turns out to be unused. So a witness, which reads
    one value of every argument, is returned beside the result. It must be an output of the program.
    """

    def marked(*args: Any) -> tuple[Any, jax.Array]:
        leaves, structure = jax.tree.flatten(args)

        def native_function(filled: list[jax.Array]) -> tuple[Any, Any]:
            firsts = [lax.slice(x, (0,) * x.ndim, (1,) * x.ndim) for x in filled + _hoisted(jaxpr)]
            witness = sum(lax.convert_element_type(lax.reshape(x, (1,)), "float32") for x in firsts)
            supply = iter(filled)
            every = [next(supply) if x.size else jnp.zeros(x.shape, x.dtype) for x in leaves]
            return function(*jax.tree.unflatten(structure, every)), witness

        result = jax.jit(native_function)([leaf for leaf in leaves if leaf.size])
        return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")

    return marked


def all_witnessed(lowered: Any) -> bool:
    """Whether the function that `as_one_function` marked was given no argument unknown to it."""
    for function in lowered.compiler_ir().body.operations:
        if getattr(getattr(function, "sym_name", None), "value", None) == "native_function":
            witnesses = "stablehlo.slice", "stablehlo.reshape", "stablehlo.broadcast_in_dim"
            return all(
                any(use.owner.name in witnesses for use in argument.uses)
                for argument in function.arguments
            )
    return False


def options(found: Survey, *, native: bool = False, once: bool = False) -> dict[str, Any]:
    """Compiler options for a CPU program. `once` is for one that runs only a few times."""
    if not found.small:
        return {}
    # Library kernels cannot go into a native function, and at this size they are slower anyway.
    chosen: dict[str, Any] = {
        "xla_cpu_experimental_ynn_fusion_type": "",
        "xla_backend_optimization_level": 0 if once else 1 if native else 2,
    }
    if jax.__version_info__ < (0, 11):  # Later versions have only the slower-compiling emitters.
        chosen["xla_cpu_use_fusion_emitters"] = False
    if found.longest_sum <= _LONGEST_SUM:
        chosen["xla_disable_hlo_passes"] = "tree_reduction_rewriter"
    return chosen


class Program:
    """A lowered program, which compiles when asked, in any thread, and only once."""

    def __init__(
        self, lowered: Any, chosen: dict[str, Any], plain: Any, *, witnessed: bool = False
    ) -> None:
        """`plain` is the traced program to fall back on if this XLA refuses the options or mark."""
        self._recipe: Any = (lowered, chosen, plain)
        self._witnessed, self._lock = witnessed, threading.Lock()

    def compile(self) -> None:
        with self._lock:
            if self._recipe is not None:
                lowered, chosen, plain = self._recipe
                try:
                    self._compiled = lowered.compile(chosen)
                except jax.errors.JaxRuntimeError:
                    self._compiled, self._witnessed = plain.lower().compile(), False
                self._recipe = None

    def __call__(self, *args: Any) -> Any:
        self.compile()
        result = self._compiled(*args)
        return result[0] if self._witnessed else result


def set_up_program(function: Callable[..., Any], *args: Any) -> Program:
    """A program that runs only a few times, and so should compile as quickly as can be."""
    traced = jax.jit(function).trace(*args)
    chosen = options(survey(traced.jaxpr), once=True) if jax.default_backend() == "cpu" else {}
    return Program(traced.lower(), chosen, traced)
