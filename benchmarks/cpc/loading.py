"""The share of training time spent waiting for files, with the presets whose steps are fastest.

python -m benchmarks run cpc_loading
"""

import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import soundfile
from PIL import Image

import jaxcpc
from benchmarks.cpc import common
from jaxcpc.training.inputs import model_for_files


def write_sound(path: Path, generator: np.random.Generator) -> None:
    soundfile.write(path.with_suffix(".flac"), generator.normal(0, 0.1, (3 * 44_100, 2)), 44_100)


def write_photo(path: Path, generator: np.random.Generator) -> None:
    coarse = Image.fromarray(generator.integers(0, 256, (60, 80, 3), np.uint8))
    coarse.resize((640, 480)).save(path.with_suffix(".jpg"), quality=90)


if __name__ == "__main__":
    steps = 20 if common.parser(__doc__).parse_args().quick else 150
    warnings.simplefilter("ignore", jaxcpc.TrainingWarning)  # The files are noise.
    common.header("files", "waiting, %")
    for title, kind, write in (
        ("44.1 kHz stereo FLAC", "audio", write_sound),
        ("640 × 480 JPEG", "image", write_photo),
    ):
        with tempfile.TemporaryDirectory() as folder:
            for index in range(64):
                write(Path(folder, str(index)), np.random.default_rng(index))
            model, files = model_for_files(kind, folder, "small", seed=0)
            run = jaxcpc.train(jax.random.key(0), model, files, steps=steps, validation=None)
        common.row(title, common.percent([run.waiting]))
