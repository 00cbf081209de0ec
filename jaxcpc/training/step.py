"""One training step, as a pure function of one device's share of the batch."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxcpc.models.cpc import CPC
from jaxcpc.models.objective import CPCMetrics, check_negatives, cpc_loss

if TYPE_CHECKING:
    import optax


class TrainState(NamedTuple):
    """All that a step changes. `nnx.update(model, state.params, state.buffers)` applies it."""

    params: Any
    buffers: Any
    """The model's other variables, such as running statistics and dropout counters."""
    optimizer_state: Any
    key_data: Array
    step: Array


def make_step(
    key: Array,
    model: CPC,
    optimizer: "optax.GradientTransformation",
    *,
    negatives: str | int | None = None,
    dtype: str = "float32",
    axis_name: Hashable | None = None,
    chunk_size: int | None = None,
) -> tuple[TrainState, Callable[..., tuple[TrainState, CPCMetrics]]]:
    """The first state, and `step(state, batch, lengths=None, groups=None) -> (state, metrics)`.

    Wrap `step` in `jax.jit`, or with an `axis_name` in `jax.pmap` or `jax.shard_map`, with the
    state replicated and the batch split. The update does not depend on the number of devices.
    With `dtype="bfloat16"` the network runs in it, while weights and loss stay float32.
    The first state shares the model's arrays, so after donating it, update the model.
    The other arguments are those of `cpc_loss`. `negatives` defaults to the model's recipe.

    >>> import optax
    >>> from jaxcpc import SequenceCPC
    >>> model = SequenceCPC(3, rngs=nnx.Rngs(0))
    >>> state, step = make_step(jax.random.key(0), model, optax.sgd(0.1))
    >>> jax.eval_shape(step, state, jnp.ones((4, 20, 3)))[1].losses.shape
    (8,)
    """
    import optax

    negatives = model.recipe().negatives if negatives is None else negatives
    check_negatives(negatives)
    check_dtype(dtype)
    graph, (params, buffers) = nnx.graphdef(model), nnx.state(model, nnx.Param, ...)

    def average(tree: Any) -> Any:
        def mean(leaf: Array) -> Array:
            floating = jnp.issubdtype(leaf.dtype, jnp.floating)
            return jax.lax.pmean(leaf, axis_name) if floating and axis_name is not None else leaf

        return jax.tree.map(mean, tree)

    def step(
        state: TrainState,
        batch: ArrayLike,
        lengths: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> tuple[TrainState, CPCMetrics]:
        def objective(params: Any) -> tuple[Array, tuple[CPCMetrics, Any]]:
            model = nnx.merge(graph, cast(params, dtype), state.buffers, copy=True)
            key = jax.random.fold_in(as_key(state.key_data), state.step)
            loss, metrics = cpc_loss(
                key, model, batch, lengths=lengths, groups=groups, negatives=negatives,
                axis_name=axis_name, chunk_size=chunk_size,
            )  # fmt: skip
            return loss, (metrics, nnx.state(model, nnx.Not(nnx.Param)))

        gradients, (metrics, buffers) = jax.grad(objective, has_aux=True)(state.params)
        # The mean is right both ways: where JAX tracks what varies, every device already has
        # the whole gradient; where it does not, each has its share times the number of devices.
        updates, moments = optimizer.update(average(gradients), state.optimizer_state, state.params)
        params = optax.apply_updates(state.params, updates)
        buffers = average(buffers)
        return TrainState(params, buffers, moments, state.key_data, state.step + 1), metrics

    start = jnp.asarray(np.int32(0))
    return TrainState(params, buffers, jax.jit(optimizer.init)(params), key_data(key), start), step


def check_dtype(dtype: Any) -> None:
    if dtype not in ("float32", "bfloat16"):
        raise ValueError(f'dtype must be "float32" or "bfloat16", not {dtype!r}.')


def cast(params: Any, dtype: str) -> Any:
    return params if dtype == "float32" else jax.tree.map(lambda p: p.astype(dtype), params)


def key_data(key: Any) -> Array:
    """Two words that stand for a key of any kind, and that a checkpoint can hold."""
    if not str(getattr(key, "dtype", "")).startswith(("key", "uint32")):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}.")
    # A copy, so that donating a state does not delete the caller's key.
    return jnp.copy(jax.random.key_data(key).reshape(-1)[-2:])


def as_key(data: Array) -> Array:
    return jax.random.wrap_key_data(data, dtype="threefry2x32")
