"""A convolution that trains quickly on a CPU.

XLA's CPU convolution gradients are slow for few channels and small maps, so on a CPU the
convolution is written as a matrix product, whose gradients are matrix products too.
Other back ends keep their own convolution.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxcpc.models import winograd

Padding = tuple[tuple[int, int], ...]


class Conv(nnx.Module):
    """A 1-D or 2-D convolution with channels last. An empty `kernel` gives a dense layer.

    It computes in the type of its weights. `gain` is the variance of an output at the start,
    for inputs of unit mean square; 2 suits a ReLU. `padding` keeps size ÷ stride by default.
    A causal 1-D layer that is called with `minimal` may use Winograd's minimal filter.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel: Sequence[int] = (),
        *,
        stride: int = 1,
        padding: Padding | None = None,
        gain: float = 2.0,
        use_bias: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        self.stride = stride
        self.padding = padding or tuple(((size - 1) // 2, size // 2) for size in kernel)
        limit = math.sqrt(3 * gain / (in_features * math.prod(kernel)))
        shape = (*kernel, in_features, out_features)
        self.kernel = nnx.Param(uniform(rngs.params(), shape, limit))
        self.bias = nnx.Param(jnp.asarray(np.zeros(out_features, np.float32))) if use_bias else None

    def __call__(self, inputs: Array, *, minimal: bool = False) -> Array:
        kernel = self.kernel[...]
        inputs = inputs.astype(kernel.dtype)
        if kernel.ndim == 2:
            outputs = dense(inputs, kernel)
        elif jax.default_backend() != "cpu":
            outputs = native(inputs, kernel, self.stride, self.padding)
        elif minimal and winograd.suits(inputs, kernel, self.stride):
            outputs = winograd.causal_convolution(inputs, kernel, self.stride)
        else:
            outputs = as_product(inputs, kernel, self.stride, self.padding)
        if self.bias is None:
            return outputs
        return outputs + jnp.broadcast_to(self.bias[...], outputs.shape)


def uniform(key: Array, shape: tuple[int, ...], limit: float) -> Array:
    """Initial weights in ±limit.

    They are drawn on the host where the key is known, because `jax.random` compiles a program
    for every shape, which takes longer than the rest of building a model.
    """
    if isinstance(key, jax.core.Tracer):
        return jax.random.uniform(key, shape, jnp.float32, -limit, limit)
    generator = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    return jnp.asarray((generator.random(shape, np.float32) - 0.5) * np.float32(2 * limit))


def dense(inputs: Array, matrix: Array | np.ndarray) -> Array:
    """`inputs @ matrix` as one two-dimensional product, so that its gradients are too."""
    outputs = inputs.reshape(-1, inputs.shape[-1]) @ matrix
    return outputs.reshape(*inputs.shape[:-1], matrix.shape[-1])


def native(inputs: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    space = "HW"[: kernel.ndim - 2]
    layout = (f"N{space}C", f"{space}IO", f"N{space}C")
    strides = (stride,) * len(space)
    return jax.lax.conv_general_dilated(inputs, kernel, strides, padding, dimension_numbers=layout)


def as_product(inputs: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    """The same values as `native`."""
    *taps, channels, features = kernel.shape
    sizes = inputs.shape[1:-1]
    counts = [
        (size + sum(pad) - width) // stride + 1
        for size, pad, width in zip(sizes, padding, taps, strict=True)
    ]
    positions = math.prod(sizes)
    if len(taps) == 2 and (positions <= 2 * math.prod(taps) or positions * channels <= 192):
        return _unrolled(inputs, kernel, stride, padding, counts)
    padded = jnp.pad(inputs, ((0, 0), *padding, (0, 0)))
    if len(taps) == 1 and taps[0] % stride == 0:
        # Frames of `stride` samples turn this into a convolution of stride one, for free.
        frames = counts[0] + taps[0] // stride - 1
        padded = padded[:, : frames * stride].reshape(inputs.shape[0], frames, stride * channels)
        taps, stride = [taps[0] // stride], 1
    windows = []
    for tap in itertools.product(*map(range, taps)):
        ends = [start + (count - 1) * stride + 1 for start, count in zip(tap, counts, strict=True)]
        limits = (inputs.shape[0], *ends, padded.shape[-1])
        windows.append(jax.lax.slice(padded, (0, *tap, 0), limits, (1, *[stride] * len(tap), 1)))
    return dense(jnp.concatenate(windows, axis=-1), kernel.reshape(-1, features))


def _unrolled(
    inputs: Array, kernel: Array, stride: int, padding: Padding, counts: list[int]
) -> Array:
    """On a tiny map, spread the kernel into one dense matrix, and copy no activations."""
    rows, columns = (
        np.arange(size)[:, None, None] + pad[0]
        == np.arange(count)[None, :, None] * stride + np.arange(width)[None, None, :]
        for size, pad, count, width in zip(
            inputs.shape[1:3], padding, counts, kernel.shape[:2], strict=True
        )
    )
    reads = np.einsum("hya,wxb->hwyxab", rows, columns).astype(kernel.dtype)
    matrix = jnp.einsum("hwyxab,abcf->hwcyxf", reads, kernel)
    flat = inputs.reshape(inputs.shape[0], -1)
    return (flat @ matrix.reshape(flat.shape[1], -1)).reshape(
        inputs.shape[0], *counts, kernel.shape[-1]
    )
