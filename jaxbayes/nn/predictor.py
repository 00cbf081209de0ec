"""Running a network over many rows and many draws, in bounded memory."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxbayes.core.batches import padded, padded_ranges
from jaxbayes.core.compile import Program
from jaxbayes.core.trees import count_of, take
from jaxbayes.nn import inputs as reading
from jaxbayes.nn import targets, tracing
from jaxbayes.nn.coding import Coding, check_values, checked_forward
from jaxbayes.nn.distributions import Classes, Custom, Distribution, Normal
from jaxbayes.nn.inputs import working
from jaxbayes.nn.likelihoods import Likelihood
from jaxbayes.nn.network import Arrays, Network
from jaxbayes.nn.tracing import Forward


@dataclasses.dataclass(frozen=True)
class Predictor:
    """All that a prediction needs."""

    module: Any
    network: Network
    likelihood: Likelihood
    coding: Coding
    fixed: Arrays
    weights: np.ndarray  # (chains, draws, Bayesian weights)
    log_noise: np.ndarray  # (chains, draws, outputs)
    center: np.ndarray | None  # the weights around which the network is linearised, if it is
    fitted: Forward = dataclasses.field(init=False)
    _settings: tuple[Any, Any] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        settings = jax.enable_x64.value, jax.default_matmul_precision.value
        object.__setattr__(self, "_settings", settings)
        object.__setattr__(self, "fitted", self._present())

    def _present(self) -> Forward:
        x64, precision = self._settings
        with jax.enable_x64(x64), jax.default_matmul_precision(precision):
            return Forward.of(self.network, self.coding.convert(self.coding.example))

    def require_unchanged(self) -> None:
        """The draws mean nothing under another function."""
        if not self._present().computes_as(self.fitted):
            raise ValueError(
                f"{type(self.module).__name__} no longer computes the function that was fitted: "
                "a global, a closure or other state that it reads has changed. Restore that "
                "value, or fit again. To vary a setting between fits, store it on the module."
            )

    @property
    def pooled(self) -> tuple[np.ndarray, np.ndarray]:
        """The weights and the log noise, with one leading axis for all draws."""
        weights, log_noise = (a.reshape(-1, a.shape[-1]) for a in (self.weights, self.log_noise))
        return working(weights), working(log_noise)

    def read(self, x: Any) -> tuple[Forward, Any]:
        """The traced network for this `x`, and `x` as arrays."""
        self.require_unchanged()
        raw = self.coding.read(x)
        return checked_forward(self.network, self.coding.convert(reading.blank(raw))), raw

    def targets(self, x: Any, y: Any, mask: Any) -> tuple[np.ndarray, np.ndarray]:
        if self.likelihood.name == "custom" and self.likelihood.function is None:
            raise ValueError(
                "A file holds no code, so this posterior lacks its likelihood. Pass the function "
                "again: load(path, likelihood=function)."
            )
        forward, raw = self.read(x)
        block = reading.Block(raw, y, mask)
        return targets.read(self.likelihood, forward.output_shape, self.coding.classes, block)

    def batches(self, x: Any) -> Iterator[tuple[slice, Iterator[Any]]]:
        """For each batch of rows, its distributions in raw units, a group of draws at a time."""
        (forward, raw), (weights, log_noise) = self.read(x), self.pooled
        self.coding.check_precision(raw)
        # Our own architectures can check all rows at once, and then name a bad one by its number.
        if ours := hasattr(self.module, "_check_inputs"):
            check_values(self.module, self.network, raw)
        # Quantiles hold every draw of a batch at once.
        outputs = len(weights) * math.prod(forward.output_shape) * (not self.likelihood.has_classes)
        inputs = sum(math.prod(array.shape[1:]) for array in jax.tree.leaves(raw))
        size = tracing.rows_at_once(max(forward.widest(whole=True), outputs, inputs), count_of(raw))
        group = min(
            len(weights), tracing.rows_at_once(max(size * forward.widest(), weights.shape[1]), 64)
        )
        program = Program(_distributions, forward, self.likelihood)
        fixed, center = jax.device_put((self.fixed, self.center))

        def groups(features: Any, rows: slice) -> Iterator[Any]:
            for draws, real in padded((weights, log_noise), group):
                result = program(*draws, center, fixed, features)
                result = jax.tree.map(lambda a: np.asarray(a, np.float64), result)
                result = take(result, (slice(real), slice(rows.stop - rows.start)))
                yield self._in_raw_units(_finite(result, rows.start))

        staged = Program(Forward.features, forward) if forward.staged else None
        for index, real in padded_ranges(0, count_of(raw), size):
            batch = self.coding.convert(take(raw, index), index)
            if not ours:
                check_values(self.module, self.network, batch)
            rows = slice(index[0], index[0] + real)
            yield rows, groups(staged(fixed, batch) if staged else batch, rows)

    def _in_raw_units(self, draws: Distribution) -> Distribution:
        if isinstance(draws, Normal):
            units = self.coding.target_units
            return Normal(units.undo(draws.mean), draws.std * units.scale)
        if isinstance(draws, Custom) and draws.function is not None:
            return Custom(draws.outputs, jax.vmap(draws.function, (0, None)))
        return draws


def _finite(draws: Distribution, first_row: int) -> Distribution:
    values = sum(jax.tree.leaves(draws))
    bad = np.isnan(values) if isinstance(draws, Classes) else ~np.isfinite(values)
    if bad.any():
        raise FloatingPointError(
            f"The network's output for row {first_row + np.argwhere(bad)[0, 1]} of x is not "
            "finite. Look for an id outside an embedding table, or a huge value."
        )
    return draws


def _distributions(
    forward: Forward,
    likelihood: Likelihood,
    weights: jax.Array,
    log_noise: jax.Array,
    center: jax.Array | None,
    fixed: Arrays,
    features: Any,
) -> Distribution:
    def outputs(vector: jax.Array) -> jax.Array:
        return forward.outputs(forward.network.unflatten(vector), fixed, features)

    draw = tracing.around(outputs, center, forward.reverse_only)
    return forward.over_draws(lambda each, noise: likelihood(draw(each), noise), weights, log_noise)
