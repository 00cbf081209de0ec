"""Files and arrays get the same checks."""

import numpy as np
import pytest
import soundfile
from PIL import Image

from jaxcpc.data.arrays import Arrays
from jaxcpc.data.audio import AudioFiles
from jaxcpc.data.checks import check_pixels, check_signal
from jaxcpc.data.images import ImageFiles
from jaxcpc.data.source import DataWarning

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


@pytest.mark.parametrize("route", ["files", "arrays"])
@pytest.mark.parametrize(("dtype", "white"), [("uint8", 255), ("uint16", 65_535), ("float32", 1)])
def test_images_are_called_nearly_black_only_if_all_are(tmp_path, route, dtype, white):
    def source(*scales):
        images = [(RAMP * scale * white).astype(dtype) for scale in scales]
        for number, image in enumerate(images):
            Image.fromarray(image).save(tmp_path / f"{number}.tif")
        return ImageFiles(tmp_path) if route == "files" else Arrays(images, timed=False)

    with pytest.warns(DataWarning, match=r"is (5\.88|6\.25)% of white.*nearly black"):
        check_pixels(source(0.01, 1 / 16))
    check_pixels(source(0.01, 1 / 16, 0.5))


@pytest.mark.parametrize("route", ["files", "arrays"])
def test_recordings_are_called_blank_only_if_all_are(tmp_path, route):
    def source(*waves):
        for number, wave in enumerate(waves):
            soundfile.write(tmp_path / f"{number}.wav", wave, 8000)
        return AudioFiles(tmp_path) if route == "files" else Arrays(waves)

    silence = np.zeros(40_000)
    with pytest.warns(DataWarning, match="Every example is blank"):
        check_signal(source(silence, silence))
    check_signal(source(silence, np.r_[silence, 0.5]))
