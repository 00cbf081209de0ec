"""Kernels made of kernels: in turn, at random, or several times over.

Every part is refreshed just before it steps, so what it caches is never stale.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core.compile import Program
from jaxbayes.core.keys import pack_keys, unpack_keys
from jaxbayes.core.trees import (
    Array,
    PyTree,
    children,
    printable,
    varying_axes,
    varying_like,
    zeros,
)
from jaxbayes.kernels.contract import Kernel, KernelLike, as_kernel
from jaxbayes.kernels.statistics import merge_infos, statistic
from jaxbayes.target.density import LogDensity
from jaxbayes.target.inputs import whole_number


class CombinedState(NamedTuple):
    """The position, and each part's state as that part last left it."""

    position: PyTree
    parts: tuple[Any, ...]


class CombinedInfo(NamedTuple):
    """Totals over the parts, and each part's own info under its name."""

    diverging: Array
    gradients: Array
    parts: dict[str, Any]
    logdensity: Array = None
    chosen: Array = None
    """Which part of a mixture ran."""


def combine(infos: dict[str, Any], logdensity: Array = None) -> CombinedInfo:
    """The info of a combination."""
    diverging, gradients = jnp.zeros((), bool), jnp.zeros((), jnp.int32)
    for info in infos.values():
        diverging |= jnp.any(statistic(info, "diverging", False))
        gradients += jnp.sum(statistic(info, "gradients", 0), dtype=jnp.int32)
    return CombinedInfo(diverging, gradients, infos, logdensity)


def advance(
    kernel: Kernel, key: Array, logdensity: LogDensity, state: Any, position: PyTree
) -> tuple[Any, Any]:
    """Refresh a part and step it, counting the gradient that refreshing takes."""
    state, info = kernel.step(key, logdensity, kernel.refresh(logdensity, state, position))
    if taken := kernel._refresh_gradients():
        info = info._replace(gradients=info.gradients + taken)
    return state, info


class Combination(Kernel):
    """A kernel made of others, which between them must move every parameter."""

    whole: bool
    """False for a part, which may leave parameters to the other parts, as in random-scan Gibbs."""

    def moved(self) -> set[str] | None:
        """The names that it moves, or None for all."""
        return _moved_by(self.parts())

    def as_part(self) -> Kernel:
        return replace(self, whole=False)  # type: ignore[type-var]

    def require_coverage(self, position: PyTree) -> None:
        if self.whole and (moved := self.moved()) is not None:
            for name in children(position)[0]:
                if name not in moved:
                    raise ValueError(
                        f'"{printable(str(name))}" is in no block of gibbs, so it would never '
                        "move. Give it a kernel."
                    )

    def refresh(self, logdensity: LogDensity, state: Any, position: PyTree) -> Any:
        return state._replace(position=position)


def _moved_by(kernels: Sequence[Kernel]) -> set[str] | None:
    moved = [kernel.moved() if isinstance(kernel, Combination) else None for kernel in kernels]
    return None if None in moved else {name for names in moved for name in names or ()}


def _as_part(kernel: Kernel) -> Kernel:
    return kernel.as_part() if isinstance(kernel, Combination) else kernel


@dataclass(frozen=True)
class _OfTheSamePosition(Combination):
    kernels: tuple[Kernel, ...]
    whole: bool = field(default=True, kw_only=True)

    def parts(self) -> tuple[Kernel, ...]:
        return self.kernels

    def _takes_any_coordinates(self) -> bool:
        return all(kernel._takes_any_coordinates() for kernel in self.kernels)

    def validate(self, position: PyTree, supports: PyTree) -> None:
        super().validate(position, supports)
        self.require_coverage(position)

    def init(self, logdensity: LogDensity, position: PyTree) -> CombinedState:
        self.require_coverage(position)
        parts = tuple(kernel.init(logdensity, position) for kernel in self.kernels)
        return CombinedState(parts[0].position, parts)


@dataclass(frozen=True)
class Cycle(_OfTheSamePosition):
    def step(
        self, key: Array, logdensity: LogDensity, state: CombinedState
    ) -> tuple[CombinedState, CombinedInfo]:
        position, parts, infos = state.position, [], {}
        keys = jax.random.split(key, len(self.kernels))
        for number, (kernel, part) in enumerate(zip(self.kernels, state.parts, strict=True)):
            part, info = advance(kernel, keys[number], logdensity, part, position)
            position, infos[str(number)] = part.position, info
            parts.append(part)
        return CombinedState(position, tuple(parts)), combine(infos, statistic(info, "logdensity"))


@dataclass(frozen=True)
class Mixture(_OfTheSamePosition):
    weights: tuple[float, ...]

    def moved(self) -> set[str] | None:
        return _moved_by(
            [k for k, weight in zip(self.kernels, self.weights, strict=True) if weight]
        )

    def step(
        self, key: Array, logdensity: LogDensity, state: CombinedState
    ) -> tuple[CombinedState, CombinedInfo]:
        choice_key, key = jax.random.split(key)

        def run(number: int) -> tuple[Any, Any]:
            part = state.parts[number]
            return advance(self.kernels[number], key, logdensity, part, state.position)

        def blank(leaf: Any) -> Array:
            return jnp.full(leaf.shape, np.nan if leaf.dtype.kind == "f" else 0, leaf.dtype)

        numbers = range(len(self.kernels))
        runs = [Program(run, number) for number in numbers]  # traced once
        blanks = {str(n): jax.tree.map(blank, runs[n].eval_shape()[1]) for n in numbers}

        def branch(number: int) -> tuple[CombinedState, dict[str, Any]]:
            part, info = runs[number]()
            parts = (*state.parts[:number], part, *state.parts[number + 1 :])
            infos = blanks | {str(number): info}
            return varying_like((CombinedState(part.position, parts), infos), state, key)

        edges = np.cumsum(self.weights)[:-1] / np.sum(self.weights)
        chosen = jnp.sum(jax.random.uniform(choice_key) >= edges, dtype=jnp.int32)
        if varying_axes(chosen):  # There, vmap of a switch fails, where it would compute all too.
            options = [pack_keys(branch(number)) for number in numbers]
            state, infos = unpack_keys(jax.tree.map(lambda *x: lax.select_n(chosen, *x), *options))
        else:
            state, infos = lax.switch(chosen, [lambda n=n: branch(n) for n in numbers])
        return state, combine(infos)._replace(chosen=chosen)


@dataclass(frozen=True)
class Repeat(Combination):
    kernel: Kernel
    times: int

    def parts(self) -> tuple[Kernel, ...]:
        return (self.kernel,)

    def as_part(self) -> Kernel:
        return replace(self, kernel=_as_part(self.kernel))

    def _refresh_gradients(self) -> int:
        return self.kernel._refresh_gradients()

    def _takes_any_coordinates(self) -> bool:
        return self.kernel._takes_any_coordinates()

    def init(self, logdensity: LogDensity, position: PyTree) -> Any:
        return self.kernel.init(logdensity, position)

    def refresh(self, logdensity: LogDensity, state: Any, position: PyTree) -> Any:
        return self.kernel.refresh(logdensity, state, position)

    def step(self, key: Array, logdensity: LogDensity, state: Any) -> tuple[Any, Any]:
        step = Program(lambda key, state: self.kernel.step(key, logdensity, state))

        def body(carry: tuple[Any, Any], key: Array) -> tuple[tuple[Any, Any], None]:
            state, info = step(key, carry[0])
            return varying_like((state, merge_infos(carry[1], info)), carry), None

        keys = jax.random.split(key, self.times)
        nothing = zeros(step.eval_shape(key, state)[1])
        return lax.scan(body, varying_like((state, nothing), state, key), keys)[0]


def _parts(kernels: Sequence[KernelLike], where: str) -> tuple[Kernel, ...]:
    if not kernels:
        raise ValueError(f"{where} needs at least one kernel.")
    return tuple(_as_part(as_kernel(kernel, where)) for kernel in kernels)


def cycle(*kernels: KernelLike) -> Kernel:
    """Apply each kernel in turn. Their statistics are named by number, as in `0.acceptance`.

    >>> from jaxbayes.kernels import mala, random_walk
    >>> kernel = cycle(mala(), random_walk())
    """
    return Cycle(_parts(kernels, "cycle"))


def mixture(kernels: Sequence[KernelLike], weights: Sequence[float] | None = None) -> Kernel:
    """Apply one kernel, picked with probability proportional to its weight (default: equal).

    The kernels that did not run report NaN, or zero for a count. Under `vmap` all of them are
    computed and one result is kept.

    >>> from jaxbayes.kernels import nuts, random_walk
    >>> kernel = mixture([nuts(), random_walk()], [0.9, 0.1])
    """
    parts = _parts(list(kernels), "mixture")
    shares = np.ones(len(parts)) if weights is None else np.asarray(weights, float)
    if shares.shape != (len(parts),):
        raise ValueError(f"mixture has {len(parts)} kernels, but weights has shape {shares.shape}.")
    if not ((shares >= 0).all() and 0 < shares.sum() < np.inf):
        raise ValueError(
            f"weights must be finite, not negative and not all zero, but are {shares.tolist()}."
        )
    return Mixture(parts, tuple(shares.tolist()))


def repeat(kernel: KernelLike, times: int) -> Kernel:
    """Apply a kernel `times` times. The info is the last step's, with counts over all of them.

    >>> from jaxbayes.kernels import random_walk
    >>> kernel = repeat(random_walk(), 10)
    """
    return Repeat(as_kernel(kernel, "repeat"), whole_number("times", times))
