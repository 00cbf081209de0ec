"""A run of a NumPyro model. As a script, it writes the samples with a release's code."""

import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import jaxbayes as jb

Y = np.array([0.5, 1.5, 2.5])


def model(y):
    top = numpyro.sample("top", dist.Gamma(4.0))
    below = numpyro.sample("below", dist.Uniform(0, top))
    effects = numpyro.sample("effects", dist.ZeroSumNormal(1.0, (3,)))
    numpyro.sample("angle", dist.VonMises(0.0, 2.0))
    numpyro.sample("y", dist.Normal(numpyro.deterministic("mean", below + effects), 1), obs=y)


def sample(checkpoint, y=Y):
    converted = jb.from_numpyro(model, y)
    return jb.sample(jax.random.key(0), *converted, chains=2, draws=20, checkpoint=checkpoint)


if __name__ == "__main__":
    warnings.simplefilter("ignore", jb.SamplingWarning)
    sample(Path(sys.argv[1], "checkpoint")).save(Path(sys.argv[1], "fit.jaxbayes"))
