import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from jaxcpc.data.images import ImageFiles
from jaxcpc.data.source import Damaged

RAMP = (np.arange(24)[:, None] * 3 + np.arange(32)[None, :] * 5).astype(np.uint8)
KINDS = [(mode, "png") for mode in ("L", "LA", "P", "RGB", "RGBA", "I;16")]
KINDS += [("CMYK", "JPG"), ("L", "jpeg"), ("CMYK", "tif"), ("F", "tif"), ("RGB", "webp")]


def read(path, frame):
    source = ImageFiles(path)
    source.frame = frame
    return source.read(0, 0, 1).astype(int)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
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
