"""What an audio file's bytes say about where it ends. Decoders do not report this.

They read what is left of a cut file, and stop after the first of several joined ones.
"""

import io
import itertools
import mmap
import re
import struct
from pathlib import Path
from typing import Any

_SIGNATURES = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"RIFF....WAVE", rb"RF64....WAVE", rb"FORM....AIF", rb"\.snd\0\0\0", rb"caff\0\x01\0\0",
        rb"fLaC.\0\0\x22", rb"OggS\0\x02\0{8}", rb"\0\0\0.ftyp", rb"\x1aE\xdf\xa3.{1,8}B\x86",
    )
]  # fmt: skip
_CHUNKS = {
    b"RIFF": (12, "<4sI"),
    b"RIFX": (12, ">4sI"),
    b"FORM": (12, ">4sI"),
    b"caff": (8, ">4sq"),
}
"""Where a format's first chunk starts, and the layout of a chunk's name and size."""


class Span(io.RawIOBase):
    """Bytes `start` to `stop` of a file, as a file of their own."""

    def __init__(self, path: Path, start: int, stop: int) -> None:
        self._file, self._start, self.size = path.open("rb"), start, stop - start
        self.seek(0)

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: max(self.size - self.tell(), 0)])

    def seek(self, offset: int, whence: int = 0) -> int:
        place = offset + (0, self.tell(), self.size)[whence]
        return self._file.seek(self._start + min(max(place, 0), self.size)) - self._start

    def tell(self) -> int:
        return self._file.tell() - self._start

    def peek(self, offset: int, count: int) -> bytes:
        self.seek(offset)
        return self.read(count) or b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()


def joined_parts(path: Path) -> list[tuple[int, int]]:
    """Ranges of bytes, split wherever the signature that opens the file recurs."""
    with Span(path, 0, path.stat().st_size) as span:
        starts, after = [0], min(stated_end(span) or 0, span.size)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for signature in (each for each in _SIGNATURES if each.match(data)):
            for start in [found.start() for found in signature.finditer(data, after)]:
                if start > starts[-1] + 256:  # An Ogg file opens all its streams in a row.
                    starts.append(start)
    return list(itertools.pairwise([*starts, span.size]))


def stated_end(span: Span) -> int | None:
    """Where the samples of a WAV, AIFF, AU or CAF file end, if its header says."""
    head = span.peek(0, 40).ljust(40)
    if head.startswith(b"RF64"):  # This and Wave64 state the size of the whole file.
        return 8 + int.from_bytes(head[20:28], "little")
    if head.startswith(b"riff"):
        return int.from_bytes(head[16:24], "little")
    if head.startswith(b".snd"):
        place, size = struct.unpack_from(">II", head, 4)
    elif head[:4] in _CHUNKS:
        (place, layout), name, size = _CHUNKS[head[:4]], b"", 0
        width = struct.calcsize(layout)
        for _ in range(1000):
            place += size + (size % 2 if width == 8 else 0)
            if size < 0 or len(chunk := span.peek(place, width)) < width:
                return None
            (name, size), place = struct.unpack(layout, chunk), place + width
            if name in (b"data", b"SSND"):
                break
    else:
        return None
    # A recorder that streams states −1, or a size near 2³¹ or 2³², on purpose.
    return None if size % 2**31 >= 0x7FFF0000 or size == 2**31 else place + size


def is_cut_short(span: Span) -> bool:
    if span.peek(0, 4) == b"OggS":  # It states no length, but each page states its own.
        tail = span.peek(span.size - 2**16, 2**16)
        page = tail[tail.rfind(b"OggS\0") :]
        if len(page) < 27:
            return page.startswith(b"OggS")
        return len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    return (stated_end(span) or 0) > span.size + 2


def holds_more(span: Span, place: int) -> bool:
    """Whether the bytes from `place` on are more than a tag, a chunk of metadata or padding."""
    rest, left = span.peek(place, 2**16), span.size - place
    chunk = re.match(rb"\0?[A-Za-z_][ -~]{3}(....)", rest, re.DOTALL)
    if chunk and min(int.from_bytes(chunk[1], "big"), int.from_bytes(chunk[1], "little")) < left:
        return False
    is_padding = not (rest + span.peek(span.size - min(left, 2**16), 2**16)).strip(b"\0")
    return left > 1024 and not is_padding and not re.match(rb"\0?(ID3|APETAGEX)", rest)
