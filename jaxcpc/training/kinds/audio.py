"""Audio: files at any rate, or mono waveforms at the model's."""

import os
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxcpc.data.arrays import Arrays
from jaxcpc.data.audio import AudioFiles, standardise
from jaxcpc.data.source import Reading, Source
from jaxcpc.models.audio import AudioCPC
from jaxcpc.training.kind import Kind, is_path


class Audio(Kind):
    model, presets = AudioCPC, ("base", "small", "v1")

    def open(self, model: AudioCPC, data: Any, reading: Reading, *, adapt: bool) -> Source:
        data = AudioFiles(data, reading) if is_path(data) else data
        if isinstance(data, AudioFiles):
            data.resample(model.sample_rate)
            return data
        source = Arrays(data, prepare=standardise)
        if source.frame not in ((), (1,)):
            raise ValueError(
                f"Each waveform must be mono, of shape (samples,), not (samples, *{source.frame}). "
                "Take the mean over its channels."
            )
        return source

    def for_files(
        self, path: str | os.PathLike, preset: str | None, reading: Reading, rngs: nnx.Rngs
    ) -> tuple[AudioCPC, Source]:
        sounds = AudioFiles(path, reading)
        rate = 8_000 if preset != "v1" and sounds.sample_rate <= 8_000 else 16_000
        return AudioCPC(preset or "base", sample_rate=rate, rngs=rngs), sounds

    def batch_type(self, model: AudioCPC) -> tuple[str, type, list[str]]:
        return "batch, samples", np.float32, [f"samples >= {model.encoder.stride}"]

    def prepare(self, batch: Array) -> Array:
        centred = batch - batch.mean(1, keepdims=True)
        return centred / jnp.maximum(centred.std(1, keepdims=True), 1e-6)


KIND = Audio()
