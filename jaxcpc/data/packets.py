"""A recording read through FFmpeg, which finds its length by going through all its packets."""

import bisect
import contextlib
import itertools
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soxr

from jaxcpc.data.containers import Span
from jaxcpc.data.source import Damaged

# FFmpeg also knows playlists, which would open other files and addresses.
_FORMATS = "aac,aiff,asf,au,caf,flac,matroska,mov,mp3,ogg,w64,wav"
_LEAD = 1.0
"""Seconds decoded and dropped before a piece, since a frame depends on those before it."""


class Packets:
    """The first audio stream in a range of bytes. The scan gives up after `most` seconds."""

    def __init__(self, path: Path, start: int, stop: int, most: float) -> None:
        self._path, self._start, self._stop, self._format = path, start, stop, None
        self._times, self._places, seconds = array("d"), array("q"), 0.0
        with self._opened(start) as (container, stream):
            self.rate, self.channels = (
                stream.codec_context.sample_rate,
                stream.codec_context.channels,
            )
            self._origin, unit = stream.start_time or 0, float(stream.time_base)
            # MP3 and AAC are bare frames with no times, so only an index can find one again.
            if container.format.name in ("mp3", "aac"):
                self._format = container.format.name
            for packet in self._demux(container, stream):
                if packet.pts is None:
                    continue
                time = (packet.pts - self._origin) * unit
                if time < seconds - 1:
                    raise Damaged("its clock runs backwards, as in joined files; convert it")
                if self._format and time >= len(self._times) and packet.pos:
                    self._times.append(time)
                    self._places.append(start + packet.pos)
                if (seconds := time + (packet.duration or 0) * unit) > most:
                    break
            self.frames = round(seconds * self.rate)
            stated = (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0.0
            self.stated = 0.0 if self._format else (stream.duration or 0) * unit or stated
            """The seconds that the header claims, or 0 where they would be a guess."""
            self.has_xing_frame = self._format == "mp3" and self._origin > 0

    def read(self, start: int, count: int) -> np.ndarray:
        """Samples of shape (at most `count`, channels)."""
        begin, end = start / self.rate, min(start + count, self.frames) / self.rate
        mark = bisect.bisect(self._times, begin - _LEAD) - 1
        place, time = (self._places[mark], self._times[mark]) if mark > 0 else (self._start, 0.0)
        with self._opened(place) as (container, stream):
            origin, unit = stream.start_time or 0, float(stream.time_base)
            if not self._format and begin > 2 * _LEAD:
                container.seek(origin + int((begin - _LEAD) / unit), stream=stream)
            pieces: list[tuple[int, np.ndarray]] = []
            first, lost = None, 0.0
            for pts, rate, samples in self._decode(container, stream):
                now = time + (pts - origin) * unit
                first = now if first is None else first
                if samples.shape[1] == 0:  # Two such frames are the seam between joined files.
                    lost += len(samples) / rate * (now >= begin)
                if samples.shape[1] != self.channels:
                    mixed = samples.sum(1, keepdims=True) / max(samples.shape[1], 1)
                    samples = mixed.repeat(self.channels, 1)
                pieces.append((rate, samples))
                if now + len(samples) / rate > end + 0.002:
                    break
        if first is None or first > begin + 0.2 or lost > 0.2:
            raise Damaged(f"it cannot be decoded at {begin:.1f} s")
        runs = itertools.groupby(pieces, lambda piece: piece[0])  # Joined files may differ in rate.
        joined = [(rate, np.concatenate([x for _, x in run])) for rate, run in runs]
        wave = [x if rate == self.rate else soxr.resample(x, rate, self.rate) for rate, x in joined]
        return np.concatenate(wave)[max(start - round(first * self.rate), 0) :][:count]

    def _demux(self, container: Any, stream: Any) -> Iterator[Any]:
        """The packets, without those that FFmpeg makes of a tag's picture among bare frames."""
        skipped = 0
        for packet in container.demux(stream):
            if self._format and packet.size and bytes(memoryview(packet)[:2]) < b"\xff\xe0":
                skipped += packet.duration or 0
                continue
            if skipped and packet.pts is not None:
                packet.pts -= skipped
            yield packet

    def _decode(self, container: Any, stream: Any) -> Iterator[tuple[int, int, np.ndarray]]:
        """Each frame's time, rate and samples. One that cannot be decoded has no channels."""
        import av

        for packet in self._demux(container, stream):
            try:
                frames = packet.decode()
            except av.FFmpegError:
                length = round((packet.duration or 0) * stream.time_base * self.rate)
                yield packet.pts or 0, self.rate, np.zeros((length, 0))
                continue
            for frame in frames:
                samples = frame.to_ndarray()
                if samples.dtype.kind != "f":
                    limits = np.iinfo(samples.dtype)
                    samples = (samples - float(limits.min)) * 2 / 2.0**limits.bits - 1
                samples = (
                    samples.T if frame.format.is_planar else samples.reshape(frame.samples, -1)
                )
                yield frame.pts or 0, frame.sample_rate, samples.astype(np.float64)

    @contextlib.contextmanager
    def _opened(self, place: int) -> Iterator[tuple[Any, Any]]:
        try:
            import av
        except ImportError as error:
            raise Damaged("only PyAV could read it; run `pip install av`") from error
        # Before version 19, PyAV fails on tags that are not UTF-8.
        lenient: Any = {"metadata_errors": "ignore"} if int(av.__version__[:2]) < 19 else {}
        options = {"format_whitelist": _FORMATS}
        try:
            with Span(self._path, place, self._stop) as span:
                if span.read(4) == b"RIFF":
                    options["ignore_length"] = "1"
                span.seek(0)
                with av.open(span, "r", self._format, None, options, **lenient) as container:
                    stream = next(iter(container.streams.audio), None)
                    if not (stream and stream.codec_context and stream.codec_context.sample_rate):
                        raise Damaged("it holds no audio that can be decoded")
                    yield container, stream
        except (av.FFmpegError, OSError) as error:
            raise Damaged(f"it cannot be decoded ({error.strerror})") from error
