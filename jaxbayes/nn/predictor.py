"""Running a network over many rows and many draws, in bounded memory."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.batches import padded
from jaxbayes.core.compile import Program
from jaxbayes.nn import inputs as reading
from jaxbayes.nn import tracing
from jaxbayes.nn.likelihoods import Classes, Likelihood, Normal
from jaxbayes.nn.network import Arrays, Network
from jaxbayes.nn.task import Coding, checked_forward, classes, working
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
    _fitted: Forward = dataclasses.field(init=False)
    _settings: tuple[Any, Any] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        settings = jax.enable_x64.value, jax.default_matmul_precision.value
        object.__setattr__(self, "_settings", settings)
        object.__setattr__(self, "_fitted", self._present())

    def _present(self) -> Forward:
        coding, (x64, precision) = self.coding, self._settings
        with jax.enable_x64(x64), jax.default_matmul_precision(precision):
            inputs = reading.convert(coding.example, coding.input_units, coding.dtype)
            return Forward.of(self.network, inputs)

    def require_unchanged(self) -> None:
        """The draws mean nothing under another function."""
        if not self._present().computes_as(self._fitted):
            raise ValueError(
                f"{type(self.module).__name__} no longer computes the function that was fitted: "
                "a global, a closure or other state that it reads has changed. Restore that "
                "value, or fit again. To vary a setting between fits, store it on the module."
            )

    def read(self, x: Any) -> tuple[Forward, Any, Any]:
        """The traced network for this `x`, its inputs, and `x` as checked arrays."""
        self.require_unchanged()
        names, known = reading.column_names(x), self.coding.columns
        if names and known and names != known:
            if sorted(names) != sorted(known):
                raise ValueError(f"x has the columns {names}, but the fit had {known}.")
            x = x.iloc[:, [names.index(name) for name in known]] if hasattr(x, "iloc") else x[known]
        raw = reading.like(reading.read_inputs(x), self.coding.example)
        inputs = reading.convert(raw, self.coding.input_units, self.coding.dtype)
        return checked_forward(self.module, self.network, inputs), inputs, raw

    def targets(self, x: Any, y: Any, mask: Any) -> tuple[np.ndarray, np.ndarray]:
        forward, _, raw = self.read(x)
        shape = self.likelihood.target_shape(forward.output_shape)
        return reading.read_targets(y, mask, raw, shape, classes(self.likelihood, forward))

    def batches(self, x: Any) -> Iterator[tuple[slice, Iterator[Any]]]:
        """For each batch of rows, its distributions in raw units, a group of draws at a time."""
        forward, inputs, _ = self.read(x)
        weights, log_noise = (
            working(a.reshape(-1, a.shape[-1])) for a in (self.weights, self.log_noise)
        )
        # Quantiles hold every draw of a batch at once.
        outputs = len(weights) * math.prod(forward.output_shape) * (self.likelihood.noise != "none")
        width = max(forward.widest(whole=True), outputs)
        size = tracing.rows_at_once(width, len(jax.tree.leaves(inputs)[0]))
        group = min(
            len(weights), tracing.rows_at_once(max(size * forward.widest(), weights.shape[1]), 64)
        )
        program = Program(_distributions, forward, self.likelihood)
        fixed, center = jax.device_put((self.fixed, self.center))
        shift, scale = self.coding.target_units

        def groups(features: Any, rows: slice) -> Iterator[Any]:
            for draws, real in padded((weights, log_noise), group):
                result = program(*draws, center, fixed, features)
                parts = [np.asarray(a, np.float64)[:real, : rows.stop - rows.start] for a in result]
                bad = np.isnan(parts[0]) if len(parts) == 1 else ~np.isfinite(parts[0] + parts[1])
                if bad.any():
                    raise FloatingPointError(
                        f"The network's output for row {rows.start + np.argwhere(bad)[0, 1]} of x "
                        "is not finite. Look for an id outside an embedding table, or a huge value."
                    )
                if isinstance(result, Normal):
                    yield Normal(parts[0] * scale + shift, parts[1] * scale)
                else:
                    yield Classes(parts[0])

        staged = Program(Forward.features, forward) if forward.staged else None
        for index, (batch, real) in enumerate(padded(inputs, size)):
            if staged:
                batch = staged(fixed, batch)
            rows = slice(index * size, index * size + real)
            yield rows, groups(batch, rows)


def _distributions(
    forward: Forward,
    likelihood: Likelihood,
    weights: jax.Array,
    log_noise: jax.Array,
    center: jax.Array | None,
    fixed: Arrays,
    features: Any,
) -> Normal | Classes:
    def outputs(vector: jax.Array) -> jax.Array:
        return forward.outputs(forward.network.unflatten(vector), fixed, features)

    def draw(vector: jax.Array, log_noise: jax.Array) -> Normal | Classes:
        if center is None:
            return likelihood(outputs(vector), log_noise)
        return likelihood(jnp.add(*jax.jvp(outputs, (center,), (vector - center,))), log_noise)

    return jax.vmap(draw)(weights, log_noise)
