"""Names for the scalars of a fit, such as `a[Aitkin]`, and the choice of scalars by name."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core.trees import path_name
from jaxbayes.results.problems import printable

Names = str | Sequence[str] | None
Dims = Mapping[str, Any]
"""For each quantity, the name of each of its axes, or None for an axis without one."""
Coords = Mapping[str, Any]
"""For each named axis, the labels along it."""
Shapes = Mapping[str, tuple[int, ...]]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f'"{printable(name)}"' for name in itertools.islice(names, 20)) or "none"


def _flat(dims: Dims | None) -> dict[str, list[str | None]]:
    """`dims` by the names of leaves, whether it is nested like the parameters or not."""
    if dims is not None and not isinstance(dims, Mapping):
        raise TypeError(f'dims must be a dict such as {{"a": ["county"]}}, but it is {dims!r:.60}.')
    pairs = jax.tree.flatten_with_path(dict(dims or {}), lambda x: not isinstance(x, Mapping))[0]
    flat = {path_name(p): list(x) if isinstance(x, list | tuple) else [x] for p, x in pairs}
    for name, axes in flat.items():
        if not all(isinstance(axis, str | None) and axis not in ("chain", "draw") for axis in axes):
            raise ValueError(
                f"dims gives {_listed([name])} the axes {axes!r:.60}, but it needs a name for "
                'each, other than "chain" and "draw". The labels along an axis go in coords.'
            )
    return flat


def _label_array(axis: str, labels: Any) -> np.ndarray:
    """Numbers, dates or text."""
    if isinstance(labels, str | set | Mapping) or not np.iterable(labels):
        raise TypeError(f"coords of {_listed([axis])} must be a list, but it is {labels!r:.60}.")
    array = np.asarray(labels) if hasattr(labels, "dtype") else np.fromiter(labels, object)
    if array.dtype.kind == "O" and all(np.isscalar(label) for label in array.flat):
        array = np.array(array.tolist())
    if array.ndim != 1 or array.dtype.kind not in "biufUM":
        array = np.array([str(label) for label in array], str)
    values, counts = np.unique(array, return_counts=True)
    if (counts > 1).any():
        raise ValueError(
            f"coords of {_listed([axis])} holds {_listed([str(values[counts.argmax()])])} "
            f"{counts.max()} times. Give one label for each position, in the order of the codes."
        )
    return array.copy()


class Labels(NamedTuple):
    """Checked `dims` and `coords`."""

    dims: dict[str, list[str | None]]
    coords: dict[str, np.ndarray]

    @classmethod
    def of(
        cls, shapes: Shapes, dims: Dims | None, coords: Coords | None, *defaults: Any
    ) -> "Labels":
        """The user's labels for quantities of these shapes, over those that `defaults` hold.

        Only the user's own must all apply: a model may describe more than a fit keeps.
        """
        own = _flat(dims)
        if coords is not None and not isinstance(coords, Mapping):
            raise TypeError(
                f'coords must be a dict such as {{"county": names}}, but it is {coords!r:.60}.'
            )
        if unknown := [name for name in own if name not in shapes]:
            raise ValueError(
                f"dims names {_listed(unknown)}, which is no parameter or derived quantity. "
                f"There are {_listed(shapes)}."
            )
        named: dict[str, list[str | None]] = {}
        labels: dict[str, Any] = {}
        for default in defaults:
            named |= _flat(default.dims)
            labels |= default.coords or {}
        named |= own
        labels = {axis: _label_array(axis, x) for axis, x in {**labels, **(coords or {})}.items()}
        axes = {axis for each in named.values() for axis in each if axis is not None}
        # Labels to spare are harmless, unless they may have been meant for an axis that has none.
        if (spare := set(coords or {}) - axes) and (not axes or axes - set(labels)):
            raise ValueError(
                f"coords has {_listed(sorted(spare))}, but the axes that dims names are "
                f'{_listed(sorted(axes))}. Name it, as in dims={{"a": [{_listed([min(spare)])}]}}.'
            )
        result = cls(named, labels)
        result._check_sizes(shapes)
        return result

    def _check_sizes(self, shapes: Shapes) -> None:
        sizes = {axis: (len(labels), "labels in coords") for axis, labels in self.coords.items()}
        for name in filter(shapes.__contains__, self.dims):
            axes, shape, quoted = self.dims[name], shapes[name], _listed([name])
            if len(axes) != len(shape):
                raise ValueError(
                    f"dims gives {quoted} the axes {axes}, but it has shape {shape}. Give one name "
                    "an axis, or None."
                )
            for axis, size in zip(axes, shape, strict=True):
                if axis is not None and sizes.setdefault(axis, (size, f"in {quoted}"))[0] != size:
                    raise ValueError(
                        f"The axis {_listed([axis])} has {size} values in {quoted}, but "
                        "{} {}. Their lengths must agree.".format(*sizes[axis])
                    )


class Choice(NamedTuple):
    """Some scalars of one quantity, as indices into its flattened values."""

    name: str
    elements: np.ndarray


class Quantities:
    """A fit's parameters and derived quantities, each with leading axes (chains, draws)."""

    def __init__(self, leaves: Mapping[str, Any], labels: Labels) -> None:
        self.leaves = {name: np.asarray(leaf) for name, leaf in leaves.items()}
        self.sizes = {name: math.prod(leaf.shape[2:]) for name, leaf in self.leaves.items()}
        self._labels = labels

    def _axes(self, name: str) -> list[np.ndarray]:
        shape = self.leaves[name].shape[2:]
        pairs = zip(self._labels.dims.get(name, [None] * len(shape)), shape, strict=True)
        return [np.asarray(self._labels.coords.get(a or "", np.arange(size))) for a, size in pairs]

    def names(self, choice: Choice) -> list[str]:
        """The name of each chosen scalar."""
        if not (axes := self._axes(choice.name)):
            return [choice.name] * len(choice.elements)
        places = np.unravel_index(choice.elements, [len(axis) for axis in axes])
        labels = [_as_text(axis[place]) for axis, place in zip(axes, places, strict=True)]
        return [f"{choice.name}[{', '.join(each)}]" for each in zip(*labels, strict=True)]

    def values(self, choice: Choice) -> np.ndarray:
        """The chosen scalars, of shape (chains, draws, scalars)."""
        leaf, size = self.leaves[choice.name], self.sizes[choice.name]
        leaf = leaf.reshape(*leaf.shape[:2], size)
        return (
            leaf if np.array_equal(choice.elements, np.arange(size)) else leaf[..., choice.elements]
        )

    def whole(self, name: str) -> Choice:
        return Choice(name, np.arange(self.sizes[name]))

    def choose(self, names: Names) -> list[Choice]:
        """All scalars; or those of these quantities, subtrees and elements, each once."""
        if names is None:
            return [self.whole(name) for name in self.leaves]
        chosen: list[Choice] = []
        for wanted in [names] if isinstance(names, str) else names:
            found = [self.whole(n) for n in self.leaves if f"{n}.".startswith(f"{wanted}.")]
            if not (found := found or self._element(str(wanted))):
                raise ValueError(
                    f"The fit has no parameter {_listed([str(wanted)])}. It has "
                    f'{_listed(self.leaves)}; name one element as in "beta[0]", or by its label.'
                )
            for name, index in found:
                earlier = [i for choice in chosen if choice.name == name for i in choice.elements]
                chosen.append(Choice(name, np.setdiff1d(index, earlier, True)))
        if not chosen:
            raise ValueError(f"names is empty. Choose among {_listed(self.leaves)}.")
        return chosen

    def _element(self, wanted: str) -> list[Choice]:
        for name in (name for name in self.leaves if wanted.startswith(f"{name}[")):
            labelled = self.names(self.whole(name))
            spellings = [labelled, [label.replace(", ", ",") for label in labelled]]
            axes = self._axes(name)
            # Beside labels that are numbers, a position would be mistaken for one of them.
            if all(x.dtype.kind in "UM" or np.array_equal(x, range(len(x))) for x in axes):
                places = np.ndindex(*map(len, axes))
                spellings.append([f"{name}[{','.join(map(str, place))}]" for place in places])
            for text, known in itertools.product((wanted, wanted.replace(" ", "")), spellings):
                if text in known:
                    return [Choice(name, np.array([known.index(text)]))]
        return []

    def relabel(self, text: str) -> str:
        """A message whose quoted elements, such as `"a[0]"`, have labels in place of positions."""

        def labelled(match: re.Match[str]) -> str:
            place = [int(number) for number in match[2].split(", ")]
            shape = self.leaves[match[1]].shape[2:] if match[1] in self.leaves else ()
            if len(place) != len(shape) or np.any(np.array(place) >= shape):
                return match[0]
            index = np.array([np.ravel_multi_index(place, shape)])
            return f'"{self.names(Choice(match[1], index))[0]}"'

        return re.sub(r'"([^"]+)\[(\d+(?:, \d+)*)\]"', labelled, text)


def _as_text(labels: np.ndarray) -> list[str]:
    dates = labels.dtype.kind == "M"
    return (np.datetime_as_string(labels, "auto") if dates else labels.astype(str)).tolist()
