"""What makes a run the same run, so that a checkpoint or a fit is never continued as another.

Settings are compared as text and arrays by checksum. A jaxpr changes with JAX's version, so
functions are compared by their values at the chains' own last points. There a changed prior
shows, and rounding is small.
"""

import dataclasses
import functools
import re
import types
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.adaptation.contract import tuned_parts
from jaxbayes.core import batches
from jaxbayes.core.backend import float_dtype
from jaxbayes.core.compile import Program
from jaxbayes.core.trees import PyTree, count_of, named_leaves, take
from jaxbayes.kernels.continuous import ContinuousState
from jaxbayes.kernels.contract import Kernel, KernelLike, Wrapped
from jaxbayes.kernels.program import ChainProgram

_FUNCTION = "<function>"
_DRAWS_VERSION = 1  # Raise it with any change to what our kernels draw from a given key.
_MOST_PROBED = 8  # chains
_ROUNDING = 64  # in units of eps: what another order of summation can do to thousands of terms
_LARGEST_SHIFT = 0.02  # of a posterior mean, in sds, that a changed gradient may cause unnoticed


class Measurement(NamedTuple):
    """Values of a function, with a row for each point, and how far rounding may move them."""

    values: np.ndarray
    tolerance: Any

    def differs(self, earlier: Any) -> np.ndarray:
        """For each point."""
        if np.shape(earlier) != self.values.shape:
            return np.ones(1, bool)
        same = np.isclose(earlier, self.values, 0, np.nan_to_num(self.tolerance), equal_nan=True)
        return ~same.reshape(len(same), -1).all(1)


def _checksum(array: Any) -> tuple[tuple[int, ...], str, int]:
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array)
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.ravel().view("u1")
    return array.shape, array.dtype.name, zlib.crc32(content)


def digest(tree: PyTree) -> str:
    """A checksum of a tree of arrays: names, shapes, types and values."""

    def at_hand(leaf: Any) -> bool:
        return (
            not isinstance(leaf, jax.Array) or leaf.is_fully_addressable or leaf.is_fully_replicated
        )

    sums = [
        (name, _checksum(leaf) if at_hand(leaf) else leaf.shape)
        for name, leaf in named_leaves(tree).items()
    ]
    return f"checksum {zlib.crc32(repr(sums).encode()):08x}"


def describe(value: Any, depth: int = 0) -> str:
    """A kernel's settings in words that are the same in the next process.

    Stored runs hold these words, so the names of kernels' classes and fields are a format. A field
    with `repr=False` counts only where it differs from its default, and one with `compare=False`
    never does.
    """
    if isinstance(value, bool | int | float | str | None):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return digest(value)
    if isinstance(value, types.FunctionType | functools.partial):
        return _FUNCTION
    if depth > 24:
        return "..."
    inner = functools.partial(describe, depth=depth + 1)
    if isinstance(value, Wrapped):
        return describe(value.kernel, depth)
    if isinstance(value, Mapping):
        return f"({', '.join(f'{name}={inner(item)}' for name, item in value.items())})"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(inner, value))})"
    fields = getattr(value, "__dict__", {}) if isinstance(value, KernelLike) else {}
    if dataclasses.is_dataclass(value):
        pairs = [(field, getattr(value, field.name)) for field in dataclasses.fields(value)]
        fields = {f.name: x for f, x in pairs if f.compare and (f.repr or x is not f.default)}
    return type(value).__name__ + inner(fields)


def refuse(what: str, name: str, remedy: str, detail: str) -> ValueError:
    """The error for a run that differs in `name`."""
    return ValueError(f"{what} was made with another {name}: {detail}. {remedy}")


def require_same(saved: Mapping[str, Any], now: Mapping[str, Any], what: str, remedy: str) -> None:
    """Refuse, naming the first setting or measurement that differs."""
    for name in filter(saved.__contains__, now):
        old, new = saved[name], now[name]
        if isinstance(new, Measurement):
            same, new = not new.differs(old).any(), new.values.ravel()[:4]
            old = np.ravel(old)[:4]
        elif isinstance(new, str) and isinstance(old, str) and _FUNCTION not in old:
            # The first release wrote down the numbers in a function's code.
            same = bool(re.fullmatch(".*".join(map(re.escape, new.split(_FUNCTION))), old))
        else:
            same = old == new
        if not same:
            detail = f"it has {old!s:.200}, and this call has {new!s:.200}"
            raise refuse(what, name.partition(" @")[0], remedy, detail)


def stored(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Settings and measurements as a file holds them."""
    return {name: x.values if isinstance(x, Measurement) else x for name, x in identity.items()}


def log_densities(values: Any, data: PyTree, sensitivity: Any = 0.0) -> Measurement:
    """A sum's rounding follows the sizes of its terms, which a small total can hide."""
    values = np.asarray(values, float)
    terms = max([0, *(len(leaf) for leaf in jax.tree.leaves(data) if leaf.ndim)])
    rounding = _ROUNDING * np.finfo(float_dtype()).eps
    return Measurement(values, rounding * (abs(values) + terms + sensitivity + 1))


def weights(positions: np.ndarray) -> Measurement:
    """Some of each chain's first weights, whose last bits differ between versions of JAX."""
    values = positions[:, :: 1 + positions.shape[1] // 1024].astype(float)
    return Measurement(values, 1e-5 * abs(values).max())


def probed_chains(states: PyTree) -> np.ndarray:
    """A few of the chains, evenly spaced."""
    return np.arange(count_of(states))[:: -(-count_of(states) // _MOST_PROBED)]


def measure_density(program: ChainProgram, states: PyTree) -> dict[str, Measurement]:
    """The density and its gradient at the chains' last points."""
    states = take(states, probed_chains(states))
    positions = program.positions(states)
    gradients, tolerances, sensitivity = [], [], 0.0
    for fresh, part in zip(*map(tuned_parts, (program.start(positions), states)), strict=True):
        if isinstance(fresh, ContinuousState) and fresh.gradient is not None:
            gradient, scale = fresh.gradient.astype(float), part.tuning.metric.scale.astype(float)
            steepest = abs(gradient * scale).max(1, keepdims=True)
            gradients.append(gradient)
            tolerances.append((_LARGEST_SHIFT + 1e-3 * steepest) / scale)
            sensitivity += abs(gradient * fresh.point).sum(1)
    values = [program.evaluate(take(positions, chain)) for chain in range(count_of(positions))]
    found = {"logdensity": log_densities(values, program.job.data, sensitivity)}
    if gradients:
        found["gradient"] = Measurement(np.hstack(gradients), np.hstack(tolerances))
    return found


def _holds_code(kernel: Kernel) -> bool:
    """Whether its settings leave out some of what it does."""
    own = type(kernel).__module__.startswith("jaxbayes.") and not isinstance(kernel, Wrapped)
    return not own or _FUNCTION in describe(kernel) or any(map(_holds_code, kernel.parts()))


def measure_kernel(
    kernel: Kernel, program: ChainProgram, states: PyTree, seeds: np.ndarray
) -> dict[str, Measurement]:
    """Where a kernel that holds a user's code would step next, and what it would report.

    Random numbers and rounding may differ elsewhere, so the name says where this holds.
    """
    if not _holds_code(kernel):
        return {}
    moved, records = program.advance(states, seeds, 0, 1, 1, warming=True)
    leaves = jax.tree.leaves(take((program.positions(moved), records.stats), probed_chains(states)))
    values = np.hstack([np.reshape(leaf, (len(leaf), -1)).astype(float) for leaf in leaves])
    devices = program.placement.mesh.devices
    where = _DRAWS_VERSION, jax.__version__, devices.size, devices.flat[0].device_kind
    return {f"kernel @ {where}": Measurement(values, 1e-3 * (abs(values) + values.std(0)))}


def measure_keep(program: ChainProgram, states: PyTree, kept: PyTree) -> tuple[Any, Measurement]:
    """The last draws as they were `kept`, and what this call would keep of the same positions."""
    chains = probed_chains(states)
    now = program.positions(take(states, chains))
    if program.job.keep:
        now = batches.map_draws(Program(program.job.keep), now)

    def columns(tree: PyTree, axes: int) -> np.ndarray:
        leaves = [x.reshape(*x.shape[:axes], -1).astype(float) for x in jax.tree.leaves(tree)]
        return np.concatenate(leaves, -1)

    recent = columns(jax.tree.map(lambda leaf: leaf[chains, -20:], kept), 2)
    tolerance = 1e-2 * recent.std((0, 1)) + 1e-5 * abs(recent[:, -1])
    return recent[:, -1], Measurement(columns(now, 1), tolerance)
