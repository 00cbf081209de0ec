"""The parts of the `base` preset for sequences, which reads its signals at several time scales.

Readings in their own units hide small movements beside large ones. So the encoder also gets each
signal's Haar differences, saturated near the size of a small one. NaN marks a missing value.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxcpc.models.convolution import Conv, dense
from jaxcpc.models.layers import Scale

SCALES = 5
"""Each doubles the one before, and the middle one is at least a stride."""
SMALL = 0.25
"""The quantile of a difference's size at which it starts to saturate."""
MIXING, GAIN, OFFSET = 0.3, 0.2, 0.2
"""The standard deviations by which a view differs, for signals of unit variance."""


class MultiscaleEncoder(nnx.Module):
    """A wide convolution over signals and their differences, then a dense layer."""

    def __init__(self, features: int, stride: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.stride, self.finest = stride, 1 << max(stride.bit_length() - 3, 0)
        self.receptive_field = 2 * stride + (self.finest << SCALES) - 1
        self.thresholds = Scale(jnp.asarray(np.full((SCALES, features), 0.1, np.float32)))
        self.wide = _framing((SCALES + 1) * features, 4 * width, stride, rngs)
        self.narrow = Conv(4 * width, width, rngs=rngs)

    def __call__(self, signals: Array) -> Array:
        return jax.nn.relu(self.narrow(self.filters(signals)))

    def filters(self, signals: Array) -> Array:
        """The wide layer's outputs."""
        filled, differences = haar(signals, self.finest)
        ratios = differences / self.thresholds[...].reshape(1, 1, -1)
        inputs = jnp.concatenate([filled, ratios * jax.lax.rsqrt(1 + ratios**2)], axis=-1)
        return jax.nn.relu(self.wide(inputs))

    def adapt(self, signals: np.ndarray) -> None:
        """Set the thresholds from standardised signals, padded with NaN."""
        differences = jax.jit(haar, static_argnums=1)(signals, self.finest)[1]
        sizes = np.where(np.isnan(np.tile(signals, SCALES)), 0, abs(np.asarray(differences)))
        # A signal that moves in steps is mostly still, and only its moves say what is small.
        columns = (each[each > 1e-6] for each in sizes.reshape(-1, sizes.shape[-1]).T)
        small = [np.quantile(each, SMALL) if len(each) else 1 for each in columns]
        self.thresholds.set_value(jnp.asarray(np.array(small, np.float32).reshape(SCALES, -1)))


class TargetEncoder(nnx.Module):
    """Encodes what is predicted. It sees two strides only, so that little has to be skipped."""

    def __init__(self, features: int, stride: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.frames = _framing(features, width, stride, rngs)
        self.output = Conv(width, width, rngs=rngs)

    def __call__(self, signals: Array) -> Array:
        size, time, features = signals.shape
        stride = self.frames.stride
        blocks = signals[:, : time // stride * stride].reshape(size, -1, stride, features)
        present = ~jnp.isnan(blocks)
        means = jnp.nansum(blocks, 2, keepdims=True) / present.sum(2, keepdims=True).clip(1)
        filled = jnp.where(present, blocks, means).reshape(size, -1, features)
        return jax.nn.relu(self.output(jax.nn.relu(self.frames(filled))))


def _framing(features: int, width: int, stride: int, rngs: nnx.Rngs) -> Conv:
    return Conv(features, width, (2 * stride,), stride=stride, padding=((stride, 0),), rngs=rngs)


def haar(signals: Array, finest: int) -> tuple[Array, Array]:
    """The signals with recent means for missing values, and their differences at every scale.

    A difference is the mean of the last k values less that of the k before, or 0 where either
    has none. Sums are made by doubling, which unlike a cumulative sum is exactly causal.
    """

    def delayed(values: Array, lag: int) -> Array:
        return jnp.pad(values, ((0, 0), (lag, 0), (0, 0)))[:, : values.shape[1]]

    present = ~jnp.isnan(signals)
    filled = sums = jnp.where(present, signals, 0)
    counts, differences = present.astype(signals.dtype), []
    for lag in (1 << power for power in range(finest.bit_length() - 1 + SCALES)):
        means, earlier = sums / jnp.maximum(counts, 1), delayed(counts, lag)
        filled, present = jnp.where(present, filled, means), counts > 0
        if lag >= finest:
            differences.append(jnp.where(counts * earlier > 0, means - delayed(means, lag), 0))
        sums, counts = sums + delayed(sums, lag), counts + earlier
    return filled, jnp.concatenate(differences, axis=-1)


def view(key: Array, signals: Array) -> Array:
    """One example as a sensor mounted and calibrated a little differently might record it."""
    features = signals.shape[1]
    draws = jax.random.normal(key, (features + 2, features), signals.dtype)
    mixed = signals + dense(jnp.nan_to_num(signals), MIXING * draws[2:] / features**0.5)
    return mixed * jnp.exp(GAIN * draws[:1]) + OFFSET * draws[1:2]
