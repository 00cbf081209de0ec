"""Write the sample of the fit format's version 3. Run it with JAX_NUM_CPU_DEVICES=4."""

import warnings
from pathlib import Path

from jaxbayes.results.fit import Restart
from tests.formats import chains

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    fit = chains.Call().sample(40, derived=chains.half_the_rate, **chains.LABELS)
    fit.restarts, fit.reparameterization = [Restart(25, 1, 3, 40.5)], "Set for the sample."
    fit.save(Path(__file__).with_name("fit-3.jaxbayes"))
