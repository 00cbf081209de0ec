"""Everything that leans on XLA's internals: a mark for native functions, and compiler options.

XLA's CPU runtime dispatches every operation of a loop on its own, which costs several times what a
small model's gradient does, and it compiles each as a module of its own. XLA can instead emit a
whole call as one function, and marks the loops that it thinks small with an undocumented attribute.
We set the same attribute on calls of our choice. The emitter aborts the process on what it cannot
handle, so only listed operations get the mark, and only on the versions of JAX in `TESTED`.
`JAXBAYES_NATIVE=0` in the environment turns all of this off.
"""

import functools
import logging
import math
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from jaxbayes.core.backend import on_cpu
from jaxbayes.core.compile import Traced, trace
from jaxbayes.core.jaxprs import equations
from jaxbayes.core.keys import pack_keys, unpack_keys

T = TypeVar("T")
TESTED = ("0.10.2", "0.11.2", "0.12.1")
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
_IN_ANY_PROGRAM = _EMITTED - {"scatter", "scatter-add"}  # Those need the options of `lower`,
if jax.__version_info__[:2] == (0, 11):  # and this version cannot emit them with any.
    _EMITTED = _IN_ANY_PROGRAM
_MOVES = frozenset({"broadcast_in_dim", "dynamic_slice", "dynamic_update_slice", "gather", "slice"})
_UNEMITTED_TYPES = ("bfloat16", "float16", "complex64", "complex128")
_LARGEST = 2**18  # Beyond this many values an operation outweighs its dispatch, and uses threads.
_LONGEST_SUM = 2**13  # Longer sums keep XLA's pairwise order, for accuracy in float32.
_LIBRARY_SIZE = 2**12  # From here on, XLA's default options hand an operation to a library.
_refusals: list[str] = []


@functools.cache
def _report(reason: str) -> None:
    logging.getLogger("jaxbayes").warning(
        "jaxbayes is using plain compilation, because %s. Results are as right, but small models "
        "may be slower on a CPU. Set JAXBAYES_NATIVE=0 to choose this and silence the message.",
        reason,
    )


def enabled() -> bool:
    """Whether XLA's internals may be used."""
    if os.environ.get("JAXBAYES_NATIVE") == "0" or _refusals:
        return False
    if jax.__version__ not in TESTED:
        _report(f"its native path is untested on JAX {jax.__version__}")
    return jax.__version__ in TESTED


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
    for equation in equations(jaxpr):
        holders += core.jaxprs_in_params(equation.params)
    constants = {id(x): x for holder in holders for x in getattr(holder, "consts", ())}
    limit = getattr(jax.config, "jax_embedded_constants_max_bytes", 0)
    return [x for x in constants.values() if x.ndim and x.nbytes > limit]


def survey(jaxpr: Any) -> Survey:
    """Look through a jaxpr and all that it calls."""
    emitted = not any(jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in jaxpr.in_avals)
    largest = longest_sum = 0
    for equation in equations(jaxpr):
        name, variables = equation.primitive.name, [*equation.invars, *equation.outvars]
        emitted &= name in _EMITTED
        if name in _MOVES or any(core.jaxprs_in_params(equation.params)):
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


def _marked(results: Any) -> Any:
    return set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")


def native(loop: Callable[..., Any]) -> Callable[..., Any]:
    """`loop` as one CPU function inside any program, at about 50 ns a turn in place of 1 µs.

    It must not scatter, sort or call LAPACK, nor sum or multiply thousands of values in one
    operation, which XLA would hand to a library. Every traced value has to be an argument.
    Batching would turn slice updates into scatters, so under `vmap` the chains take turns.
    """
    if not on_cpu() or not enabled():
        return loop

    @sequential_vmap
    def marked(*args: Any) -> Any:
        # XLA aborts if such a function has an unused argument, and its own simplifications can
        # make one. So one barrier hides constants from it, and every argument is also a result,
        # which another barrier keeps alive.
        args, function = lax.optimization_barrier(args), jax.jit(lambda *args: (loop(*args), args))
        jaxpr = function.trace(*args).jaxpr
        if unknown := {equation.primitive.name for equation in equations(jaxpr)} - _IN_ANY_PROGRAM:
            _report(f"a loop holds operations that are untested on its native path, {unknown}")
            return function(*args)[0]
        return lax.optimization_barrier(_marked(function(*args)))[0]

    return marked


def call_if_small(function: Callable[..., Any], *args: Any) -> Any:
    """`native(function)(*args)` for any function, or None unless that is sure to work.

    It runs a small model several times as fast as `vmap` does, and compiles sooner.
    """
    if not on_cpu() or not enabled():
        return None
    args = pack_keys(args)
    traced = trace(lambda *args: pack_keys(function(*unpack_keys(args))), *args)
    jaxpr = traced.computation.jaxpr
    found, sizes = survey(jaxpr), [variable.aval.size for variable in jaxpr.invars]
    known = all(equation.primitive.name in _IN_ANY_PROGRAM for equation in equations(jaxpr))
    # Each call copies its arguments.
    small = found.largest < _LIBRARY_SIZE and min(sizes) > 0 and sum(sizes) < _LARGEST
    if not (found.emitted and known and small) or _hoisted(jaxpr):
        return None
    return unpack_keys(native(Traced.__call__)(traced, *args))


def _as_one_function(function: Callable[..., Any], jaxpr: Any) -> Callable[..., tuple[Any, Any]]:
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

        return _marked(jax.jit(native_function)([leaf for leaf in leaves if leaf.size]))

    return marked


def _all_witnessed(lowered: Any) -> bool:
    """Whether the function that `_as_one_function` marked was given no argument unknown to it."""
    for function in lowered.compiler_ir().body.operations:
        if getattr(getattr(function, "sym_name", None), "value", None) == "native_function":
            witnesses = "stablehlo.slice", "stablehlo.reshape", "stablehlo.broadcast_in_dim"
            return all(
                any(use.owner.name in witnesses for use in argument.uses)
                for argument in function.arguments
            )
    return False


def _options(found: Survey, level: int, *, marked: bool = False) -> dict[str, Any]:
    if not found.small:
        return {}
    # Library kernels cannot go into a native function, and at this size they are slower anyway.
    chosen: dict[str, Any] = {
        "xla_cpu_experimental_ynn_fusion_type": "",
        "xla_backend_optimization_level": level,
    }
    if jax.__version_info__ < (0, 11):  # Later versions have only the slower-compiling emitters.
        chosen["xla_cpu_use_fusion_emitters"] = False
    unwanted = ["tree_reduction_rewriter"] if found.longest_sum <= _LONGEST_SUM else []
    if marked:  # XLA's own marks, inside ours, would only add to the time of compiling.
        unwanted.append("small-while-loop-hoisting")
    return chosen | {"xla_disable_hlo_passes": ",".join(unwanted)} if unwanted else chosen


class Executable:
    """A lowered program, which compiles when asked, in any thread, and only once."""

    def __init__(self, lowered: Any, options: dict[str, Any], *, is_native: bool = False) -> None:
        self._lowered, self._options, self._lock = lowered, options, threading.Lock()
        self._compiled: Any = None
        self.is_native = is_native

    def compile(self) -> None:
        with self._lock:
            if self._compiled is None:
                self._compiled, self._lowered = self._lowered.compile(self._options), None

    def __call__(self, *args: Any) -> Any:
        self.compile()
        result = self._compiled(*args)
        return result[0] if self.is_native else result


def lower(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    *,
    cpu: bool,
    once: bool = False,
    may_mark: bool = True,
    spread: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function,
) -> Executable:
    """`spread(function)` for `args`, where `function` is one native function if it can be.

    `once` is for a program that runs only a few times, and so should compile as fast as can be.
    """
    function = jax.jit(function)
    traced = jax.jit(spread(function)).trace(*args)
    if not cpu or not enabled():
        return Executable(traced.lower(), {})
    found = survey(traced.jaxpr)
    if found.emitted and found.small and may_mark and not once:
        lowered = jax.jit(spread(_as_one_function(function, traced.jaxpr))).lower(*args)
        if _all_witnessed(lowered):
            return Executable(lowered, _options(found, 1, marked=True), is_native=True)
    return Executable(traced.lower(), _options(found, 0 if once else 2))


def or_plain(build: Callable[[], T]) -> T:
    """`build()`, which traces and compiles. If XLA refuses, again without the internals."""
    try:
        return build()
    except jax.errors.JaxRuntimeError as error:
        if not on_cpu() or not enabled():
            raise
        _refusals.append(str(error))
        try:
            result = build()
        except BaseException:  # The fault was not ours.
            _refusals.clear()
            raise
        _report(f"XLA refused its native path ({error!s:.200})")
        return result
