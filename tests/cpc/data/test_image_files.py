import struct
import zlib
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from jaxcpc.data.images import ImageFiles
from jaxcpc.data.source import Damaged, DataWarning, Reading

RAMP = (np.arange(24)[:, None] * 3 + np.arange(32)[None, :] * 5).astype(np.uint8)
KINDS = [(mode, "png") for mode in ("L", "LA", "P", "RGB", "RGBA", "I;16")]
KINDS += [("CMYK", "JPG"), ("L", "jpeg"), ("CMYK", "tif"), ("F", "tif"), ("RGB", "webp")]


def read(path, frame):
    source = ImageFiles(path)
    source.frame = frame
    return source.read(0, 0, 1).astype(float) * (1 if source.dtype == np.uint8 else 255)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(KINDS), st.integers(1, 3), st.sampled_from([1, 3]))
def test_any_mode_and_size_reads_as_the_same_picture(tmp_path_factory, kind, scale, channels):
    (mode, ending), pixels = kind, RAMP.repeat(scale, 0).repeat(scale, 1)
    deep = {"I;16": pixels.astype(np.uint16) * 257, "F": np.float32(pixels / 255)}
    image = Image.fromarray(deep[mode]) if mode in deep else Image.fromarray(pixels).convert(mode)
    file = tmp_path_factory.mktemp("images") / f"a.{ending}"
    image.save(file, quality=98) if ending != "tif" else image.save(file)
    result = read(file, (24, 32, channels))
    assert result.shape == (24, 32, channels)
    assert abs(result - RAMP[..., None]).max() <= 5


def test_exif_rotation_is_undone(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RAMP)).save(tmp_path / "a.jpg", exif=exif, quality=98)
    assert ImageFiles(tmp_path).frame == (24, 32, 1)
    assert abs(read(tmp_path, (24, 32, 1))[..., 0] - RAMP).max() <= 3


def test_what_is_transparent_reads_as_white_whatever_it_hides(tmp_path):
    Image.new("RGBA", (8, 8), (9, 99, 0, 0)).save(tmp_path / "a.png")
    assert (read(tmp_path, (8, 8, 3)) == 255).all()


def test_a_run_kept_among_its_images_is_not_data(tmp_path):
    (tmp_path / "run" / "checkpoints").mkdir(parents=True)
    (tmp_path / "run" / "run.json").touch()
    for name in ("a.png", "run/curves.png"):
        Image.fromarray(RAMP).save(tmp_path / name)
    assert ImageFiles(tmp_path).names == ["a.png"]


def test_damaged_and_huge_images_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxcpc.data.images.MAX_PIXELS", 1000)
    Image.new("L", (40, 40)).save(tmp_path / "huge.png")
    Image.fromarray(RAMP).save(tmp_path / "cut.bmp")
    (tmp_path / "cut.bmp").write_bytes((tmp_path / "cut.bmp").read_bytes()[:-200])
    (tmp_path / "page.jpg").write_text("<html>")
    source = ImageFiles(tmp_path)
    assert "more than 1,000 pixels" in source.damaged["huge.png"]
    assert "not an image" in source.damaged["page.jpg"]
    with pytest.raises(Damaged, match="cannot be decoded"):
        source.read(0, 0, 1)


def test_twelve_bits_in_sixteen_keep_every_level_beside_ordinary_images(tmp_path):
    pixels = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    Image.new("RGB", (64, 64), (51, 51, 51)).save(tmp_path / "b.png")
    source = ImageFiles(tmp_path)
    np.testing.assert_allclose(source.read(0, 0, 1)[..., 1] * 65_535, pixels, atol=0.01)
    np.testing.assert_allclose(source.read(1, 0, 1), 0.2)
    assert len(np.unique(ImageFiles(tmp_path, Reading(version=1)).read(0, 0, 1))) == 17


def test_floats_that_overshoot_white_a_little_are_not_darkened(tmp_path):
    Image.fromarray(np.float32(RAMP / RAMP.max() * 1.002)).save(tmp_path / "a.tif")
    assert ImageFiles(tmp_path).read(0, 0, 1).max() == 1


def write_deep_colour(path):
    """Pillow cannot write this."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + (row.repeat(3) * 16).astype(">u2").tobytes() for row in np.int32(RAMP))
    header = struct.pack(">IIBBBBB", 32, 24, 16, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))


@pytest.mark.parametrize(
    ("write", "loss"),
    [
        (Image.fromarray(np.tile(RAMP, 10)).save, "cropped away.*a.png: 90% is lost"),
        (Image.fromarray(np.dstack([RAMP * 0 + 255, RAMP])).save, "come out blank.*a.png"),
        (write_deep_colour, "16-bit colour.*a.png: 15 of 256"),
        (
            partial(
                Image.fromarray(RAMP).save, save_all=True, append_images=[Image.new("L", (32, 24))]
            ),
            "first frame.*a.png",
        ),
    ],
    ids=["panorama", "white on nothing", "deep colour", "animation"],
)
def test_what_preparation_loses_is_reported_once(tmp_path, write, loss):
    write(tmp_path / "a.png")
    Image.fromarray(RAMP).save(tmp_path / "b.png")
    Image.new("L", (32, 24)).save(tmp_path / "c.png")
    source = ImageFiles(tmp_path)
    source.frame = 24, 32, 3
    for index in range(3):
        source.read(index, 0, 1)
    with pytest.warns(DataWarning, match=f"(?s){loss}$") as caught:
        source.warn_of_damage()
    assert "1 of 3" in str(caught[0].message)
    source.warn_of_damage()
