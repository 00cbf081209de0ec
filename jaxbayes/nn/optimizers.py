"""IVON (Shen et al., 2024): mean-field variational inference at about the cost of Adam."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.keys import typed_key
from jaxbayes.core.trees import PyTree

Schedule = float | Callable[[jax.Array], jax.Array]


class IVONState(NamedTuple):
    step: jax.Array
    key: jax.Array  # as plain words, which any checkpointer can store
    momentum: PyTree
    precision: PyTree  # of each weight's Gaussian
    offset: PyTree  # of the parameters from their means


def ivon(
    key: jax.Array,
    learning_rate: Schedule,
    rows: float,
    *,
    prior_precision: float = 1.0,
    hessian_init: float = 0.1,
    b1: float = 0.9,
    b2: Schedule = 0.999,
    clip: float = 1.0,
) -> Any:
    """The Improved Variational Online Newton method, as an Optax transformation.

    It fits an independent Gaussian to each weight. After every update the parameters are a new
    draw from it, so an ordinary training loop needs no other change. `ivon_moments` gives the means
    and standard deviations. With the gradient g of the loss at a draw θ, each weight's precision p
    and mean m follow

        p̂ = rows · g · (θ − m) · p + prior_precision
        p ← p + (1 − b2)(p̂ − p) + (1 − b2)² (p̂ − p)² / 2p
        m ← m − learning_rate · (rows · ḡ + prior_precision · m) / p

    where ḡ is the momentum of g.

    Args:
        key: A JAX random key.
        learning_rate: A number or a schedule. It scales a Newton step, so 0.1 is a usual value.
        rows: The size of the training set. The loss must be a row's mean negative log-likelihood,
            with no weight decay. A larger number gives a colder posterior.
        prior_precision: Of the Gaussian prior on every weight, whose mean is zero.
        hessian_init: The first guess at the diagonal of the loss's Hessian.
        b1: The decay of the momentum.
        b2: The decay of the precision: a number or a schedule. For the first guess to be
            forgotten, the run must be several times 1 / (1 − b2) steps long.
        clip: The longest Newton step, before `learning_rate` scales it.

    >>> import optax
    >>> optimizer, params = ivon(jax.random.key(0), 0.1, rows=100), {"w": jnp.ones(3)}
    >>> updates, state = optimizer.update({"w": jnp.ones(3)}, optimizer.init(params), params)
    >>> mean, std = ivon_moments(optax.apply_updates(params, updates), state)
    >>> np.asarray(mean["w"]).round(2), np.asarray(std["w"]).round(2)
    (array([0.9, 0.9, 0.9], dtype=float32), array([0.3, 0.3, 0.3], dtype=float32))
    """
    import optax

    words = jax.random.bits(typed_key(key), (2,), jnp.uint32)
    positive = {"rows": rows, "prior_precision": prior_precision, "hessian_init": hessian_init}
    for name, value in (positive | {"learning_rate": learning_rate, "clip": clip}).items():
        if isinstance(value, int | float) and not value > 0:
            raise ValueError(f"{name} must be a positive number, but it is {value!r}.")
    for name, value in (("b1", b1), ("b2", b2)):
        if isinstance(value, int | float) and not 0 <= value <= 1 - 1e-9 * (name == "b1"):
            raise ValueError(f"{name} must be between 0 and 1, but it is {value!r}.")

    def init(params: PyTree) -> IVONState:
        def filled(value: float) -> PyTree:
            return jax.tree.map(lambda p: jnp.full_like(p, value, jnp.result_type(p, "f4")), params)

        precision = filled(rows * hessian_init + prior_precision)
        return IVONState(jnp.zeros((), jnp.int32), words + 0, filled(0), precision, filled(0))

    def update(gradients: PyTree, state: IVONState, params: PyTree = None) -> tuple[PyTree, Any]:
        if params is None:
            raise ValueError("ivon needs the parameters: update(gradients, state, params).")
        rate, decay = (s(state.step) if callable(s) else s for s in (learning_rate, b2))
        leaves, structure = jax.tree.flatten(params)
        stream = jax.random.wrap_key_data(state.key, impl="threefry2x32")
        seeds = jax.random.bits(jax.random.fold_in(stream, state.step), (len(leaves), 2), "u4")

        def one(seed: Any, param: Any, gradient: Any, momentum: Any, old: Any, offset: Any) -> Any:
            gain = jnp.asarray((1 - decay) * (state.step > 0), old.dtype)
            change = gain * (rows * gradient * offset * old + prior_precision - old)
            precision = old + change + change**2 / (2 * old)
            momentum = b1 * momentum + (1 - b1) * gradient
            debiased = momentum / jnp.asarray(1 - b1 ** (state.step + 1), old.dtype)
            newton = (rows * debiased + prior_precision * (param - offset)) / precision
            step = jnp.asarray(rate, old.dtype) * jnp.clip(newton, -clip, clip)
            new = _noise(seed, param.shape).astype(old.dtype) * jax.lax.rsqrt(precision)
            return (new - offset - step).astype(param.dtype), momentum, precision, new

        trees = map(jax.tree.leaves, (gradients, state.momentum, state.precision, state.offset))
        results = zip(*map(one, seeds, leaves, *trees), strict=True)
        updates, *rest = (jax.tree.unflatten(structure, part) for part in results)
        return updates, IVONState(state.step + 1, state.key, *rest)

    return optax.GradientTransformation(init, update)


def ivon_moments(params: PyTree, state: Any) -> tuple[PyTree, PyTree]:
    """The mean and the standard deviation of each parameter, as two trees like `params`.

    `state` is `ivon`'s, or any that holds it, such as a chain's or an `nnx.Optimizer.opt_state`.
    """
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, IVONState))
    found = [node for node in nodes if isinstance(node, IVONState)]
    leaves, structure = jax.tree.flatten(params)
    if len(found) != 1 or len(jax.tree.leaves(found[0].offset)) != len(leaves):
        raise ValueError("state must hold one ivon state, for the same parameters as params.")
    means = map(jnp.subtract, leaves, jax.tree.leaves(found[0].offset))
    stds = map(jax.lax.rsqrt, jax.tree.leaves(found[0].precision))
    return jax.tree.unflatten(structure, means), jax.tree.unflatten(structure, stds)


def _noise(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Nearly standard normal noise. On a CPU, `jax.random.normal` costs several steps of Adam.

    Each index is hashed with MurmurHash3's finaliser. Sixteen of the bits make a binomial variable,
    and the rest a uniform one that fills its gaps, which gives a kurtosis of 2.88.
    """
    bits = (jax.lax.iota(np.uint32, math.prod(shape)) ^ seed[0]) * np.uint32(0x9E3779B1) + seed[1]
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    binomial = jax.lax.population_count(bits >> 16).astype(np.int32) << 16
    total = (binomial + (bits & 0xFFFF).astype(np.int32)).astype(np.float32)
    return ((total / 2**16 - 8.5) / math.sqrt(4 + 1 / 12)).reshape(shape)
