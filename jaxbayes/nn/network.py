"""A user's module as a pure function of two tuples of arrays: Bayesian weights and fixed ones.

A `Network` holds no array and compares by structure, so a compiled program is shared by every
module of one architecture.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

Arrays = tuple[Any, ...]


class Pretrained(nnx.Param):
    """A weight read from a checkpoint: fixed unless a filter asks for it."""


class Leaf(NamedTuple):
    """One array of a module's state."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    key_implementation: Any  # None unless the array holds the data of a PRNG key

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Network:
    graph: Any = dataclasses.field(hash=False)  # a module may have unhashable attributes
    structure: Any = dataclasses.field(hash=False)
    paths: tuple[Any, ...]
    leaves: tuple[Leaf, ...]
    chosen: tuple[int, ...]  # which leaves are Bayesian

    @property
    def weights(self) -> list[Leaf]:
        return [self.leaves[i] for i in self.chosen]

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in self.weights)

    @property
    def is_one_layer(self) -> bool:
        return sum(len(leaf.shape) > 1 for leaf in self.weights) <= 1

    def choosing(self, chosen: Sequence[int]) -> "Network":
        return dataclasses.replace(self, chosen=tuple(chosen))

    def separate(self, arrays: Sequence[Any]) -> tuple[Arrays, Arrays]:
        """Sort all the arrays into Bayesian weights and fixed ones."""
        fixed = tuple(array for i, array in enumerate(arrays) if i not in self.chosen)
        return tuple(arrays[i] for i in self.chosen), fixed

    def join(self, weights: Sequence[Any], fixed: Sequence[Any]) -> list[Any]:
        chosen, rest = dict(zip(self.chosen, weights, strict=True)), iter(fixed)
        return [chosen[i] if i in chosen else next(rest) for i in range(len(self.leaves))]

    def unflatten(self, vector: Any) -> Arrays:
        """Cut the last axis of `vector` into the Bayesian weights."""
        split: Any = np.split if isinstance(vector, np.ndarray) else jnp.split
        parts = split(vector, np.cumsum([leaf.size for leaf in self.weights])[:-1], axis=-1)
        return tuple(
            part.reshape(vector.shape[:-1] + leaf.shape).astype(leaf.dtype)
            for part, leaf in zip(parts, self.weights, strict=True)
        )

    def build(self, weights: Arrays, fixed: Arrays) -> Any:
        arrays = [
            array
            if leaf.key_implementation is None
            else jax.random.wrap_key_data(array, impl=leaf.key_implementation)
            for leaf, array in zip(self.leaves, self.join(weights, fixed), strict=True)
        ]
        variables = jax.tree.unflatten(self.structure, arrays)
        state = nnx.from_flat_state(list(zip(self.paths, variables, strict=True)))
        return nnx.merge(self.graph, state)

    def arrays(self, module: Any) -> list[Any]:
        """The inverse of `build`, before `separate`."""
        variables = [variable for _, variable in nnx.to_flat_state(nnx.state(module))]
        return [
            array if leaf.key_implementation is None else jax.random.key_data(array)
            for leaf, array in zip(self.leaves, jax.tree.leaves(variables), strict=True)
        ]

    def __call__(self, weights: Arrays, fixed: Arrays, inputs: Any) -> jax.Array:
        module = self.build(weights, fixed)
        before = jax.tree.leaves(nnx.state(module, nnx.BatchStat))
        outputs = call(module, inputs)
        after = jax.tree.leaves(nnx.state(module, nnx.BatchStat))
        if any(old is not new for old, new in zip(before, after, strict=True)):
            raise ValueError(
                "The module updates its batch statistics even after module.eval(), so one row's "
                "prediction would depend on the others. Do not pass use_running_average=False "
                "when calling a BatchNorm."
            )
        if not isinstance(outputs, jax.Array):
            raise ValueError(
                f"The module must return one array, but it returned a {type(outputs).__name__}. "
                "Wrap it in a module that returns the predictions alone."
            )
        return outputs.astype(float)


def call(function: Any, inputs: Any) -> Any:
    """Pass a tuple as positional arguments, and a dict as keyword arguments."""
    if isinstance(inputs, dict):
        return function(**inputs)
    return function(*inputs) if isinstance(inputs, tuple) else function(inputs)


def flatten(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.asarray(array, np.float64).ravel() for array in arrays])


def evaluation_copy(module: Any) -> Any:
    """A copy with dropout off and batch statistics frozen: a likelihood must be deterministic."""
    if not isinstance(module, nnx.Module):
        raise TypeError(
            f"module must be an instance of flax.nnx.Module, not {type(module).__name__}. "
            "Wrap a Linen module with flax.nnx.bridge.ToNNX and initialise it first."
        )
    module = nnx.clone(module)
    module.eval()
    for _, layer in nnx.iter_graph(module):
        if isinstance(layer, nnx.Dropout):
            layer.rate = 0.0  # also covers a call that passes deterministic=False
    return module


def measure_batch_statistics(module: Any, inputs: Any) -> None:
    """Give each BatchNorm that has seen no data the statistics of `inputs`, in place."""
    unused = [
        (layer, layer.momentum)
        for _, layer in nnx.iter_graph(module)
        if isinstance(layer, nnx.BatchNorm)
        and np.all(np.asarray(layer.mean[...]) == 0)
        and np.all(np.asarray(layer.var[...]) == 1)
    ]
    for layer, _ in unused:
        layer.momentum, layer.use_running_average = 0.0, False
    if unused:
        call(module, jax.tree.map(jnp.asarray, inputs))
    for layer, momentum in unused:
        layer.momentum, layer.use_running_average = momentum, True


def split(module: Any, bayesian: Any = None) -> tuple[Network, list[Any]]:
    """The module's structure, with the weights that the filter chooses, and all its arrays."""
    if bayesian is None:
        bayesian = nnx.All(nnx.Param, nnx.Not(Pretrained))
    matches = nnx.filterlib.to_predicate(bayesian)
    graph, state = nnx.split(module)
    entries = list(nnx.to_flat_state(state))
    leaves: list[Leaf] = []
    arrays, chosen = [], []
    for path, variable in entries:
        for inner, array in jax.tree.leaves_with_path(variable):
            name = ".".join(map(str, path)) + jax.tree_util.keystr(inner[1:])
            implementation = None
            array = array if isinstance(array, jax.Array) else jnp.asarray(array)
            if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
                implementation, array = jax.random.key_impl(array), jax.random.key_data(array)
            is_weight = isinstance(variable, nnx.Variable) and not isinstance(
                variable, nnx.BatchStat
            )
            if is_weight and jnp.issubdtype(array.dtype, jnp.floating) and matches(path, variable):
                chosen.append(len(leaves))
            leaves.append(Leaf(name, array.shape, array.dtype.name, implementation))
            arrays.append(array)
    structure = jax.tree.structure([variable for _, variable in entries])
    paths = tuple(path for path, _ in entries)
    return Network(graph, structure, paths, tuple(leaves), tuple(chosen)), arrays


def looks_trained(leaves: Sequence[Leaf], arrays: Sequence[Any]) -> bool | None:
    """Flax starts every bias at a constant, and any training changes that. None if they cannot
    tell: there is no bias, or only single numbers that are not zero."""
    pairs = zip(leaves, arrays, strict=True)
    biases = [np.asarray(array, np.float32) for leaf, array in pairs if leaf.name.endswith("bias")]
    if any(bias.size > 1 or not bias.any() for bias in biases):
        return any(np.ptp(bias) > 0 for bias in biases)
    return None
