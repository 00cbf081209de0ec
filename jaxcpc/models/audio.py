"""CPC on waveforms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxcpc.models.convolution import as_product, dense
from jaxcpc.models.cpc import CPC, Pairs, Recipe, choose_preset, masked_mean, overlap
from jaxcpc.models.layers import GRU, Predictor
from jaxcpc.models.sequence import CausalEncoder

BANDS = 40
TEMPO = 0.2
"""In training, `base` multiplies an example's tempo by up to exp(±TEMPO)."""
LOUDNESS = 0.25
"""Loudness grows with about this power of a sound's intensity."""


class FilterbankEncoder(nnx.Module):
    """Fixed mel filters over the last 30 ms, every 10 ms, then learned causal convolutions."""

    def __init__(
        self, sample_rate: int, width: int, kernels: tuple[int, ...], *, rngs: nnx.Rngs
    ) -> None:
        self.sample_rate, self.stride = sample_rate, sample_rate // 100
        self.frames = CausalEncoder(BANDS, width, kernels, [1] * len(kernels), norm=True, rngs=rngs)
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
    fourier = jnp.asarray(taper * np.hstack([np.cos(angles), np.sin(angles)]), jnp.float32)
    mels = np.log1p(bins * sample_rate / size / 700)
    places = mels / mels[-1] * (BANDS + 1)
    bands = np.maximum(1 - abs(places[:, None] - np.arange(1, BANDS + 1)[None, :]), 0)
    spectrum = as_product(waves.astype(jnp.float32), fourier[:, None], hop, ((2 * hop, 0),))
    power = dense(spectrum**2, np.vstack([bands, bands]).astype(np.float32))
    return (jnp.log(power + 1e-4) + 4) / 3


def _base(sample_rate: int, rngs: nnx.Rngs) -> tuple:
    """A latent of one frame shares no sound with the context that predicts it."""
    encoder = FilterbankEncoder(sample_rate, 64, (1, 1), rngs=rngs)
    return encoder, GRU(64, 128, rngs=rngs), Predictor(128, 64, steps=8, skip=3, rngs=rngs)


def _small(sample_rate: int, rngs: nnx.Rngs) -> tuple:
    encoder = FilterbankEncoder(sample_rate, 64, (3, 3, 1), rngs=rngs)
    return encoder, GRU(64, 128, rngs=rngs), Predictor(128, 64, steps=10, skip=2, rngs=rngs)


def _v1(sample_rate: int, rngs: nnx.Rngs) -> tuple:
    encoder = CausalEncoder(1, 512, (10, 8, 4, 4, 4), (5, 4, 2, 2, 2), norm=False, rngs=rngs)
    return encoder, GRU(512, 256, rngs=rngs), Predictor(256, 512, steps=12, rngs=rngs)


class AudioCPC(CPC):
    """CPC on mono waveforms of shape (batch, samples), each scaled to unit variance.

    Args:
        preset: "base" and "small" put mel filters before layers of width 64 and a 128-wide GRU,
            and learn on a CPU in a few minutes. "base" learns what is said, and "small" also
            who says it. "v1" is the paper's network on raw samples.
        sample_rate: Of the waveforms, in hertz. Files are resampled to it.

    >>> model = AudioCPC(rngs=nnx.Rngs(0))
    >>> latents, contexts = nnx.jit(AudioCPC.encode)(model, np.zeros((2, 16_000)))
    >>> latents.shape, contexts.shape
    ((2, 100, 64), (2, 100, 128))
    """

    def __init__(self, preset: str = "small", *, sample_rate: int = 16_000, rngs: nnx.Rngs) -> None:
        build = choose_preset({"base": _base, "small": _small, "v1": _v1}, preset, "audio")
        if not 4_000 <= sample_rate <= 192_000:
            raise ValueError(f"sample_rate must be from 4000 to 192000 Hz, not {sample_rate}.")
        self.preset, self.sample_rate = preset, int(sample_rate)
        super().__init__(*build(self.sample_rate, rngs))

    def features(self, batch: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """The contexts' mean and standard deviation, and for "base" their maximum.

        "base" weights each frame by its loudness, so that pauses hardly count.
        """
        if self.preset != "base":
            return super().features(batch, lengths)
        _, contexts = self.encode(batch)
        mask = self._latent_mask(batch, contexts.shape[1], lengths)
        loudness = self._loudness(jnp.asarray(batch), contexts.shape[1])
        weights = loudness / jnp.maximum(masked_mean(loudness, mask), 1e-6)[:, None]
        mean = masked_mean(weights * contexts, mask)
        variance = masked_mean(weights * (contexts - mean[:, None]) ** 2, mask)
        highest = jnp.where(mask[..., None], contexts, contexts[:, :1]).max(1)
        return jnp.concatenate([mean, jnp.sqrt(variance + 1e-12), highest], axis=-1)

    def _loudness(self, waves: Array, time: int) -> Array:
        """That of each latent's own samples, as (batch, time, 1). Even silence has a little."""
        if not self._has_own(FilterbankEncoder):
            return jnp.ones((1, 1, 1), jnp.float32)
        frames = waves[:, : time * self.encoder.stride].reshape(-1, time, self.encoder.stride)
        return ((frames.astype(jnp.float32) ** 2).mean(-1, keepdims=True) + 1e-12) ** LOUDNESS

    def pairs(self, batch: ArrayLike, lengths: ArrayLike | None, keys: Array | None) -> Pairs:
        if self.preset != "base" or keys is None or not self._has_own(FilterbankEncoder):
            return super().pairs(batch, lengths, keys)
        # Stretching the frames, and not the wave, changes the tempo and keeps the pitch.
        frames = log_mel(jnp.asarray(batch), self.sample_rate)
        time = np.arange(frames.shape[1], dtype=np.float32)
        draws = jax.vmap(lambda key: jax.random.uniform(key, (1,), jnp.float32, -1))(keys)
        places = jnp.exp(TEMPO * draws) * time[None]
        weights = jnp.maximum(1 - abs(places[..., None] - time[None, None]), 0)
        real = self._latent_mask(batch, len(time), lengths).sum(1, keepdims=True)
        latents = self.encoder.frames(weights @ frames)
        return self._pairs(latents, self.context(latents), places <= real - 1)

    def _has_own(self, encoder: type) -> bool:
        """Whether latents come from this encoder of ours, and from nothing that a user added."""
        return type(self.encoder) is encoder and type(self).encode is CPC.encode

    def _training_encode(self, batch: ArrayLike, keys: Array | None) -> tuple[Array, Array]:
        if not self._has_own(CausalEncoder):
            return self.encode(batch)
        latents = self.encoder(jnp.asarray(batch), minimal=True)
        return latents, self.context(latents)

    def _overlaps_by_design(self) -> int:
        """The paper's windows of sound overlap, and so do those of "small"."""
        ours = type(self.encoder) in (CausalEncoder, FilterbankEncoder)
        return max(overlap(self.encoder) - getattr(self.predictor, "skip", 0), 0) if ours else 0

    def recipe(self) -> Recipe:
        if self.preset == "v1":
            return Recipe(steps=300_000, batch_size=8, learning_rate=2e-4, window=20_480)
        if self.preset == "base":
            return Recipe(
                steps=6_000,
                batch_size=12,
                learning_rate=6e-3,
                window=40 * (self.sample_rate // 100),
                negatives="same_example",
                weight_decay=0.3,
                epochs=30,
            )
        return Recipe(steps=4_000, batch_size=8, learning_rate=3e-3)

    def arguments(self) -> dict[str, Any]:
        return {"preset": self.preset, "sample_rate": self.sample_rate}
