"""Kernels made of kernels: in turn, at random, or several times over.

Every part is refreshed just before it steps, so what it caches is never stale.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.kernels import protocol
from jaxbayes.kernels.protocol import Kernel, require_kernel
from jaxbayes.target.density import LogDensity
from jaxbayes.target.inputs import whole_number
from jaxbayes.target.trees import Array, PyTree, children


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


def statistic(info: Any, name: str, default: Any = None) -> Any:
    """A field of any kernel's info."""
    return info.get(name, default) if isinstance(info, Mapping) else getattr(info, name, default)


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
    state, info = kernel.step(
        key, logdensity, protocol.refresh(kernel, logdensity, state, position)
    )
    if getattr(kernel, "uses_gradient", False) and hasattr(info, "gradients"):
        info = info._replace(gradients=info.gradients + 1)
    return state, info


def require_coverage(kernel: Any, position: PyTree) -> None:
    """Refuse a combination that leaves a parameter in no Gibbs block, unless it is only a part."""
    moved = kernel._moved()
    if kernel.whole and moved is not None:
        for name in children(position)[0]:
            if name not in moved:
                raise ValueError(
                    f'"{name}" is in no block of gibbs, so it would never move. Give it a kernel.'
                )


def _moved(kernel: Kernel) -> set[str] | None:
    """The names that a kernel moves, or None for all."""
    return kernel._moved() if hasattr(kernel, "_moved") else None


def _as_part(kernel: Any) -> Kernel:
    """`kernel`, free to leave some parameters to the other parts, as in random-scan Gibbs."""
    if isinstance(kernel, Repeat):
        return replace(kernel, kernel=_as_part(kernel.kernel))
    return replace(kernel, whole=False) if hasattr(kernel, "_moved") else kernel


@dataclass(frozen=True)
class _Combination:
    kernels: tuple[Kernel, ...]
    whole: bool = field(default=True, kw_only=True)

    def _active(self) -> Sequence[Kernel]:
        return self.kernels

    def _moved(self) -> set[str] | None:
        moved = [_moved(kernel) for kernel in self._active()]
        return None if None in moved else {name for names in moved for name in names or ()}

    def _check(self, position: PyTree, supports: PyTree) -> None:
        for kernel in self.kernels:
            protocol.check(kernel, position, supports)
        require_coverage(self, position)

    def init(self, logdensity: LogDensity, position: PyTree) -> CombinedState:
        require_coverage(self, position)
        parts = tuple(kernel.init(logdensity, position) for kernel in self.kernels)
        return CombinedState(parts[0].position, parts)

    def refresh(self, logdensity: LogDensity, state: CombinedState, position: PyTree) -> Any:
        return state._replace(position=position)


@dataclass(frozen=True)
class Cycle(_Combination):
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
class Mixture(_Combination):
    weights: tuple[float, ...]

    def _active(self) -> Sequence[Kernel]:
        return [kernel for kernel, weight in zip(self.kernels, self.weights, strict=True) if weight]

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
        runs = [jax.jit(lambda number=number: run(number)) for number in numbers]  # traced once
        blanks = {str(n): jax.tree.map(blank, runs[n].eval_shape()[1]) for n in numbers}

        def branch(number: int) -> tuple[CombinedState, dict[str, Any]]:
            part, info = runs[number]()
            parts = (*state.parts[:number], part, *state.parts[number + 1 :])
            return CombinedState(part.position, parts), blanks | {str(number): info}

        edges = np.cumsum(self.weights)[:-1] / np.sum(self.weights)
        chosen = jnp.sum(jax.random.uniform(choice_key) >= edges, dtype=jnp.int32)
        state, infos = lax.switch(chosen, [lambda n=n: branch(n) for n in numbers])
        return state, combine(infos)._replace(chosen=chosen)


@dataclass(frozen=True)
class Repeat:
    kernel: Kernel
    times: int

    @property
    def uses_gradient(self) -> bool:
        return getattr(self.kernel, "uses_gradient", False)

    def _moved(self) -> set[str] | None:
        return _moved(self.kernel)

    def _check(self, position: PyTree, supports: PyTree) -> None:
        protocol.check(self.kernel, position, supports)

    def init(self, logdensity: LogDensity, position: PyTree) -> Any:
        return self.kernel.init(logdensity, position)

    def refresh(self, logdensity: LogDensity, state: Any, position: PyTree) -> Any:
        return protocol.refresh(self.kernel, logdensity, state, position)

    def step(self, key: Array, logdensity: LogDensity, state: Any) -> tuple[Any, Any]:
        step = jax.jit(lambda key, state: self.kernel.step(key, logdensity, state))

        def body(carry: tuple[Any, Any], key: Array) -> tuple[tuple[Any, Any], None]:
            state, info = step(key, carry[0])
            return (state, protocol.merge_infos(carry[1], info)), None

        nothing = jax.tree.map(jnp.zeros_like, step.eval_shape(key, state)[1])
        return lax.scan(body, (state, nothing), jax.random.split(key, self.times))[0]


def _parts(kernels: Sequence[Kernel], where: str) -> tuple[Kernel, ...]:
    if not kernels:
        raise ValueError(f"{where} needs at least one kernel.")
    for kernel in kernels:
        require_kernel(kernel, where)
    return tuple(map(_as_part, kernels))


def cycle(*kernels: Kernel) -> Kernel:
    """Apply each kernel in turn. Their statistics are named by number, as in `0.acceptance`.

    >>> from jaxbayes.kernels import mala, random_walk
    >>> kernel = cycle(mala(), random_walk())
    """
    return Cycle(_parts(kernels, "cycle"))


def mixture(kernels: Sequence[Kernel], weights: Sequence[float] | None = None) -> Kernel:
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


def repeat(kernel: Kernel, times: int) -> Kernel:
    """Apply a kernel `times` times. The info is the last step's, with counts over all of them.

    >>> from jaxbayes.kernels import random_walk
    >>> kernel = repeat(random_walk(), 10)
    """
    require_kernel(kernel, "repeat")
    return Repeat(kernel, whole_number("times", times))
