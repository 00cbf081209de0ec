import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx

import jaxcpc
from jaxcpc.evaluation.export import export

safetensors = pytest.importorskip("safetensors.numpy")
pytest.importorskip("flatbuffers")

USER = """
import pathlib, sys, jax, numpy as np
folder = pathlib.Path(sys.argv[1])
program = jax.export.deserialize((folder / "model" / "features.jaxexport").read_bytes())
np.save(folder / "features.npy", program.call(np.load(folder / "batch.npy")))
assert not {"jaxcpc", "flax"} & set(sys.modules)
"""


def uniform(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def test_the_program_gives_the_features_in_a_process_without_us(tmp_path):
    model, batch = jaxcpc.SequenceCPC(2, stride=2, width=4, rngs=nnx.Rngs(0)), uniform(3, 21, 2)
    export(model, tmp_path / "model")
    np.save(tmp_path / "batch.npy", batch)
    subprocess.run([sys.executable, "-c", USER, tmp_path], check=True, cwd=tmp_path)
    expected = jaxcpc.embed(model, batch).features
    np.testing.assert_allclose(np.load(tmp_path / "features.npy"), expected, atol=1e-5)
    weights = safetensors.load_file(tmp_path / "model" / "weights.safetensors")
    np.testing.assert_array_equal(weights["context.recurrent"], model.context.recurrent[...])
    with pytest.raises(FileExistsError, match="holds other files"):
        export(model, tmp_path)


def with_min_gru(rngs):
    model = jaxcpc.SequenceCPC(2, "base", stride=4, width=4, rngs=rngs)
    model.context = jaxcpc.MinGRU(4, 8, rngs=rngs)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "batch"),
    [
        (with_min_gru, np.where(uniform(3, 50, 2) < 0.1, np.nan, uniform(3, 50, 2))),
        (partial(jaxcpc.SequenceCPC, 2, "base", stride=4), uniform(1, 7, 2)),
        (partial(jaxcpc.AudioCPC, "base"), 9 * uniform(3, 1000)),
        (partial(jaxcpc.AudioCPC, "v1"), uniform(1, 1000)),
        (partial(jaxcpc.ImageCPC, "tiny", image_shape=(8, 8)), uniform(3, 8, 8, 1)),
        (partial(jaxcpc.ImageCPC, image_shape=(20, 28, 3)), uniform(3, 20, 28, 3)),
        (partial(jaxcpc.TextCPC, 9), np.int32(9 * uniform(3, 4, 5))),
    ],
)
def test_every_kind_exports_what_embed_gives(build, batch, tmp_path):
    model = build(rngs=nnx.Rngs(0))
    export(model, tmp_path)
    program = jax.export.deserialize((tmp_path / "features.jaxexport").read_bytes())
    np.testing.assert_allclose(program.call(batch), jaxcpc.embed(model, batch).features, atol=1e-4)
