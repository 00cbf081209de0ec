"""A model with its arguments, which `data=` replaces by name."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxbayes.core.trees import PyTree
from jaxbayes.target.inputs import is_number_list

_LARGEST_ROUNDING = 1e-4  # of an array's range, that narrowing it to JAX's precision may cause


@dataclass(frozen=True, eq=False)
class Call:
    """Calling this runs the model."""

    model: Callable[..., Any]
    arguments: dict[str, Any]
    positional: int
    """How many of the first arguments are passed by position."""

    @classmethod
    def of(cls, model: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> "Call":
        """The call `model(*args, **kwargs)`."""
        if not callable(model):
            raise TypeError(f"from_numpyro needs the model's function, but it got {model!r:.60}.")
        signature = inspect.signature(model).parameters.values()
        names = [p.name for p in signature if p.kind <= p.POSITIONAL_OR_KEYWORD][: len(args)]
        names += [f"args[{place}]" for place in range(len(names), len(args))]
        if twice := set(names) & set(kwargs):
            raise TypeError(f'The model got two values of its argument "{twice.pop()}".')
        return cls(model, dict(zip(names, args, strict=True)) | kwargs, len(args))

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(self.arguments.values())[: self.positional]

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(list(self.arguments.items())[self.positional :])

    def __call__(self) -> Any:
        return self.model(*self.args, **self.kwargs)

    def replaced(self, data: PyTree) -> "Call":
        """The call with the arguments that `data` names in place of these."""
        if data is None:
            return self
        data = {name: data[name] for name in data.columns} if hasattr(data, "columns") else data
        if not isinstance(data, Mapping) or not all(map(self._takes, data)):
            given = list(data) if isinstance(data, Mapping) else f"a {type(data).__name__}"
            raise ValueError(
                f"data must be a dict of the model's arguments, {inspect.signature(self.model)}, "
                f"by name, but it is {given}."
            )
        new = {name: _like(self.arguments.get(name), value) for name, value in data.items()}
        return Call(self.model, self.arguments | new, self.positional)

    def with_arrays(self, names: Iterable[str]) -> "Call":
        """The call with NumPy arrays for any pandas columns among these arguments."""
        new = {n: jax.tree.map(lambda x: _like(None, x), self.arguments[n]) for n in names}
        return Call(self.model, self.arguments | new, self.positional)

    def _takes(self, name: str) -> bool:
        if name in self.arguments:
            return True
        signature = inspect.signature(self.model).parameters
        return name in signature or any(p.kind == p.VAR_KEYWORD for p in signature.values())

    def numeric(self) -> dict[str, Any]:
        """The arguments that hold only arrays and floats, which JAX can take without loss."""
        leaves = {name: jax.tree.leaves(value) for name, value in self.arguments.items()}
        return {
            name: value
            for name, value in self.arguments.items()
            if leaves[name] and not is_number_list(value) and all(map(_is_numeric, leaves[name]))
        }


def _like(old: Any, new: Any) -> Any:
    """A list or a pandas column becomes an array, unless it replaces one of its own kind."""
    is_column = is_number_list(new) or (hasattr(new, "to_numpy") and new.ndim == 1)
    return np.asarray(new) if is_column and type(new) is not type(old) else new


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True):
        return True
    if not isinstance(leaf, float) and not isinstance(getattr(leaf, "dtype", None), np.dtype):
        return False
    array = np.asanyarray(leaf)
    if np.ma.isMaskedArray(array) or array.dtype.kind not in "biuf" or not array.size:
        return False
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind != "f":  # A whole number on its own is usually a size.
        return bool(array.ndim and (narrow == array.dtype or (array.astype(narrow) == array).all()))
    # A model that masks NaN, or centres timestamps, does so in NumPy and in float64.
    low, high = float(array.min()), float(array.max())
    if not max(-low, high) <= np.finfo(narrow).max.item():
        return False
    rounding = max(-low, high) * np.finfo(narrow).eps.item()
    return narrow == array.dtype or low == high or rounding < _LARGEST_ROUNDING * (high - low)
