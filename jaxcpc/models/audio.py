"""CPC on waveforms."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxcpc.models.convolution import as_product, dense
from jaxcpc.models.cpc import CPC, Pairs, Recipe, choose_preset
from jaxcpc.models.layers import GRU, Predictor
from jaxcpc.models.sequence import CausalEncoder

BANDS = 40


class FilterbankEncoder(nnx.Module):
    """Fixed mel filters over the last 30 ms, every 10 ms, then learned causal convolutions."""

    def __init__(self, sample_rate: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.sample_rate, self.stride = sample_rate, sample_rate // 100
        self.frames = CausalEncoder(BANDS, width, (3, 3, 1), (1, 1, 1), norm=True, rngs=rngs)
        self.receptive_field = self.stride * (self.frames.receptive_field + 2)

    def __call__(self, waves: Array) -> Array:
        return self.frames(log_mel(waves, self.sample_rate))


def log_mel(waves: Array, sample_rate: int) -> Array:
    """Causal log-mel frames, near unit scale for waves of unit variance."""
    hop = sample_rate // 100
    waves = waves[..., None] if waves.ndim == 2 else waves
    if waves.ndim != 3 or waves.shape[2] != 1 or waves.shape[1] < hop:
        raise ValueError(
            f"A batch of audio must have shape (batch, samples) with at least {hop} samples, "
            f"not {waves.shape}. Mix channels down to one."
        )
    size = 3 * hop
    bins = np.arange(size // 2)
    angles = 2 * np.pi / size * np.outer(np.arange(size), bins)
    taper = np.hanning(size)[:, None] / np.sqrt(size)
    fourier = (taper * np.hstack([np.cos(angles), np.sin(angles)])).astype(np.float32)
    mels = np.log1p(bins * sample_rate / size / 700)
    places = mels / mels[-1] * (BANDS + 1)
    bands = np.maximum(1 - abs(places[:, None] - np.arange(1, BANDS + 1)[None, :]), 0)
    spectrum = as_product(waves.astype(jnp.float32), fourier[:, None], hop, ((2 * hop, 0),))
    power = dense(spectrum**2, np.vstack([bands, bands]).astype(np.float32))
    return (jnp.log(power + 1e-4) + 4) / 3


def _small(sample_rate: int, rngs: nnx.Rngs) -> tuple:
    encoder = FilterbankEncoder(sample_rate, 64, rngs=rngs)
    return encoder, GRU(64, 128, rngs=rngs), Predictor(128, 64, steps=10, skip=2, rngs=rngs)


def _v1(sample_rate: int, rngs: nnx.Rngs) -> tuple:
    encoder = CausalEncoder(1, 512, (10, 8, 4, 4, 4), (5, 4, 2, 2, 2), norm=False, rngs=rngs)
    return encoder, GRU(512, 256, rngs=rngs), Predictor(256, 512, steps=12, rngs=rngs)


class AudioCPC(CPC):
    """CPC on mono waveforms of shape (batch, samples), each scaled to unit variance.

    Args:
        preset: "small" puts mel filters before three convolutions of width 64 and a 128-wide
            GRU, and learns on a CPU in a minute. "v1" is the paper's network on raw samples.
        sample_rate: Of the waveforms, in hertz. Files are resampled to it.

    >>> model = AudioCPC(rngs=nnx.Rngs(0))
    >>> latents, contexts = nnx.jit(AudioCPC.encode)(model, np.zeros((2, 16_000)))
    >>> latents.shape, contexts.shape
    ((2, 100, 64), (2, 100, 128))
    """

    kind = "audio"

    def __init__(self, preset: str = "small", *, sample_rate: int = 16_000, rngs: nnx.Rngs) -> None:
        build = choose_preset({"small": _small, "v1": _v1}, preset, "audio")
        if not 4_000 <= sample_rate <= 192_000:
            raise ValueError(f"sample_rate must be from 4000 to 192000 Hz, not {sample_rate}.")
        self.preset, self.sample_rate = preset, int(sample_rate)
        super().__init__(*build(self.sample_rate, rngs))

    def pairs(self, batch: ArrayLike, lengths: ArrayLike | None, keys: Array | None) -> Pairs:
        if type(self.encoder) is not CausalEncoder or type(self).encode is not CPC.encode:
            return super().pairs(batch, lengths, keys)
        encoder = nnx.clone(self.encoder)
        for layer in encoder.layers:
            layer.minimal = True
        return CPC(encoder, self.context, self.predictor).pairs(batch, lengths, keys)

    def recipe(self) -> Recipe:
        if self.preset == "v1":
            return Recipe(steps=300_000, batch_size=8, learning_rate=2e-4, window=20_480)
        return Recipe(steps=4_000, batch_size=8, learning_rate=3e-3)

    def arguments(self) -> dict[str, Any]:
        return {"preset": self.preset, "sample_rate": self.sample_rate}
