"""The networks of the `tiny` preset for images, whose patches are small enough for dense layers."""

import jax
from flax import nnx
from jax import Array

from jaxcpc.models.convolution import Conv
from jaxcpc.models.layers import LayerNorm


class Perceptron(nnx.Module):
    """A given first layer and a dense one, each with layer norm and a ReLU.

    With `flatten`, the first layer gets all of an example's values as one vector.
    """

    def __init__(self, first: Conv, *, flatten: bool, rngs: nnx.Rngs) -> None:
        width, self.flatten = first.kernel.shape[-1], flatten
        self.layers = nnx.List([first, Conv(width, width, rngs=rngs)])
        self.norms = nnx.List([LayerNorm(width), LayerNorm(width)])

    def __call__(self, inputs: Array) -> Array:
        inputs = inputs.reshape(inputs.shape[0], -1) if self.flatten else inputs
        for layer, norm in zip(self.layers, self.norms, strict=True):
            inputs = jax.nn.relu(norm(layer(inputs)))
        return inputs
