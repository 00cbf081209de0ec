"""The parts that the sequence models share: a norm, the contexts and the predictor."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float

from jaxcpc.models.convolution import Conv, uniform


class Scale(nnx.Variable):
    """A statistic of the training data: stored with the weights, but not trained."""


class LayerNorm(nnx.Module):
    """Normalise over the last `axes` axes, in float32, then scale and shift each channel."""

    def __init__(self, features: int, *, axes: int = 1) -> None:
        self.axes = axes
        self.scale = nnx.Param(jnp.asarray(np.ones(features, np.float32)))
        self.bias = nnx.Param(jnp.asarray(np.zeros(features, np.float32)))

    def __call__(self, inputs: Array) -> Array:
        flat = inputs.reshape(-1, math.prod(inputs.shape[-self.axes :])).astype(jnp.float32)
        centred = flat - flat.mean(-1, keepdims=True)
        unit = centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
        scale, bias = (jnp.broadcast_to(p[...], inputs.shape) for p in (self.scale, self.bias))
        return unit.reshape(inputs.shape).astype(scale.dtype) * scale + bias


class GRU(nnx.Module):
    """A context network: the state of a gated recurrent unit after each latent.

    >>> GRU(8, 32, rngs=nnx.Rngs(0))(jnp.ones((2, 5, 8))).shape
    (2, 5, 32)
    """

    def __init__(self, in_features: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.inputs = Conv(in_features, 3 * width, gain=1.0, rngs=rngs)
        self.recurrent = nnx.Param(uniform(rngs.params(), (width, 3 * width), width**-0.5))

    def __call__(self, latents: Float[Array, "batch time _"]) -> Float[Array, "batch time _"]:
        return self.carry(latents)[0]

    def carry(self, latents: Array, state: Array | None = None) -> tuple[Array, Array]:
        """The contexts of some latents that follow `state`, and the state after them."""
        drives, matrix = self.inputs(latents.swapaxes(0, 1)), self.recurrent[...]
        if state is None:
            state = jnp.zeros_like(drives, shape=(drives.shape[1], len(matrix)))
        states = _recur(drives, matrix, state)
        return states.swapaxes(0, 1), state if latents.shape[1] == 0 else states[-1]


def _gates(state: Array, drive: Array, feedback: Array) -> Array:
    reset_in, update_in, new_in = jnp.split(drive, 3, axis=-1)
    reset_back, update_back, new_back = jnp.split(feedback, 3, axis=-1)
    new = jnp.tanh(new_in + jax.nn.sigmoid(reset_in + reset_back) * new_back)
    return new + jax.nn.sigmoid(update_in + update_back) * (state - new)


def _recur_forward(drives: Array, matrix: Array, start: Array) -> tuple[Array, tuple]:
    def step(state: Array, drive: Array) -> tuple[Array, Any]:
        feedback = state @ matrix
        state = _gates(state, drive, feedback)
        return state, (state, feedback)

    _, (states, feedbacks) = jax.lax.scan(step, start, drives)
    return states, (jnp.concatenate([start[None], states[:-1]]), drives, feedbacks, matrix)


def _recur_backward(saved: tuple, cotangents: Array) -> tuple[Array, Array, Array]:
    """Leave the matrix's gradient out of the loop: it is one large product afterwards."""
    states, drives, feedbacks, matrix = saved
    transposed = matrix.T

    def step(carried: Array, inputs: tuple) -> tuple[Array, Any]:
        cotangent, *point = inputs
        to_state, to_drive, to_feedback = jax.vjp(_gates, *point)[1](carried + cotangent)
        return to_state + to_feedback @ transposed, (to_drive, to_feedback)

    to_start, (to_drives, to_feedbacks) = jax.lax.scan(
        step, jnp.zeros_like(cotangents[0]), (cotangents, states, drives, feedbacks), reverse=True
    )
    to_matrix = states.reshape(-1, len(matrix)).T @ to_feedbacks.reshape(-1, matrix.shape[1])
    return to_drives, to_matrix, to_start


@jax.custom_vjp
def _recur_with_rule(drives: Array, matrix: Array, start: Array) -> Array:
    return _recur_forward(drives, matrix, start)[0]


_recur_with_rule.defvjp(_recur_forward, _recur_backward)


def _recur(drives: Array, matrix: Array, start: Array) -> Array:
    # Under shard_map the rule returns one device's share of the gradient. Adding a zero that
    # varies as the data do makes JAX sum the shares.
    return _recur_with_rule(drives, matrix + jnp.zeros_like(drives, shape=()), start)


class Predictor(nnx.Module):
    """One matrix W_k for each of `steps` steps ahead: contexts (…, C) to (…, steps, D).

    The first prediction is for `skip + 1` steps ahead. Skip the latents whose inputs overlap
    the context's, since they can be matched without learning anything.

    >>> Predictor(32, 8, steps=4, rngs=nnx.Rngs(0))(jnp.ones((2, 5, 32))).shape
    (2, 5, 4, 8)
    """

    def __init__(
        self,
        context_features: int,
        latent_features: int,
        *,
        steps: int,
        skip: int = 0,
        scale: float = 1.0,
        rngs: nnx.Rngs,
    ) -> None:
        if steps < 1 or skip < 0:
            raise ValueError(f"steps must be at least 1 and skip at least 0, not {steps}, {skip}.")
        self.steps, self.skip, self.scale = steps, skip, scale
        # Scores start near zero, whatever the width.
        gain = 0.25 / latent_features
        self.matrices = Conv(
            context_features, steps * latent_features, gain=gain, use_bias=False, rngs=rngs
        )

    def __call__(self, contexts: Array) -> Array:
        predictions = self.scale * self.matrices(contexts)
        return predictions.reshape(*contexts.shape[:-1], self.steps, -1)
