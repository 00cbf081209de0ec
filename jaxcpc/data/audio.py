"""Read pieces of audio files as mono waves at one rate, without holding a whole file."""

import os
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import soxr

from jaxcpc.data.packets import Packets
from jaxcpc.data.recordings import Sound, finite, open_recording
from jaxcpc.data.source import DEFAULT_READING, FileSource, Reading

_NEED_FFMPEG = (".m4a", ".aac", ".wma", ".webm", ".mp4")
_TOO_HIGH = (
    "Resampling removes nearly all the sound of some recordings, which lies above half the "
    "model's rate. Give the model a higher sample_rate."
)


class AudioFiles(FileSource):
    """Recordings, resampled to `sample_rate`. Set it before reading."""

    what = "audio"
    extensions = (
        ".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf",
        *_NEED_FFMPEG,
    )  # fmt: skip
    unsupported: tuple[str, ...] = (".amr",)
    frame, dtype = (), np.dtype(np.float32)

    def __init__(self, path: str | os.PathLike, reading: Reading = DEFAULT_READING) -> None:
        self.rates: list[int] = []
        self._parts: list[list[Sound | Packets]] = []
        if reading.version == 1:
            self.unsupported += _NEED_FFMPEG
        super().__init__(path, reading)
        self._frames = self.sizes
        self.resample(Counter(self.rates).most_common(1)[0][0])

    def resample(self, sample_rate: int) -> None:
        self.sample_rate = sample_rate
        self.sizes = np.maximum(self._frames * sample_rate // np.array(self.rates), 1)

    def measure(self, file: Path) -> list[int]:
        parts = open_recording(file, self.reading.version, partial(self.note, self.name_of(file)))
        rate = parts[0].rate
        frames = sum(part.frames * rate // part.rate for part in parts)
        self.rates.append(rate)
        self._parts.append(parts)
        return [frames]

    def read(self, index: int, start: int, length: int) -> np.ndarray:
        rate = self.rates[index]
        mono = self._mono(
            index, start * rate // self.sample_rate, -(-length * rate // self.sample_rate)
        )
        wave = standardise(mono)
        if rate != self.sample_rate:
            wave = soxr.resample(wave, rate, self.sample_rate)
            # The faint hiss of a pause may well be all treble.
            if len(wave) > rate // 100 and wave.var() < 0.01 and mono.std() > 1e-3:
                self.note(self.names[index], _TOO_HIGH, f"{1 - wave.var():.1%} of a piece's power")
        return standardise(wave[:length])

    def _mono(self, index: int, start: int, count: int) -> np.ndarray:
        """Samples at the file's own rate, which is that of its first part."""
        rate, pieces = self.rates[index], [np.zeros(0)]
        for part in self._parts[index]:
            frames = part.frames * rate // part.rate
            first, last = (
                min(max(n, 0), frames) * part.rate // rate for n in (start, start + count)
            )
            if last > first:
                wave = self._mixed(finite(part.read(first, last - first)))
                pieces.append(wave if part.rate == rate else soxr.resample(wave, part.rate, rate))
            start -= frames
        return np.concatenate(pieces)

    def _mixed(self, samples: np.ndarray) -> np.ndarray:
        """The channels' mean, or the loudest channel where opposite phases would cancel."""
        channels = np.ascontiguousarray(samples.T)  # NumPy reduces rows of two very slowly.
        mean = channels.mean(0)
        if len(channels) == 1 or not len(mean) or self.reading.version == 1:
            return mean
        levels = channels.std(1)
        return channels[levels.argmax()] if mean.std() < 0.1 * levels.mean() else mean


def standardise(wave: np.ndarray) -> np.ndarray:
    """Zero mean and unit variance, so that loudness is no cue. Silence stays silent."""
    if not len(wave):
        return np.zeros(wave.shape, np.float32)
    centred = wave - wave.mean(dtype=np.float64)
    # The floor keeps a stray bit from being blown up, and yields to waves in tiny units.
    floor = min(1e-6, np.abs(wave, dtype=np.float64).max()) or 1.0
    return (centred / max(centred.std(), floor)).astype(np.float32)
