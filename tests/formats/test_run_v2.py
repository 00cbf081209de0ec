"""A CPC run of format version 2 opens and goes on. `train(cpc_run_v2, 10)` wrote it on JAX 0.12."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxcpc

STORED = Path(__file__).with_name("cpc_run_v2")
TIME = np.arange(200)
FRAME = pd.DataFrame({"time": TIME, "saw": TIME % 12, "step": TIME // 6 % 2})


def train(folder, steps, seed=0):
    model = jaxcpc.SequenceCPC(2, "base", width=2, steps=2, rngs=nnx.Rngs(seed))
    options = {"steps": steps, "window": 32, "devices": jax.devices()[:1]}
    options |= {"learning_rate": 3e-3, "weight_decay": 0.0}
    return jaxcpc.train(jax.random.key(0), model, FRAME, checkpoint=folder, **options)


def test_the_run_opens():
    model = jaxcpc.load(STORED)  # This compares its outputs with the stored ones.
    assert (model.columns, model.encoder.stride) == (("saw", "step"), 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The loss is stuck")
def test_the_run_goes_on_with_its_own_model_only(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")
    with pytest.raises(ValueError, match="began with other weights"):
        train(folder, 20, seed=1)
    assert [row["step"] for row in train(folder, 20).history] == [10, 20]
