"""The Transformer (Vaswani et al., 2017), normalised before each block."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxbayes.nn.architectures import sequences
from jaxbayes.target.inputs import whole_number


class _Block(nnx.Module):
    def __init__(self, width: int, heads: int, causal: bool, rngs: nnx.Rngs) -> None:
        self.heads, self.causal = heads, causal
        self.attention_norm = nnx.LayerNorm(width, rngs=rngs)
        self.project = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.combine = nnx.Linear(width, width, rngs=rngs)
        self.dense_norm = nnx.LayerNorm(width, rngs=rngs)
        self.expand = nnx.Linear(width, 4 * width, rngs=rngs)
        self.contract = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        queries, keys, values = jnp.split(self.project(self.attention_norm(x)), 3, axis=-1)
        mixed = sequences.attend(queries, keys, values, mask, heads=self.heads, causal=self.causal)
        x += self.combine(mixed)
        return x + self.contract(nnx.relu(self.expand(self.dense_norm(x))))


class Transformer(nnx.Module):
    """A Transformer encoder, or with `causal` a decoder, then a linear `head`.

    It is called as `model(x, mask=None)`. `x` is (rows, steps, in_features), or with `tokens` it
    is (rows, steps) ids below `in_features`. `mask` is 1 at real steps. `pooling` is "mean",
    "last", or None for an output at every step, as a language model needs.

    >>> ids, mask = jnp.array([[5, 7, 0]]), jnp.array([[1, 1, 0]])
    >>> def logits():
    ...     return Transformer(100, 2, tokens=True, layers=1, rngs=nnx.Rngs(0))(ids, mask)
    >>> jax.eval_shape(logits).shape
    (1, 2)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        width: int = 64,
        layers: int = 2,
        heads: int = 4,
        max_length: int = 512,
        causal: bool = False,
        tokens: bool = False,
        pooling: str | None = "mean",
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = whole_number("in_features", in_features)
        self.out_features = whole_number("out_features", out_features)
        self.width, self.heads = whole_number("width", width), whole_number("heads", heads)
        self.layers = whole_number("layers", layers)
        self.max_length = whole_number("max_length", max_length)
        if width % heads:
            raise ValueError(f"width must be a multiple of heads, but they are {width}, {heads}.")
        self.causal, self.tokens = causal, tokens
        self.pooling = sequences.check_pooling(pooling, ("mean", "last", None))
        self.embedding = (nnx.Embed if tokens else nnx.Linear)(self.in_features, width, rngs=rngs)
        self.blocks = nnx.List([_Block(width, heads, causal, rngs) for _ in range(layers)])
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, self.out_features, rngs=rngs)

    def _check_inputs(self, x: Any, mask: Any = None) -> None:
        """Raise ValueError unless the model can take these inputs."""
        tokens = self.in_features if self.tokens else None
        sequences.check_sequences(
            x, mask, tokens=tokens, features=self.in_features, max_length=self.max_length
        )

    def __call__(self, x: Any, mask: Any = None) -> jax.Array:
        self._check_inputs(x, mask)
        x, mask = sequences.without_padding(x, mask)
        x = self.embedding(x) * (self.width**0.5 if self.tokens else 1.0)
        # Sinusoids, since learned positions would leave rarely used ones at their prior.
        index = jnp.arange(self.width)[None]
        angles = jnp.arange(x.shape[1])[:, None] * 1e-4 ** (index // 2 * 2 / self.width)
        x += jnp.sin(angles + index % 2 * jnp.pi / 2).astype(x.dtype)[sequences.positions(mask)]
        for block in self.blocks:
            x = block(x, mask)
        return self.head(sequences.pool(self.norm(x), mask, self.pooling))
