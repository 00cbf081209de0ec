"""The contract of a support, and how a user's own is checked and stored.

A file holds the name of a user's class and its attributes, as plain values. Reading it imports
nothing and runs nothing: the name is looked up among the subclasses that the program has defined.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np

from jaxbayes.core.backend import float_dtype
from jaxbayes.core.compile import Program
from jaxbayes.core.trees import Array, named_leaves, namespace

Shape = tuple[int, ...]
_CLASSES: dict[str, type["Support"]] = {}
_LARGEST_CHECKED = 200  # coordinates, for a dense Jacobian


class Support:
    """The set in which a parameter lives, with a smooth map onto it from unconstrained values.

    For a support of your own, write `constrain` and `unconstrain` with `jax.numpy`, and
    `free_shape` if the two sides differ in shape. They must act on the trailing axes, since they
    are also given stacks of draws. A fit can be saved and loaded with it, and continued too if
    its attributes are numbers, text, arrays, other supports, or tuples and lists of these.
    Otherwise give `extend` the density as `with_supports(logdensity, supports)`.

    >>> class Softplus(Support):
    ...     def constrain(self, free):
    ...         return jax.nn.softplus(free), jax.nn.log_sigmoid(free)
    ...     def unconstrain(self, value):
    ...         return value + jax.numpy.log(-jax.numpy.expm1(-value))
    >>> Softplus().contains(np.array([2.0, -1.0])).tolist()
    [True, False]
    """

    demand = "inside it"
    """What an error asks of a start: "Start it at a value that is ..."."""
    _bounded: ClassVar[bool] = False
    """Whether it is a bounded set of vectors or matrices, in which nothing can run to infinity."""

    def __init_subclass__(cls) -> None:
        _CLASSES[cls.__qualname__] = _CLASSES[f"{cls.__module__}:{cls.__qualname__}"] = cls

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if _is_plain(value))
        return f"{type(self).__name__}({', '.join(shown)})"

    def __eq__(self, other: object) -> bool:
        if self is other or type(self) is not type(other):
            return self is other
        ours, theirs = named_leaves(vars(self)), named_leaves(vars(other))
        return list(ours) == list(theirs) and all(np.array_equal(ours[n], theirs[n]) for n in ours)

    def __hash__(self) -> int:
        return hash(type(self))

    def free_shape(self, shape: Shape) -> Shape:
        """The shape of the unconstrained coordinates of a value of this `shape`.

        If the shape cannot work, raise a `ValueError` that says what is needed.
        """
        return shape

    def constrain(self, free: Array) -> tuple[Array, Array | None]:
        """The value, and terms that sum to the log Jacobian (None where it is zero)."""
        return free, None

    def unconstrain(self, value: Array) -> Array:
        """The inverse of `constrain`."""
        return value

    def contains(self, value: Array) -> Array:
        """Booleans that are all true when `value` lies inside: by default, where it has an inverse.

        Write your own if `unconstrain` is finite outside the support as well.
        """
        with np.errstate(all="ignore"):
            return namespace(value).isfinite(self.unconstrain(value))

    def _start(self, value: np.ndarray) -> np.ndarray:
        """A user's start, moved inside if it is a natural one that lies on an edge."""
        return value

    def _check(self, name: str, value: np.ndarray) -> None:
        """Refuse maps that disagree near `value`, since they would give wrong draws in silence."""
        shape, opening = self.free_shape(value.shape), f'The support {self} of "{name}" is faulty:'
        with jax.ensure_compile_time_eval():
            free = np.asarray(self.unconstrain(value))
            if free.shape != shape:
                raise ValueError(
                    f"{opening} unconstrain gives shape {free.shape}, and free_shape says {shape}."
                )
            points = free + np.random.default_rng(0).uniform(-0.5, 0.5, (2, 3, *shape))
            points = points.astype(float_dtype())
            each, stacked, exact = jax.device_get(Program(_measure, self)(points))

        def close(first: Array, second: Array) -> bool:
            return np.shape(first) == np.shape(second) and np.allclose(first, second, 1e-3, 1e-2)

        if each[0].shape[2:] != value.shape or not close(each[2], points):
            raise ValueError(f"{opening} unconstrain is not the inverse of constrain.")
        if stacked is None or not all(map(close, each, stacked)):
            raise ValueError(
                f"{opening} a stack of values gives other results than each of them alone. Work "
                "along the last axes, as in free[..., 0] and sum(axis=-1)."
            )
        if exact is not None and not close(each[1], exact):
            raise ValueError(
                f"{opening} constrain gives a log Jacobian of {each[1].flat[0]:.4g} where "
                f"automatic differentiation gives {exact.flat[0]:.4g}."
            )


class Builtin(Support):
    """A support of the library, which files know by its name."""

    name: str
    demand = "finite"

    def __repr__(self) -> str:
        return f"jaxbayes.{self.name}"

    def _check(self, name: str, value: np.ndarray) -> None:
        """The tests have checked it."""


def tolerance(value: Array) -> float:
    """How far off a sum along the last axis may be: loose enough for rounding, in float32 too."""
    return 1e-5 * math.sqrt(value.shape[-1])


def _measure(support: Support, points: Array) -> tuple[Any, Any, Array | None]:
    """Values, log Jacobians and inverses, one by one and of the stack; and exact log Jacobians."""

    def results(free: Array, leading: Shape = ()) -> tuple[Array, Array, Array]:
        pair = support.constrain(free)
        if not isinstance(pair, tuple):
            raise TypeError(f"constrain of {support} must return the value and its log Jacobian.")
        terms = jax.numpy.zeros(leading) if pair[1] is None else jax.numpy.asarray(pair[1])
        return pair[0], terms.reshape(*leading, -1).sum(-1), support.unconstrain(pair[0])

    def log_determinant(free: Array) -> Array:
        jacobian = jax.jacfwd(lambda x: support.constrain(x)[0])(free)
        return jax.numpy.linalg.slogdet(jacobian.reshape(free.size, free.size))[1]

    each = jax.vmap(jax.vmap(results))(points)
    try:
        stacked = results(points, points.shape[:2])
    except (TypeError, ValueError, IndexError):
        stacked = None
    square = each[0].size == points.size and points[0, 0].size <= _LARGEST_CHECKED
    return each, stacked, jax.vmap(jax.vmap(log_determinant))(points) if square else None


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))
    arrays = np.ndarray | np.generic | jax.Array
    return isinstance(value, int | float | str | arrays | Support | None)


class Unavailable(Support):
    """A stored support that this program cannot rebuild. Its draws can be read all the same."""

    def __init__(self, entry: dict[str, Any]) -> None:
        self.entry = entry

    def __repr__(self) -> str:
        return str(self.entry["text"])

    def _refuse(self, value: Array) -> Any:
        remedy = f"Define or import the class {self.entry['class']} before loading the fit."
        if self.entry["attributes"] is None:
            remedy = "It holds code, so pass it again, in a Model or through with_supports."
        raise ValueError(f"The fit was made with the support {self}, which is missing. {remedy}")

    constrain = unconstrain = _refuse  # type: ignore[assignment]


def stored(support: Support, encode: Callable[[Support], Any]) -> dict[str, Any]:
    """A user's support as plain values. `encode` stores the supports among its attributes."""
    if isinstance(support, Unavailable):
        return support.entry
    kind, attributes = type(support), None
    if all(map(_is_plain, vars(support).values())):
        attributes = jax.tree.map(
            lambda x: {"support": encode(x)} if isinstance(x, Support) else x, vars(support)
        )
        attributes = [[name, attributes[name]] for name in vars(support)]
    names = {"class": kind.__qualname__, "module": kind.__module__, "text": repr(support)}
    return names | {"attributes": attributes}


def restored(entry: dict[str, Any], decode: Callable[[Any], Support]) -> Support:
    """The inverse of `stored`. The class may have moved to another module since."""
    kind = _CLASSES.get(f"{entry['module']}:{entry['class']}") or _CLASSES.get(entry["class"])
    if kind is None or issubclass(kind, Builtin | Unavailable) or entry["attributes"] is None:
        return Unavailable(entry)
    support = object.__new__(kind)
    for name, value in entry["attributes"]:
        vars(support)[name] = jax.tree.map(
            lambda x: decode(x["support"]) if isinstance(x, dict) else x,
            value,
            is_leaf=lambda x: isinstance(x, dict),
        )
    return support
