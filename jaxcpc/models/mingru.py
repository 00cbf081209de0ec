"""A linear-recurrent context, which scans in parallel over time."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float

from jaxcpc.models.convolution import Conv
from jaxcpc.models.layers import LayerNorm


class MinGRU(nnx.Module):
    """A context network of minimal GRUs (Feng et al. 2024), each followed by a dense layer.

    The state is h[t] = f[t] h[t − 1] + (1 − f[t]) c[t]. Neither the forget gate f nor the
    candidate c depends on h, so T steps take a parallel scan of depth log T.

    >>> jax.eval_shape(MinGRU(8, 32, rngs=nnx.Rngs(0)), jnp.ones((2, 5, 8))).shape
    (2, 5, 32)
    """

    def __init__(self, in_features: int, width: int, *, layers: int = 2, rngs: nnx.Rngs) -> None:
        if layers < 1:
            raise ValueError(f"layers must be at least 1, not {layers}.")
        sizes = [in_features] + [width] * (layers - 1)
        self.inputs = nnx.List([Conv(size, 2 * width, gain=1.0, rngs=rngs) for size in sizes])
        self.outputs = nnx.List([Conv(width, width, rngs=rngs) for _ in sizes])
        self.norms = nnx.List([LayerNorm(width) for _ in sizes])

    def __call__(self, latents: Float[Array, "batch time _"]) -> Float[Array, "batch time _"]:
        return self.carry(latents)[0]

    def carry(self, latents: Array, state: Array | None = None) -> tuple[Array, Array]:
        """The contexts of some latents that follow `state`, and the state after them."""
        values, last = latents.swapaxes(0, 1), []
        for layer, inputs in enumerate(self.inputs):
            gate, candidate = jnp.split(inputs(values).astype(jnp.float32), 2, axis=-1)
            # The channels start with memories from one latent to twenty.
            memory = np.linspace(-1, 3, gate.shape[-1], dtype=np.float32)
            forget = jax.nn.sigmoid(gate + memory[None, None])
            start = jnp.zeros_like(gate, shape=gate.shape[1:]) if state is None else state[layer]
            states = linear_scan(forget, (1 - forget) * candidate, start)
            last.append(start if latents.shape[1] == 0 else states[-1])
            values = jax.nn.relu(self.norms[layer](self.outputs[layer](states)))
        return values.swapaxes(0, 1), jnp.stack(last)


def linear_scan(decays: Array, drives: Array, start: Array) -> Array:
    """Every h[t] = decays[t] h[t − 1] + drives[t], along the first axis.

    A CPU has too few cores to gain from the parallel form, and an exported program does not know
    its length, so both take one step after another.
    """
    if jax.default_backend() == "cpu" or not isinstance(decays.shape[0], int):
        return sequential_scan(decays, drives, start)
    return parallel_scan(decays, drives, start)


def parallel_scan(decays: Array, drives: Array, start: Array) -> Array:
    def compose(first: tuple, second: tuple) -> tuple:
        return first[0] * second[0], second[0] * first[1] + second[1]

    products, sums = jax.lax.associative_scan(compose, (decays, drives))
    return products * start[None] + sums


def sequential_scan(decays: Array, drives: Array, start: Array) -> Array:
    def step(state: Array, inputs: tuple) -> tuple[Array, Array]:
        state = inputs[0] * state + inputs[1]
        return state, state

    return jax.lax.scan(step, start, (decays, drives))[1]
