"""Turn whatever a user passes as data into a `Source` that suits the model."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxcpc.data.arrays import Arrays
from jaxcpc.data.audio import AudioFiles, standardise
from jaxcpc.data.images import ImageFiles
from jaxcpc.data.source import DataWarning, Source
from jaxcpc.data.text import Sentences, TextFiles, Texts
from jaxcpc.models.audio import AudioCPC
from jaxcpc.models.cpc import CPC, choose_preset
from jaxcpc.models.image import ImageCPC
from jaxcpc.models.sequence import SequenceCPC
from jaxcpc.models.text import TextCPC


def open_data(model: CPC, data: Any, *, adapt: bool = False) -> Source:
    """With `adapt`, a fresh model takes its vocabulary or its input scale from the data."""
    if not isinstance(model, CPC):
        raise TypeError(
            f"model must be a jaxcpc.CPC, not {type(model).__name__}. "
            "Wrap your modules as CPC(encoder, context, predictor)."
        )
    is_path = isinstance(data, str | os.PathLike)
    source: Source
    if isinstance(model, AudioCPC):
        source = _audio(model, AudioFiles(data) if is_path else data)
    elif isinstance(model, ImageCPC):
        source = _images(model, ImageFiles(data) if is_path else data)
    elif isinstance(model, TextCPC):
        source = _text(model, TextFiles(data) if is_path else data, adapt)
    elif is_path:
        raise TypeError(
            f"{type(model).__name__} takes arrays, not a path. To read files, start from "
            "AudioCPC, ImageCPC or TextCPC and replace its encoder or context."
        )
    else:
        source = _sequences(model, Arrays(data), adapt)
    source.warn_of_damage()
    return source


def model_for_files(
    kind: str, path: str | os.PathLike, preset: str, seed: int
) -> tuple[CPC, Source]:
    """A fresh model whose sample rate, image shape or vocabulary suits the files."""
    choose_preset(dict.fromkeys(["small", "v1", "v2"][: 3 if kind == "image" else 2]), preset, kind)
    rngs = nnx.Rngs(seed)
    if kind == "audio":
        sounds = AudioFiles(path)
        rate = 8_000 if preset == "small" and sounds.sample_rate <= 8_000 else 16_000
        return AudioCPC(preset, sample_rate=rate, rngs=rngs), sounds
    if kind == "image":
        images = ImageFiles(path)
        return ImageCPC(preset, image_shape=images.frame, rngs=rngs), images
    texts = TextFiles(path)
    size = min(len(texts.counts), 8_000 if preset == "small" else 20_000) + 2
    return TextCPC(size, preset, rngs=rngs), texts


def _audio(model: AudioCPC, data: Any) -> Source:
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


def _images(model: ImageCPC, data: Any) -> Source:
    if isinstance(data, ImageFiles):
        if model.image_shape[2] not in (1, 3):
            raise ValueError(f"Files give 1 or 3 channels, not {model.image_shape[2]}. Use arrays.")
        # The papers crop their images out of 300 × 300 pixels.
        data.frame = model.image_shape
        data.zoom = 1.0 if model.preset == "small" else 300 / model.design.side
        return data
    source = Arrays(data, timed=False)
    top = 65_535 if source.dtype == np.uint16 else 255 if source.dtype.kind in "iu" else 1
    if source.lowest < -0.01 * top or source.highest > 1.01 * top:
        raise ValueError(
            f"{source.dtype} pixels must lie between 0 and {top}, and these run from "
            f"{source.lowest:g} to {source.highest:g}. Rescale them to floats from 0 to 1."
        )
    if 0 < source.highest < top / 12 and top > 1:
        warnings.warn(
            f"The brightest pixel is {source.highest} out of {top}, so these images are nearly "
            f"black. If they should not be, pass images / {source.highest}.",
            DataWarning,
            stacklevel=4,
        )
    return source


def _text(model: TextCPC, data: Any, adapt: bool) -> Source:
    if not isinstance(data, Sentences) and not _holds_strings(data):
        ids = Arrays(data)
        if ids.lowest < 0 or ids.highest >= model.vocabulary_size:
            raise ValueError(
                f"Word ids must lie between 0 and {model.vocabulary_size - 1}, and these run "
                f"from {ids.lowest} to {ids.highest}. Raise the model's vocabulary_size."
            )
        return ids
    source = data if isinstance(data, Sentences) else Texts(list(data))
    if model.words is None and adapt:
        model._set_words(source.vocabulary(model.vocabulary_size))
    if model.words is None:
        raise ValueError("This TextCPC has no words yet. Train it on text, or give it `words`.")
    source.number(model.words)
    return source


def _holds_strings(data: Any) -> bool:
    first = next(iter(data), None)
    if isinstance(first, Sequence) and not isinstance(first, str):
        first = next(iter(first), "")
    return isinstance(first, str)


def _sequences(model: CPC, source: Arrays, adapt: bool) -> Source:
    if not isinstance(model, SequenceCPC):
        return source
    features = len(model.mean[...])
    if (source.frame or (1,)) != (features,):
        raise ValueError(
            f"The data must have shape (examples, time, {features}), and one example has "
            f"{(int(source.sizes[0]), *source.frame)}. For one long recording, pass data[None]."
        )
    if adapt and not np.any(model.mean[...]) and np.all(np.asarray(model.deviation[...]) == 1):
        mean, deviation = (jnp.asarray(np.float32(x).reshape(-1)) for x in source.moments())
        model.mean.set_value(mean)
        model.deviation.set_value(deviation)
    return source
