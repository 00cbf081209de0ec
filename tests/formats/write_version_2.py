"""Write the samples of format version 2. Run it with JAX_NUM_CPU_DEVICES=4, as the tests are."""

import warnings
from pathlib import Path

import numpy as np

from tests.formats import chains
from tests.formats.write_bayes import interrupted

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    root = Path(__file__).with_name("version-2")
    chains.FITS["other_kernels"].sample(draws=40).save(root / "other_kernels.jaxbayes")
    (call, step), folder = chains.CHECKPOINTS["nuts_in_sampling"], root / "nuts_in_sampling"
    with interrupted(folder, step):
        np.savez(folder.with_suffix(".npz"), **call.sample(chains.CHECKPOINT_DRAWS, folder).draws)
    (folder / ".lock").unlink(missing_ok=True)
