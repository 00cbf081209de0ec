"""Random numbers cheap enough to draw for every token, node and leapfrog step.

On a CPU, `jax.random.uniform` takes about as long as the rest of a token's update, each call adds
tenths of a second of compilation, and `jax.random.gamma` draws one value at a time. Here the
i-th number of a stream is a hash of i, so it fuses into whatever uses it. The hash is two rounds
of a multiply-xorshift mixer, each keyed by one word of the stream.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxbayes.core.backend import on_cpu
from jaxbayes.core.native import native
from jaxbayes.core.trees import row, set_row

_FEW = 2**12
GOLDEN = np.uint32(0x9E3779B9)


def _mix(x: Array) -> Array:
    for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97), (15, None)):
        x = lax.bitwise_xor(x, lax.shift_right_logical(x, np.uint32(shift)))
        x = lax.mul(x, np.uint32(multiplier)) if multiplier else x
    return x


class Stream(NamedTuple):
    """Like a key: use it for one draw, or fork it."""

    low: Array
    high: Array

    def fork(self, index: Array | int) -> "Stream":
        """An independent stream for each index."""
        low = _mix(self.low + GOLDEN * (jnp.asarray(index).astype(jnp.uint32) + 1))
        high = _mix(self.high ^ low)
        return Stream(low + high, high)

    def bits_at(self, counters: Array) -> Array:
        return _mix(_mix(jnp.asarray(counters + self.low, np.uint32)) ^ self.high)

    def uniform(self, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Array:
        """Strictly between 0 and 1, and as fine as 2⁻³² near 0."""
        bits = self.bits_at(lax.iota(jnp.uint32, math.prod(shape))).reshape(shape)
        return jnp.minimum((bits.astype(dtype) + 0.5) * 2.0**-32, 1 - jnp.finfo(dtype).epsneg)

    def exponential(self, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Array:
        return -jnp.log1p(-self.uniform(shape, dtype))

    def normal(self, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Array:
        centred = jnp.maximum(2 * self.uniform(shape, dtype) - 1, jnp.finfo(dtype).epsneg - 1)
        return math.sqrt(2) * lax.erf_inv(centred)

    def log_gamma(self, concentration: Array) -> Array:
        """Logs of Gamma(concentration, 1) draws, by Marsaglia and Tsang's (2000) rejection.

        Logs, because a draw at a concentration of 0.01 is often below the smallest float32.
        """
        d = concentration + 2 / 3  # Gamma(a) is Gamma(a + 1) times a uniform to the power 1 / a.
        if d.size > _FEW and on_cpu():
            # About 1 in 25 is rejected, and it is cheaper to revisit those than to repeat all.
            first = _attempt(self.fork(1), d.ravel())
            log_cubes = native(_finish_each)(self.fork(2), d.ravel(), first).reshape(d.shape)
        else:
            log_cubes = _finish(self.fork(2), d, jnp.full_like(d, -jnp.inf))
        return jnp.log(d) + log_cubes - self.fork(0).exponential(d.shape, d.dtype) / concentration


def _attempt(noise: Stream, d: Array) -> Array:
    """log v for a draw d v of Gamma(d + 1/3), or −inf where it is rejected."""
    step = noise.fork(0).normal(d.shape, d.dtype) * lax.rsqrt(9 * d)
    log_cube = 3 * jnp.log1p(jnp.maximum(step, -1))
    # The usual x²/2 + d(1 − v + log v) cancels to noise in float32 once d is large.
    series = -0.75 * step**4 * (1 - 0.8 * step + step**2 * 2 / 3)
    exact = log_cube - step * (3 - step * (1.5 - step))
    log_ratio = d * jnp.where(abs(step) < 0.05, series, exact)
    return jnp.where(noise.fork(1).exponential(d.shape, d.dtype) < -log_ratio, -jnp.inf, log_cube)


def _finish(noise: Stream, d: Array, log_cubes: Array) -> Array:
    def retry(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        count, log_cubes = carry
        return count + 1, jnp.where(
            log_cubes == -jnp.inf, _attempt(noise.fork(count), d), log_cubes
        )

    start = jnp.uint32(0), log_cubes
    return lax.while_loop(lambda c: (c[1] == -jnp.inf).any() & (c[0] < 64), retry, start)[1]


def _finish_each(noise: Stream, d: Array, log_cubes: Array) -> Array:
    def finish(index: Array, done: Array) -> Array:
        return set_row(
            done, index, _finish(noise.fork(index), row(d, index), row(log_cubes, index))
        )

    return lax.fori_loop(0, len(d), finish, jnp.zeros_like(d))


def stream(key: Array) -> Stream:
    """The stream of a JAX key."""
    words = jax.random.key_data(key)
    result = Stream(words[0], words[1]).fork(0)
    for index in range(2, len(words)):
        result = result.fork(words[index])
    return result
