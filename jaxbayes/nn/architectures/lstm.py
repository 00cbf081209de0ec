"""The long short-term memory network (Hochreiter and Schmidhuber, 1997)."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxbayes.nn.architectures import sequences
from jaxbayes.target.inputs import whole_number


class _Layer(nnx.Module):
    """Unlike a scanned cell, this projects all steps' inputs in one product, outside the loop."""

    def __init__(self, in_features: int, width: int, rngs: nnx.Rngs) -> None:
        self.input = nnx.Linear(in_features, 4 * width, rngs=rngs)
        self.recurrent = nnx.Linear(width, 4 * width, use_bias=False, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        kernel = self.recurrent.kernel[...]

        def step(carry: Any, inputs: Any) -> Any:
            (cell, state), (projected, real) = carry, inputs
            gates = projected + state @ kernel
            input_gate, forget_gate, cell_gate, output_gate = jnp.split(gates, 4, axis=-1)
            # The 1 makes remembering the default, both at the start and under a zero-mean prior.
            new_cell = nnx.sigmoid(forget_gate + 1) * cell
            new_cell += nnx.sigmoid(input_gate) * jnp.tanh(cell_gate)
            new_state = nnx.sigmoid(output_gate) * jnp.tanh(new_cell)
            carry = jnp.where(real, new_cell, cell), jnp.where(real, new_state, state)
            return carry, carry[1]

        projected = self.input(x.swapaxes(0, 1))
        zeros = jnp.zeros((len(x), len(kernel)), projected.dtype)
        return jax.lax.scan(step, (zeros, zeros), (projected, mask.T[..., None]))[1].swapaxes(0, 1)


class LSTM(nnx.Module):
    """Stacked LSTM layers of the widths in `hidden`, then a linear `head`.

    It is called as `model(x, mask=None)`. `x` is (rows, steps, in_features), or with `tokens` it
    is (rows, steps) ids below `in_features`. `mask` is 1 at real steps. `pooling` is "last",
    "mean", or None for an output at every step.

    >>> x = jnp.ones((2, 10, 3))
    >>> jax.eval_shape(lambda: LSTM(3, [16], 1, rngs=nnx.Rngs(0))(x)).shape
    (2, 1)
    """

    def __init__(
        self,
        in_features: int,
        hidden: Sequence[int],
        out_features: int,
        *,
        tokens: bool = False,
        pooling: str | None = "last",
        rngs: nnx.Rngs,
    ) -> None:
        if not hasattr(hidden, "__iter__") or not len(hidden):
            raise ValueError(f"hidden must list the layers' widths, such as [32], not {hidden}.")
        self.in_features = whole_number("in_features", in_features)
        self.hidden = tuple(whole_number("each width in hidden", width) for width in hidden)
        self.out_features = whole_number("out_features", out_features)
        self.tokens = tokens
        self.pooling = sequences.check_pooling(pooling, ("last", "mean", None))
        if tokens:
            self.embedding = nnx.Embed(self.in_features, self.hidden[0], rngs=rngs)
        widths = (self.hidden[0] if tokens else self.in_features, *self.hidden)
        self.layers = nnx.List([_Layer(widths[i], w, rngs) for i, w in enumerate(self.hidden)])
        self.head = nnx.Linear(widths[-1], self.out_features, rngs=rngs)

    def _check_inputs(self, x: Any, mask: Any = None) -> None:
        """Raise ValueError unless the model can take these inputs."""
        tokens = self.in_features if self.tokens else None
        sequences.check_sequences(x, mask, tokens=tokens, features=self.in_features)

    def __call__(self, x: Any, mask: Any = None) -> jax.Array:
        self._check_inputs(x, mask)
        x, mask = sequences.without_padding(x, mask)
        if self.tokens:
            x = self.embedding(x) * self.hidden[0] ** 0.5  # entries of about unit size
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(sequences.pool(x, mask, self.pooling))
