import os
import tracemalloc

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcpc.data.audio import AudioFiles, standardise
from jaxcpc.data.batches import Batches
from jaxcpc.data.source import Damaged, DataWarning

KINDS = [("wav", kind) for kind in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")]
KINDS += [("flac", "PCM_16"), ("flac", "PCM_24"), ("ogg", "VORBIS"), ("mp3", "MPEG_LAYER_III")]


def tone(rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(KINDS), st.sampled_from([8000, 22_050, 48_000]), st.integers(1, 2))
def test_any_format_rate_and_channel_count_reads_as_one_wave(
    tmp_path_factory, kind, rate, channels
):
    file = tmp_path_factory.mktemp("audio") / f"Ça va.{kind[0].upper()}"
    soundfile.write(file, np.tile(tone(rate)[:, None], channels), rate, kind[1])
    source = AudioFiles(file)
    source.resample(16_000)
    assert source.sizes[0] == 16_000
    wave = source.read(0, 8000, 4000)
    assert wave.std() == pytest.approx(1, abs=1e-3)
    assert np.corrcoef(wave, tone(16_000)[8000:12_000])[0, 1] > 0.99


def test_strays_are_ignored_and_each_damaged_file_is_named(tmp_path):
    (tmp_path / "b c").mkdir()
    (tmp_path / "b c" / "loop").symlink_to(tmp_path)
    waves = {
        "b c/é.WAV": tone(8000),
        "a.flac": tone(8000),
        "quiet.wav": np.zeros(9),
        "1.wav": [0.1],
    }
    for name, wave in waves.items():
        soundfile.write(tmp_path / name, wave, 8000)
    soundfile.write(tmp_path / "nan.wav", [0.0, np.nan], 8000, "FLOAT")
    soundfile.write(tmp_path / "none.wav", np.zeros(0), 8000)
    soundfile.write(tmp_path / "slow.wav", np.zeros(9), 5)
    (tmp_path / "cut.wav").write_bytes((tmp_path / "b c/é.WAV").read_bytes()[:5000])
    (tmp_path / "cut.flac").write_bytes((tmp_path / "a.flac").read_bytes()[:-900])
    (tmp_path / "gone.wav").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.wav")
    for name in (".DS_Store", "._a.wav", "notes.txt", "text.wav", "song.m4a", "\x1b[31m.ogg"):
        (tmp_path / name).write_text("not audio")
    source = AudioFiles(tmp_path)
    assert source.names == ["1.wav", "a.flac", "b c/é.WAV", "quiet.wav"]
    assert not source.read(0, 0, 1).any()
    assert not source.read(3, 0, 9).any()
    with pytest.warns(DataWarning, match="10 files were unreadable") as caught:
        source.warn_of_damage()
    for name in ("cut.wav", "cut.flac", "nan.wav", "song.m4a", "pipe.wav", r"\x1b[31m.ogg"):
        assert f"  {name}: " in str(caught[0].message)


@pytest.mark.parametrize(
    ("kind", "codec"),
    [("RF64", None), ("W64", None), ("AU", "G721_32"), ("WAV", "GSM610"), ("OGG", "OPUS")],
)
def test_a_whole_file_reads_from_anywhere_and_half_of_it_is_damaged(kind, codec, tmp_path):
    wave = np.random.default_rng(0).normal(0, 0.1, 80_000)
    soundfile.write(tmp_path / "whole.wav", wave, 8000, codec, format=kind)
    content = (tmp_path / "whole.wav").read_bytes()
    (tmp_path / "half.wav").write_bytes(content[: len(content) // 2])
    source = AudioFiles(tmp_path)
    assert source.names == ["whole.wav"]
    assert list(source.damaged) == ["half.wav"]
    decoded = soundfile.read(tmp_path / "whole.wav", 72_000)[0][70_000:]
    assert np.corrcoef(source.read(0, 70_000, 2000), decoded)[0, 1] > 0.99


def test_a_wav_that_lacks_two_samples_is_damaged(tmp_path):
    soundfile.write(tmp_path / "whole.wav", tone(8000), 8000)
    (tmp_path / "cut.wav").write_bytes((tmp_path / "whole.wav").read_bytes()[:-4])
    assert list(AudioFiles(tmp_path).damaged) == ["cut.wav"]


def test_damage_found_while_training_is_named_and_leaves_an_empty_row(tmp_path):
    wave = tone(8000)
    wave[100] = np.nan
    soundfile.write(tmp_path / "a.wav", wave, 8000, "FLOAT")
    soundfile.write(tmp_path / "b.wav", tone(8000), 8000)
    source = AudioFiles(tmp_path)
    with pytest.raises(Damaged, match="NaN"):
        source.read(0, 0, 8000)
    batch = Batches(source, np.arange(2), seed=0, size=2, window=8000).read(0, range(2))
    assert sorted(batch.lengths) == [0, 8000]
    assert list(source.damaged) == ["a.wav"]


def test_an_hour_long_file_is_never_held_whole(tmp_path):
    with soundfile.SoundFile(tmp_path / "long.wav", "w", 4000, 1, "PCM_U8") as file:
        minute = tone(4000, 60)
        for _ in range(60):
            file.write(minute)
    tracemalloc.start()
    batches = Batches(AudioFiles(tmp_path), np.arange(1), seed=0, size=8, window=4000)
    batch = batches.read(0, range(8))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (batch.lengths == 4000).all()
    assert batches.steps_per_epoch == 450
    assert peak < 2e6


def test_a_folder_without_audio_says_what_was_looked_for(tmp_path):
    with pytest.raises(ValueError, match=r"no readable audio.*\.flac"):
        AudioFiles(tmp_path)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        AudioFiles(tmp_path / "typo")


def test_channels_in_opposite_phase_do_not_cancel(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.c_[tone(8000), -tone(8000)], 8000)
    assert abs(np.corrcoef(AudioFiles(tmp_path).read(0, 0, 8000), tone(8000))[0, 1]) > 0.999


def test_a_wave_in_tiny_units_is_not_taken_for_silence():
    np.testing.assert_allclose(standardise(tone(8000) * 1e-9), 2 * tone(8000), atol=1e-6)
    assert not standardise(np.full(9, 0.1)).round(6).any()


def test_sound_that_resampling_removes_is_reported(tmp_path):
    call = np.sin(2 * np.pi * 40_000 * np.arange(96_000) / 192_000) / 2
    soundfile.write(tmp_path / "bat.wav", call, 192_000)
    soundfile.write(tmp_path / "hum.wav", tone(192_000, 0.5), 192_000)
    source = AudioFiles(tmp_path)
    source.resample(16_000)
    for index in range(2):
        source.read(index, 0, 8000)
    with pytest.warns(DataWarning, match=r"(?s)higher sample_rate.* 1 of 2:\n  bat\.wav: 100\.0%"):
        source.warn_of_damage()
