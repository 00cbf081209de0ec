"""Warm-up and sampling as plain JAX functions, for use under `jit`, `vmap`, `scan` and `shard_map`.

They share their kernels, adaptations and schedule with `sample`. Without a host in the loop, the
length of warm-up is fixed, and no chain is restarted.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.adaptation import schedule
from jaxbayes.adaptation.contract import Window, map_tuned, observe, tuned_parts
from jaxbayes.adaptation.schedule import Warmup
from jaxbayes.core import native
from jaxbayes.core.backend import full_precision
from jaxbayes.core.compile import Program
from jaxbayes.core.keys import typed_key
from jaxbayes.core.trees import Array, PyTree, count_of, size_of, take, to_host, varying_like, zeros
from jaxbayes.kernels import nuts
from jaxbayes.kernels.contract import Kernel, KernelLike, as_kernel
from jaxbayes.kernels.states import checked_state
from jaxbayes.kernels.statistics import by_name
from jaxbayes.results.fit import Fit, diagnosed
from jaxbayes.run import starts
from jaxbayes.target import Target, as_target, checks, prepare_problem
from jaxbayes.target.density import LogDensity
from jaxbayes.target.inputs import whole_number
from jaxbayes.target.supports import mirror

Axes = tuple[Hashable, ...]


class _Stage(NamedTuple):
    """One window of warm-up."""

    steps: Any
    closing: Any
    elapsed: Any
    remembered: Any


def _stages(warmup: Warmup, step_bytes: int) -> Iterator[_Stage]:
    while not warmup.done:
        steps, closing = warmup.window(), warmup.closing
        warmup = warmup._replace(elapsed=warmup.elapsed + steps)
        stage = _Stage(steps, closing, warmup.elapsed, warmup.remembered(steps, step_bytes))
        yield stage
        if warmup.closing and not closing:
            yield stage._replace(steps=0, closing=True)


def _first_state(kernel: Kernel, target: Target, init: PyTree, key: Array, axes: Axes) -> Any:
    state = checked_state(kernel.init(target, init))
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return state
    # Under shard_map, the gradient at a position that devices share would be their gradients' sum.
    index = [lax.axis_index(axis) for axis in axes]
    others = key, index, target.inside(state.position)
    return varying_like(kernel.init(target, varying_like(state.position, others)), others)


def _warm_up(
    kernel: Kernel, target: Target, states: Any, keys: Array, steps: int, axes: Axes
) -> Any:
    """Tune the chains along the leading axis, together with those along the named `axes`."""
    if not steps:
        return states
    here = len(keys)

    def tuned(tune: Callable[..., Any], states: Any, seen: PyTree = None) -> Any:
        """All chains are tuned alike everywhere, and those here take their own share."""
        parts, first = tuned_parts(states), jnp.int32(0)
        for axis in reversed(axes):
            first += lax.axis_index(axis) * count_of((parts, keys))
            parts, seen = lax.all_gather((parts, seen), axis, tiled=True)
        with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
            tunings = [part.tuning for part in tune(parts, seen)]
        own = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, first, here), tunings)
        return varying_like(map_tuned(lambda p, t: p._replace(tuning=t), states, own), states)

    states = tuned(lambda parts, _: schedule.begin(parts), states)
    shapes, chains = (
        jax.eval_shape(observe, take(states, 0)),
        here * math.prod(map(lax.axis_size, axes)),
    )
    plan = _stages(Warmup.of(steps, chains), chains * size_of(shapes))
    stages = _Stage(*np.array(list(plan), np.int32).T)
    capacity, length = int(stages.steps.max()), int(stages.remembered.max())

    def run_window(carry: tuple[Any, PyTree], stage: _Stage) -> tuple[Any, None]:
        def run(key: Array, state: Any, history: PyTree) -> tuple[Any, PyTree]:
            def appended(old: Array, new: Array) -> Array:
                return lax.dynamic_slice_in_dim(jnp.concatenate([old, new]), stage.steps, length)

            key = jax.random.fold_in(key, stage.elapsed)
            state, new = kernel._run(
                key, target, state, stage.steps, capacity, lambda s, _: observe(s)
            )
            return state, jax.tree.map(appended, history, new)

        def tune(parts: list[Any], seen: PyTree) -> list[Any]:
            recorded = jnp.arange(length) >= length - stage.remembered
            window = Window(seen, recorded, stage.steps, stage.elapsed, steps - stage.elapsed)
            branches = [
                lambda use=use: varying_like(use(parts, window), parts)
                for use in (schedule.update, schedule.finish)
            ]
            return lax.switch(stage.closing, branches)

        states, history = jax.vmap(run)(keys, *carry)
        return varying_like((tuned(tune, states, history), history), carry), None

    start = varying_like((states, zeros(shapes, here, length)), states)
    return lax.scan(run_window, start, stages)[0][0]


def warm_up(
    key: Array,
    kernel: KernelLike,
    logdensity: LogDensity,
    init: PyTree,
    steps: int = 300,
    axis_name: Hashable = None,
) -> Any:
    """Tune a kernel for one chain, and return the state to give to `kernel.step`.

    Args:
        key: a PRNG key.
        kernel: any kernel or combination.
        logdensity: a function of the position. Attach supports with `with_supports`.
        init: where the chain starts.
        steps: the length of warm-up.
        axis_name: an axis of `vmap` or `shard_map` over chains of the same posterior, which then
            pool their tuning; or a tuple of such axes.

    >>> kernel, logdensity = nuts(), lambda x: -((x / 50) ** 2) / 2
    >>> state = warm_up(jax.random.key(0), kernel, logdensity, 0.0)
    >>> round(float(state.tuning.metric.scale[0]))
    50
    """
    kernel, steps = as_kernel(kernel, "warm_up"), whole_number("steps", steps, 0)
    axes = axis_name if isinstance(axis_name, tuple) else (axis_name,) * (axis_name is not None)
    target = as_target(logdensity)
    target = dataclasses.replace(target, function=Program(checks.scalar_value, target.function))

    def from_init(key: Array) -> Any:
        state = _first_state(kernel, target, init, key, axes)
        checks.check_density(target.function, state.position, target.data)
        return take(_warm_up(kernel, target, take(state, None), key[None], steps, axes), 0)

    with checks.hints(), full_precision():
        return Program(from_init)(typed_key(key))


def _scattered(kernel: Kernel, target: Target, key: Array, position: PyTree, sign: Array) -> Any:
    """A finite state near `position`, or else the one at `position`."""

    def attempt(carry: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        number, leaves = carry[0], len(jax.tree.leaves(position))
        keys = iter(jax.random.split(jax.random.fold_in(key, number), leaves))
        size = sign * starts.RADIUS * 0.5**number * (number < starts.TRIES)

        def offsets(shape: tuple[int, ...]) -> Array:
            return size * jax.random.uniform(next(keys), shape, minval=-1)

        state = checked_state(kernel.init(target, starts.moved(position, target.supports, offsets)))
        values = [target(state.position), *starts.gradients(state)]
        usable = jnp.array([jnp.isfinite(x).all() for x in values]).all()
        return varying_like((number + 1, state, usable | (number >= starts.TRIES)), key, position)

    nothing = jnp.int32(0), zeros(jax.eval_shape(attempt, (0,))[1]), np.False_
    return lax.while_loop(lambda c: ~c[2], attempt, varying_like(nothing, key, position))[1]


def _run_chains(
    kernel: Kernel,
    logdensity: LogDensity,
    supports: PyTree,
    chains: int,
    draws: int,
    warmup: int,
    key: Array,
    position: PyTree,
    data: PyTree,
) -> tuple[PyTree, dict[str, Array]]:
    target = Target(Program(checks.scalar_value, logdensity), data, supports)
    position, key = varying_like((position, key), key, position, target.inside(position))

    def record(state: Any, info: Any) -> tuple[PyTree, dict[str, Array]]:
        stats = {"diverging": jnp.zeros((), bool), "gradients": jnp.int32(0)} | by_name(info)
        if "logdensity" not in stats:
            stats["logdensity"] = target.inside(state.position)
        return state.position, stats

    def start(key: Array, number: Array) -> tuple[Any, Array]:
        # Starts come in opposite pairs, so that chains fall on both sides of a ridge.
        start_key, own = jax.random.split(key)
        start_key, sign = jax.random.fold_in(start_key, number // 2), 1 - 2 * (number % 2)
        state = _scattered(kernel, target, start_key, position, sign)
        return state, jax.random.split(jax.random.fold_in(own, number))

    def draw(key: Array, state: Any) -> tuple[PyTree, dict[str, Array]]:
        return kernel._run(key, target, state, draws, draws, record)[1]

    numbers = jnp.arange(chains)
    states, keys = jax.vmap(lambda n: native.call_if_small(start, key, n) or start(key, n))(numbers)
    return jax.vmap(draw)(keys[:, 1], _warm_up(kernel, target, states, keys[:, 0], warmup, ()))


def run_chains(
    key: Array,
    logdensity: LogDensity,
    init: PyTree,
    supports: PyTree = None,
    *,
    data: PyTree = None,
    kernel: KernelLike | None = None,
    chains: int = 4,
    draws: int = 1000,
    warmup: int = 300,
) -> tuple[PyTree, dict[str, Array]]:
    """Tune and run chains inside your own JAX program. The arguments are those of `sample`.

    Returns:
        The draws and their statistics, with leading axes (chains, draws). Compiled code cannot
        warn, so pass both to `diagnose` before trusting them.

    >>> draws, stats = run_chains(jax.random.key(0), lambda mu: -((mu - 5) ** 2) / 2, 0)
    >>> draws.shape, round(diagnose(draws, stats).summary()["params"]["mean"])
    ((4, 1000), 5)
    """
    kernel = as_kernel(nuts() if kernel is None else kernel, "run_chains")
    lengths = whole_number("chains", chains), whole_number("draws", draws)
    warmup, key = whole_number("warmup", warmup, 0), typed_key(key)
    logdensity, position, supports, data = prepare_problem(logdensity, init, supports, data)
    kernel.validate(position, supports)
    with checks.hints(), full_precision():
        return Program(_run_chains, kernel, logdensity, supports, *lengths, warmup)(
            key, position, data
        )


def diagnose(draws: PyTree, stats: dict[str, Array], *, supports: PyTree = None) -> Fit:
    """The `Fit` of one posterior's draws and statistics, which warns of its problems.

    Both have leading axes (chains, draws), as `run_chains` returns them. Pass `supports` for a fit
    that `evidence` is to use.

    >>> draws = np.random.default_rng(0).normal(size=(4, 1000)) + np.arange(4)[:, None]
    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore"):
    ...     diagnose(draws, {}).problems[0].kind
    'rhat'
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((draws, stats))):
        raise TypeError("diagnose runs on the host. Return the draws from jit, and then call it.")
    draws, stats = to_host((draws, dict(stats)))
    shapes = {np.shape(leaf)[:2] for leaf in jax.tree.leaves((draws, stats))}
    scalars = [np.shape(stats[name]) for name in ("diverging", "logdensity") if name in stats]
    if len(shapes | set(scalars)) != 1 or len(min(shapes)) != 2:
        raise ValueError(
            "diagnose needs arrays that all lead with (chains, draws), but some lead with "
            f"{sorted(shapes | set(scalars))}. Of a batch of fits, pass one at a time, as in "
            "diagnose(*jax.tree.map(lambda x: x[0], (draws, stats)))."
        )
    supports = supports and mirror(take(draws, (0, 0)), supports)
    return diagnosed(Fit(draws, stats, supports=supports, method="run_chains"))
