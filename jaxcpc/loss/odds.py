"""From scores to odds: an exponential that tells ties, and costs half of XLA's on a CPU."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

# 2^f on [0, 1], highest power first: the least relative error, 8.3e-8, with 2^0 held at 1.
# It stays below 2 at f = 1.
_POLYNOMIAL = (1.86713005e-3, 9.01703071e-3, 5.57999127e-2, 2.40164444e-1, 6.93151295e-1, 1.0)

# Scores within this many nats of their reference need no maximum: e⁴⁴ is 2⁶⁴, which leaves float32
# half its exponents for sums, weights and features.
SAFE_RANGE = 44.0


def is_large_on_cpu(scores: Array) -> bool:
    """Whether a pass over the scores costs much more than a branch or the waking of threads."""
    return jax.default_backend() == "cpu" and scores.size > 2**14


def norms(rows: Array) -> Array:
    """Each row's length. The product of two is a bound on their score."""
    return jnp.linalg.norm(jax.lax.stop_gradient(rows), axis=1)


def odds_of(gaps: Array, scale: Array) -> Array:
    """exp(scale × gaps), up to e⁸⁸. It is 1 at a gap of 0, and below 1 at any gap below that."""
    if is_large_on_cpu(gaps) and gaps.dtype == jnp.float32:
        return _power_of_two(gaps * (scale * math.log2(math.e)))
    odds = jnp.exp(gaps * scale)
    # No comparison: XLA would write its Booleans to a GPU's memory in a pass of their own.
    excess = jnp.maximum(odds - (1 - jnp.finfo(odds.dtype).epsneg), 0)
    return odds + jax.lax.stop_gradient(excess * jnp.minimum(jnp.sign(gaps), 0))


def _power_of_two(power: Array) -> Array:
    power = jnp.maximum(power, -127)
    whole = jnp.floor(power)
    fraction = power - whole
    rest = _POLYNOMIAL[0] * fraction + _POLYNOMIAL[1]
    for coefficient in _POLYNOMIAL[2:]:
        rest = rest * fraction + coefficient
    # Adding 2²³ leaves the biased exponent in the low bits. An exponent of 0 spells zero.
    exponent = jax.lax.bitcast_convert_type(whole + (127 + 2**23), jnp.int32)
    result = rest * jax.lax.bitcast_convert_type(exponent << 23, jnp.float32)
    # This changes no value. It stops XLA from moving the polynomial into a sum that follows,
    # where each coefficient would become an array of the block's size.
    return jnp.where(whole == -127, 0, result)
