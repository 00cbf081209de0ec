"""Read pieces of audio files as mono waves at one rate, without holding a whole file."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr

from jaxcpc.data.source import Damaged, FileSource

MAX_HOURS, MAX_CHANNELS, RATES = 24, 64, range(1_000, 768_001)


class AudioFiles(FileSource):
    """Recordings, resampled to `sample_rate`. Set it before reading."""

    what = "audio"
    extensions = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf")
    unsupported = (".m4a", ".aac", ".wma", ".amr", ".webm", ".mp4")
    frame, dtype = (), np.dtype(np.float32)

    def __init__(self, path: str | os.PathLike) -> None:
        self.rates: list[int] = []
        super().__init__(path)
        self._frames = self.sizes
        self.resample(Counter(self.rates).most_common(1)[0][0])

    def resample(self, sample_rate: int) -> None:
        self.sample_rate = sample_rate
        self.sizes = np.maximum(self._frames * sample_rate // np.array(self.rates), 1)

    def measure(self, file: Path) -> list[int]:
        with _opened(file) as sound:
            rate, frames = sound.samplerate, sound.frames
            if rate not in RATES or sound.channels > MAX_CHANNELS:
                raise Damaged(
                    f"it has {sound.channels} channels at {rate} Hz; the limits are "
                    f"{MAX_CHANNELS} channels and {RATES[0]} to {RATES[-1]} Hz"
                )
            if frames >= 2**62 or _is_cut_short(sound.extra_info):
                raise Damaged("it is cut short, or does not state its length")
            if frames == 0:
                raise Damaged("it holds no samples")
            if frames > MAX_HOURS * 3600 * rate:
                raise Damaged(f"it is longer than {MAX_HOURS} hours; split it")
            # A cut file keeps a sound header, so try its end.
            _read(sound, max(frames - rate // 4, 0), rate // 4)
        self.rates.append(rate)
        return [frames]

    def read(self, index: int, start: int, length: int) -> np.ndarray:
        rate = self.rates[index]
        with _opened(self.paths[index]) as sound:
            count = -(-length * rate // self.sample_rate)
            wave = standardise(_read(sound, start * rate // self.sample_rate, count).mean(1))
        if rate != self.sample_rate:
            wave = soxr.resample(wave, rate, self.sample_rate)
        return standardise(wave[:length])


def standardise(wave: np.ndarray) -> np.ndarray:
    """Zero mean and unit variance, so that loudness is no cue. Silence stays silent."""
    if not len(wave):
        return np.zeros(wave.shape, np.float32)
    centred = wave - wave.mean(dtype=np.float64)
    return (centred / max(centred.std(), 1e-6)).astype(np.float32)


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[soundfile.SoundFile]:
    try:
        with soundfile.SoundFile(os.fsencode(file) if os.name == "posix" else file) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise Damaged(f"it cannot be decoded ({error.error_string.rstrip('.')})") from error
    except (TypeError, OSError) as error:
        raise Damaged(f"it cannot be opened ({error})") from error


def _read(sound: soundfile.SoundFile, start: int, count: int) -> np.ndarray:
    # An MP3 frame borrows bits from earlier ones, so the first frames after a seek are wrong.
    # Its stated length can be an estimate, too.
    is_mp3 = sound.format == "MP3"
    lead, slack = (min(start, 24 * 1152), sound.samplerate // 5) if is_mp3 else (0, 0)
    if not sound.seekable():  # Telephone codecs such as GSM can only be read from the start.
        for done in range(0, start, 2**16):
            sound.read(min(2**16, start - done), dtype="int16")
    elif start > lead:
        sound.seek(start - lead)
    samples = sound.read(lead + count, dtype="float64", always_2d=True)[lead:]
    if len(samples) + slack < min(count, sound.frames - start):
        raise Damaged("it is cut short")
    if not (abs(samples) < 1e30).all():
        raise Damaged("it holds NaN or infinite samples")
    return samples


def _is_cut_short(log: str) -> bool:
    """libsndfile reads what is left of a cut file, and only logs what is missing."""
    if "lacks an end-of-stream bit" in log and "Junk after the last page" in log:  # Ogg
        return True
    # WAV, AIFF and AU state the size of their samples; RF64 and W64, that of the file.
    sizes = re.search(r"(?:data|SSND|Data Size|Riff size|riff) *: (\d+) \(should be (\d+)\)", log)
    if sizes is None:
        return False
    stated, found = map(int, sizes.groups())
    # A recorder that streams states a size near 2³¹ or 2³² on purpose.
    return found + 2 < stated and stated % 2**31 < 0x7FFF0000 and stated != 2**31
