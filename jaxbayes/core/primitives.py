"""JAX's primitives in NumPy, as far as indices and masks are made of them. Nothing is compiled.

Every array here has one more axis than its equation says. That leading axis runs over the steps of
the loops around the equation, and has length 1 where all steps agree.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import lax

Rule = Callable[..., Any]


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


ELEMENTWISE: dict[str, Rule] = {
    **{name: getattr(np, name) for name in ("abs", "sign", "floor", "ceil", "log", "exp")},
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod},
    **{"neg": np.negative, "max": np.maximum, "min": np.minimum, "round": np.round},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "is_finite": np.isfinite},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **dict.fromkeys(("convert_element_type", "copy", "stop_gradient", "device_put"), np.asarray),
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "select_n": lambda which, *cases: np.select([which == n for n in range(len(cases))], cases, 0),
}
REDUCTIONS: dict[str, Rule] = {
    **{"reduce_sum": np.sum, "reduce_max": np.max, "reduce_min": np.min},
    **{"reduce_and": np.all, "reduce_or": np.any},
}


def shifted(axes: Any) -> tuple[int, ...]:
    """An equation's axes, as those of an array that leads with the steps."""
    return tuple(axis + 1 for axis in axes)


def aligned(x: np.ndarray, rank: int) -> np.ndarray:
    """An operand of an elementwise equation of this rank, which may be a scalar."""
    return x.reshape(*x.shape, *[1] * (rank + 1 - x.ndim))


def _same_steps(arrays: Any) -> list[np.ndarray]:
    return [np.broadcast_to(x, (max(map(len, arrays)), *x.shape[1:])) for x in arrays]


def _broadcast(x: np.ndarray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, shifted(new)), (len(x), *shape))


def _reshape(x: np.ndarray, *, new_sizes: Any, dimensions: Any, **_: Any) -> np.ndarray:
    return (x.transpose(0, *shifted(dimensions)) if dimensions else x).reshape(len(x), *new_sizes)


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[:, *map(slice, start_indices, limit_indices, strides or [1] * x.ndim)]


MOVES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "slice": _slice,
    "squeeze": lambda x, dimensions: x.squeeze(shifted(dimensions)),
    "rev": lambda x, dimensions: np.flip(x, shifted(dimensions)),
    "transpose": lambda x, permutation: x.transpose(0, *shifted(permutation)),
    "tile": lambda x, reps: np.tile(x, (1, *reps)),
    "concatenate": lambda *parts, dimension: np.concatenate(_same_steps(parts), dimension + 1),
    "stack": lambda *parts, axis: np.stack(_same_steps(parts), axis + 1),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis + 1),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis + 1, 0)),
}
"""Primitives that only rearrange their operands' elements."""
READS = ("gather", "dynamic_slice")
WRITES = ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")


def _along(axis: int, shape: tuple[int, ...]) -> np.ndarray:
    """0, 1, 2 and so on along one axis of this shape."""
    return _broadcast(np.arange(shape[axis])[None], shape=shape, broadcast_dimensions=[axis])


class Access(NamedTuple):
    """The windows that a read or a write reaches in its operand. Lists go by the operand's axes."""

    shape: tuple[int, ...]
    """The operand's."""
    starts: dict[int, np.ndarray]
    """Along each indexed axis, the index that the user gave for each element read or written."""
    offsets: dict[int, np.ndarray]
    """Each element's place in its window."""
    sizes: dict[int, int]
    """The window's."""

    @classmethod
    def of(cls, equation: Any, *indices: np.ndarray) -> "Access":
        name, shape = equation.primitive.name, equation.invars[0].aval.shape
        reached = (equation.invars[2] if name in WRITES else equation.outvars[0]).aval.shape
        if name == "dynamic_slice":
            axes, index = tuple(range(len(shape))), np.stack(_same_steps(indices), -1)
            numbers = lax.GatherDimensionNumbers(axes, (), axes)
        else:
            numbers, (index,) = equation.params["dimension_numbers"], indices
        window, collapsed, indexed, paired, partners = numbers
        rest = [axis for axis in range(len(reached)) if axis not in window]
        kept = [axis for axis in range(len(shape)) if axis not in (*collapsed, *paired)]
        follows = dict(zip(kept, window, strict=True))
        sizes = {axis: reached[follows[axis]] if axis in follows else 1 for axis in indexed}
        follows |= {axis: rest[partner] for axis, partner in zip(paired, partners, strict=True)}
        starts = {
            axis: _broadcast(index[..., n], shape=reached, broadcast_dimensions=rest)
            for n, axis in enumerate(indexed)
        }
        return cls(shape, starts, {a: _along(b, reached) for a, b in follows.items()}, sizes)

    def outside(self, axis: int) -> np.ndarray:
        start = self.starts[axis]
        return (start < 0) | (start > self.shape[axis] - self.sizes[axis])

    def places(self, steps: int) -> tuple[np.ndarray, ...]:
        """A NumPy index into an operand with this many steps, clamped as XLA clamps it."""
        places = [
            np.clip(self.starts.get(axis, 0), 0, size - self.sizes.get(axis, 0))
            + self.offsets.get(axis, 0)
            for axis, size in enumerate(self.shape)
        ]
        return aligned(np.arange(steps), max(map(np.ndim, places)) - 1), *places


def contract(equation: Any, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`dot_general`."""
    (left_summed, right_summed), (left_batch, right_batch) = equation.params["dimension_numbers"]
    ours = list(range(left.ndim - 1))
    shared = dict(zip((*right_summed, *right_batch), (*left_summed, *left_batch), strict=True))
    theirs = [shared.get(axis, len(ours) + axis) for axis in range(right.ndim - 1)]
    free = [axis for axis in ours + theirs if axis not in shared.values()]
    return np.einsum(left, [..., *ours], right, [..., *theirs], [..., *left_batch, *free])


def evaluate(equation: Any, *inputs: np.ndarray) -> list[np.ndarray] | None:
    """The results of an equation, or None if there is no rule for it."""
    name, options, like = equation.primitive.name, equation.params, equation.outvars[0].aval
    if name in ELEMENTWISE and len(equation.outvars) == 1:
        result = ELEMENTWISE[name](*(aligned(x, like.ndim) for x in inputs))
    elif name in MOVES:
        result = MOVES[name](*inputs, **options)
    elif name in REDUCTIONS and inputs[0].size:
        result = REDUCTIONS[name](inputs[0], shifted(options["axes"]))
    elif name in READS:
        access = Access.of(equation, *inputs[1:])
        result = inputs[0][access.places(len(inputs[0]))]
        for axis in access.starts if options.get("fill_value") is not None else ():
            result = np.where(access.outside(axis), options["fill_value"], result)
    elif name == "iota":
        result = _along(options["dimension"], like.shape)
    elif name == "cumsum" and not options["reverse"]:
        result = np.cumsum(inputs[0], options["axis"] + 1)
    else:
        return None
    pairs = zip(result if isinstance(result, list) else [result], equation.outvars, strict=True)
    return [
        np.broadcast_to(x.astype(v.aval.dtype, copy=False), (len(x), *v.aval.shape))
        for x, v in pairs
    ]
