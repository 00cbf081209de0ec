"""A recording read through FFmpeg, which finds its length by going through all its packets."""

import bisect
import contextlib
import itertools
from array import array
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soxr

from jaxcpc.data.containers import Span
from jaxcpc.data.source import Damaged

# FFmpeg also knows playlists, which would open other files and addresses.
_FORMATS = "aac,aiff,asf,au,caf,flac,matroska,mov,mp3,ogg,w64,wav"
_LEAD, _MP3_LEAD = 0.2, 12 * 1152
"""Seconds, and samples, decoded before a piece, since a frame depends on those before it."""
_LONG_MP4 = 120
"""Seconds. Opening an MP4 takes time in proportion to its length."""
_Frames = Generator[tuple[float, int, np.ndarray], None, None]
"""Each frame's time, rate and samples. One that cannot be decoded has no channels."""


class Packets:
    """The first audio stream in a range of bytes. The scan gives up after `most` seconds.

    A piece is found by FFmpeg's own seeking, or by an index where that is inexact or slow.
    """

    def __init__(self, path: Path, start: int, stop: int, most: float) -> None:
        self._path, self._start, self._stop, self._format = path, start, stop, None
        self._times, self._places, entries, seconds = array("d"), array("q"), array("q"), 0.0
        with self._opened(start) as (container, stream):
            codec, kind = stream.codec_context, container.format.name
            self.rate, self.channels, self._setup = (
                codec.sample_rate,
                codec.channels,
                codec.extradata,
            )
            self._origin, self._unit = stream.start_time or 0, float(stream.time_base)
            # MP3 and AAC files are bare frames with no times, so only an index can find one again.
            self._format = kind if kind in ("mp3", "aac") else None
            is_mp4 = "mp4" in kind and codec.name == "aac"
            for packet in (x for x in self._demux(container, stream) if x.pts is not None):
                if (time := (packet.pts - self._origin) * self._unit) < seconds - 1:
                    raise Damaged("its clock runs backwards, as in joined files; convert it")
                if self._format and time >= len(self._times) and packet.pos:
                    self._times.append(time)
                    self._places.append(start + packet.pos)
                elif is_mp4 and time >= 0:
                    entries.extend((packet.pts - self._origin, packet.pos, packet.size))
                if (seconds := time + (packet.duration or 0) * self._unit) > most:
                    break
            self.frames = round(seconds * self.rate)
            stated = (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0.0
            self.stated = 0.0 if self._format else (stream.duration or 0) * self._unit or stated
            """The seconds that the header claims, or 0 where they would be a guess."""
            self.has_xing_frame = self._format == "mp3" and self._origin > 0
        columns = np.reshape(entries, (-1, 3)).T if entries and seconds > _LONG_MP4 else ()
        self._table = [column.astype(np.min_scalar_type(column.max())) for column in columns]

    def read(self, start: int, count: int) -> np.ndarray:
        """Samples of shape (at most `count`, channels)."""
        begin, end = start / self.rate, min(start + count, self.frames) / self.rate
        early = begin - (_MP3_LEAD / self.rate if self._format == "mp3" else _LEAD)
        pieces: list[tuple[int, np.ndarray]] = []
        first, lost = None, 0.0
        find = self._by_table if self._table and early > 0 else self._by_seeking
        with contextlib.closing(find(early)) as frames:
            for time, rate, samples in frames:
                first = time if first is None else first
                if samples.shape[1] == 0:  # A few such frames are the seam between joined files.
                    lost += len(samples) / rate * (time >= begin)
                if samples.shape[1] != self.channels:
                    mixed = samples.sum(1, keepdims=True) / max(samples.shape[1], 1)
                    samples = mixed.repeat(self.channels, 1)
                pieces.append((rate, samples))
                if time + len(samples) / rate > end + 0.002:
                    break
        if first is None or first > begin + 0.2 or lost > 0.2:
            raise Damaged(f"it cannot be decoded at {begin:.1f} s")
        runs = itertools.groupby(pieces, lambda piece: piece[0])  # Joined files may differ in rate.
        joined = [(rate, np.concatenate([x for _, x in run], dtype=float)) for rate, run in runs]
        wave = [x if rate == self.rate else soxr.resample(x, rate, self.rate) for rate, x in joined]
        return np.concatenate(wave)[max(start - round(first * self.rate), 0) :][:count]

    def _by_seeking(self, early: float) -> _Frames:
        mark = bisect.bisect(self._times, early) - 1
        place, time = (self._places[mark], self._times[mark]) if mark > 0 else (self._start, 0.0)
        with self._opened(place) as (container, stream):
            offset = time - (stream.start_time or 0) * self._unit
            pts = int((early - offset) / self._unit)
            # FFmpeg fails to seek into a FLAC file's last frame, so step back from there.
            for back in (0, min(3, early), early) if early > 0 and not self._format else ():
                with contextlib.suppress(PermissionError):
                    container.seek(pts - int(back / self._unit), stream=stream)
                    break
            for packet in self._demux(container, stream):
                if early <= 0 or packet.pts is None or packet.pts + (packet.duration or 0) >= pts:
                    yield from self._decode(stream.codec_context, packet, offset)

    def _by_table(self, early: float) -> _Frames:
        import av

        codec, (times, places, sizes) = av.CodecContext.create("aac", "r"), self._table
        codec.extradata = self._setup
        try:
            with Span(self._path, self._start, self._stop) as span:
                for n in range(max(bisect.bisect(times, early / self._unit) - 1, 0), len(times)):
                    packet = av.Packet(span.peek(int(places[n]), int(sizes[n])))
                    packet.pts, packet.duration = int(times[n]), int(times[1] - times[0])
                    yield from self._decode(codec, packet, 0.0)
        except OSError as error:
            raise Damaged(f"it cannot be opened ({error.strerror})") from error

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

    def _decode(self, codec: Any, packet: Any, offset: float) -> _Frames:
        import av

        try:
            frames = codec.decode(packet)
        except av.FFmpegError:
            length = round((packet.duration or 0) * self._unit * self.rate)
            yield offset + (packet.pts or 0) * self._unit, self.rate, np.zeros((length, 0))
            return
        for frame in frames:
            values = frame.to_ndarray()
            if values.dtype.kind != "f":
                limits = np.iinfo(values.dtype)
                values = (values - float(limits.min)) * 2 / 2.0**limits.bits - 1
            samples = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
            yield offset + (frame.pts or 0) * self._unit, frame.sample_rate, samples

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
