"""Recordings whose headers misstate their length, or that only FFmpeg reads."""

import io
import struct
import sys

import numpy as np
import pytest
import soundfile

from jaxcpc.data.audio import AudioFiles
from jaxcpc.data.source import DataWarning, Reading

av = pytest.importorskip("av")

RATE = 16_000
TIME = np.arange(10 * RATE) / RATE
SWEEP = 0.3 * np.sin(2 * np.pi * (200 * TIME + 100 * TIME**2))
"""Its pitch, 200 (1 + t) Hz, tells from where a piece was read."""
NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, RATE)


def saved(wave, kind, codec=None, **options):
    file = io.BytesIO()
    soundfile.write(file, wave, RATE, codec, format=kind, **options)
    return file.getvalue()


class Pipe(io.BytesIO):
    """An encoder cannot go back to write the length into this."""

    def seekable(self):
        return False


def encoded(wave, kind, codec, rate=RATE, file=io.BytesIO):
    with av.open(output := file(), "w", kind) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.float32(wave)[None], "flt", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return output.getvalue()


def without_xing(wave):
    content = saved(wave, "MP3", bitrate_mode="VARIABLE", compression_level=0.3)
    bitrate = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)[content[2] >> 4]
    size = 72_000 * bitrate // RATE + (content[2] >> 1 & 1)
    assert b"Xing" in content[:size]
    return content[size:]


def tag(size):
    """An ID3 tag with a picture."""
    length = bytes(size >> shift & 127 for shift in (21, 14, 7, 0))
    return b"ID3\3\0\0" + length + np.random.default_rng(1).bytes(size)


def patched(content, place, layout, value):
    return content[:place] + struct.pack(layout, value) + content[place + 4 :]


def joined(*arguments, write=saved):
    return write(SWEEP[: 5 * RATE], *arguments) + write(SWEEP[5 * RATE :], *arguments)


def read(tmp_path, name, content, **reading):
    (tmp_path / name).write_bytes(content)
    source = AudioFiles(tmp_path / name, Reading(**reading))
    source.resample(RATE)
    return source


def assert_holds_the_sweep(source):
    assert source.sizes[0] / RATE == pytest.approx(10, abs=0.2)
    for time in (1.2, 4.0, 6.0, 9.4):
        piece = source.read(0, int(time * RATE), RATE // 4)
        assert len(piece) == RATE // 4
        pitch = 4 * abs(np.fft.rfft(piece * np.hanning(len(piece)))).argmax()
        assert pitch / 200 - 1 == pytest.approx(time + 0.125, abs=0.2)


FILES = {
    "loud start.mp3": lambda: without_xing(np.r_[NOISE, SWEEP[RATE:]]),
    "quiet start.mp3": lambda: without_xing(np.r_[0 * NOISE, SWEEP[RATE:]]),
    "picture.mp3": lambda: tag(20_000) + encoded(SWEEP, "mp3", "libmp3lame", file=Pipe),
    "joined.mp3": lambda: joined("MP3"),
    "joined with pictures.mp3": lambda: joined(write=lambda x: tag(99_000) + saved(x, "MP3")),
    "two rates.mp3": lambda: (
        saved(SWEEP[: 5 * RATE], "MP3") + encoded(SWEEP[5 * RATE :], "mp3", "libmp3lame", 44_100)
    ),
    "latin tag.mp3": lambda: joined("MP3") + b"TAGZo\xeb".ljust(128, b"\0"),
    "joined.wav": lambda: joined("WAV", "PCM_24"),
    "joined.aiff": lambda: joined("AIFF"),
    "joined.flac": lambda: joined("FLAC"),
    "joined.ogg": lambda: joined("OGG"),
    "two codecs.ogg": lambda: (
        saved(SWEEP[: 5 * RATE], "OGG") + encoded(SWEEP[5 * RATE :], "ogg", "libopus", 48_000)
    ),
    "joined.m4a": lambda: joined("ipod", "aac", write=encoded),
    "streamed.flac": lambda: encoded(SWEEP, "flac", "flac", file=Pipe),
    "understated.flac": lambda: patched(saved(SWEEP, "FLAC"), 22, ">I", RATE),
    "a.m4a": lambda: encoded(SWEEP, "ipod", "aac", 44_100),
    "lossless.m4a": lambda: encoded(SWEEP, "ipod", "alac"),
    "a.aac": lambda: encoded(SWEEP, "adts", "aac"),
    "a.webm": lambda: encoded(SWEEP, "webm", "libopus", 48_000),
    "webm from a browser.wav": lambda: encoded(SWEEP, "webm", "libopus", 48_000, Pipe),
}


@pytest.mark.parametrize("name", FILES)
def test_a_whole_recording_is_read_whole_and_from_anywhere(tmp_path, name):
    source = read(tmp_path, name, FILES[name]())
    assert_holds_the_sweep(source)
    source.warn_of_damage()  # A warning would fail the test.


@pytest.mark.parametrize("name", ["a.m4a", "stereo.mp3"])
def test_the_index_of_a_long_file_finds_the_same_samples(tmp_path, monkeypatch, name):
    content = FILES[name]() if name in FILES else saved(np.c_[SWEEP, SWEEP / 2], "MP3")
    short = read(tmp_path, name, content)
    monkeypatch.setattr("jaxcpc.data.packets._LONG_MP4", 1)
    monkeypatch.setattr("jaxcpc.data.recordings._LONG_MP3", 1)
    long = read(tmp_path, name, content)
    for start in (0, 3333, 77_777, 155_000):
        np.testing.assert_allclose(long.read(0, start, 4000), short.read(0, start, 4000), atol=0.01)


@pytest.mark.parametrize("stated", [0, 2 * RATE])
def test_a_wav_whose_recorder_never_updated_the_header_is_read_whole(tmp_path, stated):
    content = patched(patched(saved(SWEEP, "WAV"), 4, "<I", stated + 36), 40, "<I", stated)
    source = read(tmp_path, "a.wav", content)
    assert_holds_the_sweep(source)
    with pytest.warns(DataWarning, match=r"a\.wav: 10\.0 s, not [01]\.0 s"):
        source.warn_of_damage()


@pytest.mark.parametrize("name", ["a.mp3", "a.webm", "a.caf"])
def test_half_a_file_that_states_its_length_is_named(tmp_path, name):
    content = FILES[name]() if name in FILES else saved(SWEEP, name[2:])
    with pytest.raises(ValueError, match=f"{name}: it is cut short"):
        read(tmp_path, name, content[: len(content) // 2])


def test_files_with_true_headers_need_no_pyav(tmp_path, monkeypatch):
    (tmp_path / "a.m4a").write_bytes(FILES["a.m4a"]())
    wav = saved(SWEEP, "WAV")
    files = {f"a.{kind}": saved(SWEEP, kind) for kind in ("flac", "ogg", "mp3", "aiff", "au")}
    files |= {"padded.wav": wav + bytes(5000), "streamed.wav": patched(wav, 40, "<i", -1)}
    files |= {"picture.wav": wav + b"id3 " + struct.pack("<I", 9010) + tag(9000)}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.setitem(sys.modules, "av", None)
    source = AudioFiles(tmp_path)
    assert source.names == sorted(files)
    assert (source.sizes == len(SWEEP)).all()
    assert "pip install av" in source.damaged["a.m4a"]


def test_a_playlist_is_not_followed(tmp_path):
    (tmp_path / "other.aac").write_bytes(FILES["a.aac"]())
    with pytest.raises(ValueError, match=r"a\.m4a: it cannot be decoded"):
        read(tmp_path, "a.m4a", f"ffconcat version 1.0\nfile {tmp_path}/other.aac\n".encode())


def test_the_limit_holds_for_the_true_length(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxcpc.data.recordings.MAX_HOURS", 8 / 3600)
    for name in ("joined.mp3", "joined.flac"):
        with pytest.raises(ValueError, match="longer than"):
            read(tmp_path, name, FILES[name]())


def test_an_old_run_keeps_the_stated_length_and_is_told(tmp_path):
    (tmp_path / "a.m4a").write_bytes(FILES["a.m4a"]())
    (tmp_path / "b.mp3").write_bytes(FILES["joined.mp3"]())
    source = AudioFiles(tmp_path, Reading(version=1))
    assert (source.names, source.sizes.tolist()) == (["b.mp3"], [5 * RATE])
    with pytest.warns(DataWarning) as caught:
        source.warn_of_damage()
    assert "b.mp3: 5.0 s are read" in str(caught[1].message)
