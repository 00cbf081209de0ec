"""How raw inputs and targets relate to the network's, and how that is decided."""

import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core.batches import BATCH_VALUES
from jaxbayes.nn import inputs as reading
from jaxbayes.nn import network
from jaxbayes.nn.inputs import Units, working
from jaxbayes.nn.tracing import Forward
from jaxbayes.target.checks import check_inputs
from jaxbayes.target.precision import check_narrowing


class Coding(NamedTuple):
    example: Any  # the inputs, with no rows
    input_units: list[Units | None]
    target_units: Units
    columns: list[str] | None
    dtype: str
    flat_targets: bool  # one target a row or step, so predictions have no axis for it
    classes: list[Any] | None = None  # each output's label, unless that is its number

    def read(self, x: Any) -> Any:
        """`x` as arrays in the form that was fitted, still in raw units."""
        names, known = reading.column_names(x), self.columns
        if names and known and names != known:
            if sorted(names) != sorted(known):
                raise ValueError(f"x has the columns {names}, but the fit had {known}.")
            x = x.iloc[:, [names.index(name) for name in known]] if hasattr(x, "iloc") else x[known]
        return reading.like(reading.read_inputs(x), self.example)

    def convert(self, raw: Any, index: Any = None) -> Any:
        """Inputs as the network takes them, from NumPy or JAX arrays in the fitted form."""
        return reading.convert(raw, self.input_units, self.dtype, index)

    def check_precision(self, raw: Any) -> None:
        """Warn of a column that is not standardised, and whose differences float32 erases."""
        for array, unit in zip(jax.tree.leaves(raw), self.input_units, strict=True):
            if unit is not None and unit.is_identity and array.itemsize >= 4:
                first = array[: 1 + BATCH_VALUES // 16 // array[0].size]
                check_narrowing(first if first.dtype.kind == "f" else first.astype(float), "x")


def checked_forward(net: network.Network, inputs: Any) -> Forward:
    """Trace the network on these inputs, and say plainly if it cannot take them."""
    try:
        return Forward.of(net, inputs)
    except TypeError as error:
        shapes = jax.tree.map(lambda a: f"{a.dtype}{['rows', *a.shape[1:]]}", inputs)
        raise ValueError(
            f"The module cannot take x, which is {shapes}. Check its input width. It said: {error}"
        ) from error


def check_values(module: Any, net: network.Network, inputs: Any) -> None:
    """Refuse inputs that index a table out of its range. Our own architectures check theirs."""
    if hasattr(module, "_check_inputs"):
        network.call(module._check_inputs, inputs)
        return
    names = [leaf.name for leaf in net.leaves]

    def outputs(state: dict[str, Any], data: dict[str, Any]) -> Any:
        return net(*net.separate([state[name] for name in names]), data["x"])

    check_inputs(outputs, dict(zip(names, net.arrays(module), strict=True)), {"x": inputs})


def _accepts(net: network.Network, inputs: Any) -> bool:
    try:
        with warnings.catch_warnings(action="error"):
            Forward.of(net, inputs)
    except (TypeError, ValueError, IndexError, Warning):
        return False
    return True


def as_columns(net: network.Network, raw: Any, dtype: str) -> Any:
    """A vector is one feature for each row, unless the module wants a vector."""
    if isinstance(raw, np.ndarray) and raw.ndim == 1:
        return raw[:, None] if _accepts(net, raw[:1, None].astype(dtype)) else raw
    return raw


def raw_units(net: network.Network, raw: Any, dtype: str) -> list[Units | None]:
    """Units that change nothing for measurements, and None for ids."""
    arrays = jax.tree.leaves(raw)
    # Whole numbers are measurements if the module takes fractions, and ids if it does not.
    if len(arrays) == 1 and arrays[0].dtype.kind != "f":
        as_floats = jax.tree.map(lambda a: working(a[:1].astype(dtype)), raw)
        return [Units.identity() if _accepts(net, as_floats) else None]
    return [Units.identity() if array.dtype.kind == "f" else None for array in arrays]


def standard_units(raw: Any, units: list[Units | None]) -> list[Units | None]:
    """`units`, but with zero mean and unit variance for each measurement that is not a mask."""

    def standard(array: np.ndarray) -> Units:
        mask, axes = reading.padding_mask(raw, array.shape[:2]), (1,) * (array.ndim - 2)
        if mask is not None and not axes:  # one series: its steps share their units
            return Units.of(array[mask > 0])
        return Units.of(array, None if mask is None else mask.reshape(mask.shape + axes))

    return [
        unit if unit is None or reading.is_mask(array, raw) else standard(array)
        for array, unit in zip(jax.tree.leaves(raw), units, strict=True)
    ]


def unexplained(outputs: np.ndarray, targets: Any, counts: Any, spread: Units) -> float:
    """The share of the raw targets' variance that these outputs, of the first rows, leave."""
    targets, counts = targets[: len(outputs)], counts[: len(outputs)]
    means = outputs.reshape(*targets.shape[:-1], -1)[..., : targets.shape[-1]]
    errors, total = spread.apply(means) - spread.apply(targets), spread.apply(targets)
    return float(np.sum(errors**2 * counts) / max(np.sum(total**2 * counts), 1e-30))


def known_noise(noise: Any, width: int) -> np.ndarray:
    values = np.asarray(noise, np.float64).ravel()
    if values.size not in (1, width) or not np.all((values > 0) & np.isfinite(values)):
        raise ValueError(
            f"noise must be a positive standard deviation, or one for each of the {width} outputs, "
            f"not {noise!r}. Leave it out to learn it."
        )
    return np.broadcast_to(values, width)
