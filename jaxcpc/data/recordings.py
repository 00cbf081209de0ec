"""An audio file at its true length. A header's length is only a claim.

libsndfile is fast and trusts the header, so it serves wherever the claim uses up the file's bytes.
Otherwise the file is split where others were joined to it, and FFmpeg measures what is in doubt.

The index of an M4A or MP4 takes about 1.5 MB of memory for each hour. The MP3 decoder may print
`part2_3_length too large` or `Xing stream size off`, which are harmless.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
import soundfile

from jaxcpc.data import containers
from jaxcpc.data.containers import Span
from jaxcpc.data.packets import Packets
from jaxcpc.data.source import Damaged

MAX_HOURS, MAX_CHANNELS, RATES = 24, 64, range(1_000, 768_001)
_SLACK = 0.2
"""Seconds by which two honest measures of a compressed recording may differ."""
_UNKNOWN = 2**62
"""libsndfile gives at least this many frames where a file states no length."""
_LONG_MP3 = 60
"""Seconds. libsndfile seeks in an MP3 by going through it from the start."""
_UNREAD = "Some recordings go on beyond what is read of them. Convert them again, to WAV or FLAC."
_UNSTATED = "Some WAV files go on beyond their stated length, and all of that is read as sound."


class Sound:
    """A range of a file's bytes, as libsndfile reads it."""

    def __init__(self, path: Path, start: int, stop: int, is_whole: bool) -> None:
        self._path, self._range = path, None if is_whole else (start, stop)
        with self._opened() as sound:
            self.rate, self.channels, self.frames = sound.samplerate, sound.channels, sound.frames
            self.is_mp3 = sound.format == "MP3"

    def read(self, start: int, count: int, span: Span | None = None) -> np.ndarray:
        """Samples of shape (at most `count`, channels). A given `span` shows where they end."""
        # An MP3 frame borrows bits from earlier ones, so the first frames after a seek are wrong.
        # Its stated length can be an estimate, too.
        lead, slack = (min(start, 24 * 1152), int(_SLACK * self.rate)) if self.is_mp3 else (0, 0)
        with self._opened(span) as sound:
            if (
                not sound.seekable()
            ):  # Telephone codecs such as GSM can only be read from the start.
                for done in range(0, start, 2**16):
                    sound.read(min(2**16, start - done), dtype="int16")
            elif start > lead:
                sound.seek(start - lead)
            samples = sound.read(lead + count, dtype="float64", always_2d=True)[lead:]
        if len(samples) + slack < min(count, self.frames - start):
            raise Damaged("it is cut short")
        return samples

    @contextlib.contextmanager
    def _opened(self, span: Span | None = None) -> Iterator[soundfile.SoundFile]:
        try:
            with contextlib.ExitStack() as stack:
                if span is None and self._range:
                    span = stack.enter_context(Span(self._path, *self._range))
                name = os.fsencode(self._path) if os.name == "posix" else self._path
                yield stack.enter_context(soundfile.SoundFile(span or name))
        except soundfile.LibsndfileError as error:
            raise Damaged(f"it cannot be decoded ({error.error_string.rstrip('.')})") from error
        except (TypeError, OSError) as error:
            raise Damaged(f"it cannot be opened ({error})") from error


Part = TypeVar("Part", Sound, Packets)


def open_recording(
    path: Path, version: int, note: Callable[[str, str], None]
) -> list[Sound | Packets]:
    """The file's parts, in order. `version` is that of `Reading`. May raise `Damaged`."""
    try:
        ranges = containers.joined_parts(path)
        if version == 1:
            return [_as_stated(path, len(ranges) > 1, note)]
        parts = [_part(path, *each, len(ranges) == 1, note) for each in ranges]
    except OSError as error:
        raise Damaged(f"it cannot be opened ({error.strerror})") from error
    _check_length(sum(part.frames / part.rate for part in parts))
    return parts


def finite(samples: np.ndarray) -> np.ndarray:
    if not (abs(samples) < 1e30).all():
        raise Damaged("it holds NaN or infinite samples")
    return samples


def _part(
    path: Path, start: int, stop: int, is_whole: bool, note: Callable[[str, str], None]
) -> Sound | Packets:
    sound, has_more = None, False
    with Span(path, start, stop) as span:
        if containers.is_cut_short(span):
            raise Damaged("it is cut short")
        states_size = containers.stated_end(span) is not None
        try:
            sound = Sound(path, start, stop, is_whole)
            is_quick = not sound.is_mp3 or sound.frames <= _LONG_MP3 * sound.rate
            if is_quick and not (has_more := _has_more(sound, span)):
                return _within_limits(sound)
        except Damaged:
            if sound and states_size:  # Its length is not in doubt.
                raise

    packets = _within_limits(Packets(path, start, stop, MAX_HOURS * 3600))
    seconds, claim = packets.frames / packets.rate, sound.frames / sound.rate if sound else 0.0
    if (stated := claim if packets.has_xing_frame else packets.stated) > seconds + _SLACK:
        raise Damaged(f"it is cut short, at {seconds:.1f} of {stated:.1f} s")
    if (
        sound
        and not (has_more or sound.is_mp3)
        and seconds <= claim + _SLACK < _UNKNOWN / sound.rate
    ):
        raise Damaged("it is cut short, or damaged near its end")
    if sound and has_more and seconds <= claim + (0 if states_size else _SLACK):
        if states_size:
            note(_UNREAD, f"{claim:.1f} s are read")
        return _within_limits(sound)
    if has_more and states_size:
        note(_UNSTATED, f"{seconds:.1f} s, not {claim:.1f} s")
    finite(packets.read(max(packets.frames - packets.rate // 4, 0), packets.rate // 4))
    return packets


def _as_stated(path: Path, is_joined: bool, note: Callable[[str, str], None]) -> Sound:
    with Span(path, 0, path.stat().st_size) as span:
        sound = Sound(path, 0, span.size, is_whole=True)
        if sound.frames >= _UNKNOWN or containers.is_cut_short(span):
            raise Damaged("it is cut short, or does not state its length")
        if _has_more(_within_limits(sound), span) or is_joined:
            note(_UNREAD, f"{sound.frames / sound.rate:.1f} s are read")
    return sound


def _has_more(sound: Sound, span: Span) -> bool:
    """Whether bytes are left after the stated length. Raises `Damaged` if that is not reached."""
    end = containers.stated_end(span)
    span.seek(0)
    last = max(sound.frames - sound.rate // 4, 0)
    finite(sound.read(last, sound.rate // 4, None if end else span))
    return containers.holds_more(span, end) if end else span.size - span.tell() > 256


def _within_limits(part: Part) -> Part:
    if part.rate not in RATES or part.channels > MAX_CHANNELS:
        raise Damaged(
            f"it has {part.channels} channels at {part.rate} Hz; the limits are "
            f"{MAX_CHANNELS} channels and {RATES[0]} to {RATES[-1]} Hz"
        )
    if part.frames == 0:
        raise Damaged("it holds no samples")
    _check_length(part.frames / part.rate)
    return part


def _check_length(seconds: float) -> None:
    if seconds > MAX_HOURS * 3600:
        raise Damaged(f"it is longer than {MAX_HOURS} hours; split it")
