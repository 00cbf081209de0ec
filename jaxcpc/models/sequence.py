"""CPC for plain (batch, time, features) arrays, and the causal encoder that audio shares."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxcpc.models.convolution import Conv
from jaxcpc.models.cpc import CPC
from jaxcpc.models.layers import GRU, LayerNorm, Predictor


class CausalEncoder(nnx.Module):
    """Convolutions padded on the left only: latent t ends at input (t + 1) × stride − 1."""

    def __init__(
        self,
        in_features: int,
        width: int,
        kernels: Sequence[int],
        strides: Sequence[int],
        *,
        norm: bool,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.stride, self.receptive_field = in_features, 1, 1
        self.layers, self.norms = nnx.List[Conv](), nnx.List[LayerNorm]()
        for kernel, stride in zip(kernels, strides, strict=True):
            padding = ((kernel - stride, 0),)
            self.layers.append(
                Conv(in_features, width, (kernel,), stride=stride, padding=padding, rngs=rngs)
            )
            if norm:
                self.norms.append(LayerNorm(width))
            self.receptive_field += (kernel - 1) * self.stride
            self.stride *= stride
            in_features = width

    def __call__(self, inputs: Array) -> Array:
        if inputs.ndim == 2 and self.in_features == 1:
            inputs = inputs[..., None]
        if inputs.ndim != 3 or inputs.shape[2] != self.in_features or inputs.shape[1] < self.stride:
            raise ValueError(
                f"A batch must have shape (batch, time, {self.in_features}) with a time of at "
                f"least {self.stride}, not {inputs.shape}."
            )
        for index, layer in enumerate(self.layers):
            inputs = layer(inputs)
            inputs = jax.nn.relu(self.norms[index](inputs) if self.norms else inputs)
        return inputs


class Scale(nnx.Variable):
    """A statistic of the training data: stored with the weights, but not trained."""


class SequenceCPC(CPC):
    """CPC for sensor data and other arrays of shape (batch, time, features).

    `train` sets `mean` and `deviation` from the data, so features may come in any units.

    Args:
        features: How many values each time step has.
        stride: How many time steps make one latent.
        width: Of the latents. The GRU is twice as wide.
        steps: How many latents it predicts, after those that overlap the context's input.

    >>> model = SequenceCPC(6, stride=4, rngs=nnx.Rngs(0))
    >>> model.encode(jnp.ones((2, 100, 6)))[1].shape
    (2, 25, 128)
    """

    def __init__(
        self, features: int, *, stride: int = 1, width: int = 64, steps: int = 8, rngs: nnx.Rngs
    ) -> None:
        if min(features, stride, width) < 1:
            raise ValueError(
                f"features, stride and width must be positive, not {features}, {stride}, {width}."
            )
        self.sizes = int(features), int(stride), int(width), int(steps)
        self.mean = Scale(jnp.zeros(features, jnp.float32))
        self.deviation = Scale(jnp.ones(features, jnp.float32))
        super().__init__(
            CausalEncoder(features, width, (2 * stride, 2), (stride, 1), norm=False, rngs=rngs),
            GRU(width, 2 * width, rngs=rngs),
            Predictor(2 * width, width, steps=steps, skip=2, rngs=rngs),
        )

    def encode(self, batch: ArrayLike) -> tuple[Array, Array]:
        """Latents and contexts for an array of shape (batch, time, features)."""
        inputs, features = jnp.asarray(batch), self.sizes[0]
        inputs = inputs[..., None] if inputs.ndim == 2 and features == 1 else inputs
        if inputs.ndim != 3 or inputs.shape[2] != features:
            raise ValueError(
                f"A batch must have shape (batch, time, {features}), not {inputs.shape}."
            )
        return super().encode((inputs - self.mean[None, None]) / self.deviation[None, None])

    def arguments(self) -> dict[str, Any]:
        return dict(zip(("features", "stride", "width", "steps"), self.sizes, strict=True))
