"""The multilayer perceptron."""

import itertools
from collections.abc import Callable, Sequence

import jax
from flax import nnx

from jaxbayes.target.inputs import whole_number


class MLP(nnx.Module):
    """Dense layers of the widths in `hidden`, then a linear `head`. With none, it is linear.

    >>> MLP(8, [50], 1, rngs=nnx.Rngs(0))(jax.numpy.ones((3, 8))).shape
    (3, 1)
    """

    def __init__(
        self,
        in_features: int,
        hidden: Sequence[int],
        out_features: int,
        *,
        activation: Callable[[jax.Array], jax.Array] = jax.nn.relu,
        rngs: nnx.Rngs,
    ) -> None:
        if not hasattr(hidden, "__iter__"):
            raise ValueError(f"hidden must list the layers' widths, such as [{hidden}].")
        self.in_features = whole_number("in_features", in_features)
        self.hidden = tuple(whole_number("each width in hidden", width) for width in hidden)
        self.out_features = whole_number("out_features", out_features)
        self.activation = activation
        widths = (self.in_features, *self.hidden)
        self.layers = nnx.List([nnx.Linear(a, b, rngs=rngs) for a, b in itertools.pairwise(widths)])
        self.head = nnx.Linear(widths[-1], self.out_features, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = self.activation(layer(x))
        return self.head(x)
