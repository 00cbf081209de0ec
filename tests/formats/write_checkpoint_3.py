"""Write the samples of the checkpoint format's version 3. Run it with JAX_NUM_CPU_DEVICES=4."""

import warnings
from pathlib import Path

from tests.formats import chains
from tests.formats.write_bayes import interrupted

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for step in 20, 100:
        with interrupted(
            folder := Path(__file__).with_name("checkpoint-3") / f"funnel_{step}", step
        ):
            chains.sample_funnel(folder)
        (folder / ".lock").unlink(missing_ok=True)
