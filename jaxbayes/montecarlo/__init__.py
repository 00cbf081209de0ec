"""Monte Carlo without chains: averages, rejection, importance, SMC, and tests of samplers."""

from jaxbayes.montecarlo.averages import expectation, monte_carlo
from jaxbayes.montecarlo.calibration import check_kernel, check_model
from jaxbayes.montecarlo.independent import importance, rejection, resample
from jaxbayes.montecarlo.tempering import smc

__all__ = [
    "check_kernel",
    "check_model",
    "expectation",
    "importance",
    "monte_carlo",
    "rejection",
    "resample",
    "smc",
]
