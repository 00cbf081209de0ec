"""Gibbs sampling: each block of parameters is moved by its own kernel, given the rest."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np

from jaxbayes.core.trees import Array, PyTree, children, printable
from jaxbayes.kernels.combinators import Combination, CombinedInfo, CombinedState, advance, combine
from jaxbayes.kernels.contract import Kernel, KernelLike, as_kernel
from jaxbayes.kernels.states import as_position
from jaxbayes.kernels.statistics import statistic
from jaxbayes.target import Target, as_target
from jaxbayes.target.density import LogDensity
from jaxbayes.target.inputs import is_number_list
from jaxbayes.target.supports import mirror

Block = str | tuple[str, ...]


def _names(block: Block) -> tuple[str, ...]:
    return block if isinstance(block, tuple) else (block,)


def block_of(tree: PyTree, block: Block) -> PyTree:
    """The part of a tree that a block's kernel sees."""
    top = children(tree)[0]
    return {name: top[name] for name in block} if isinstance(block, tuple) else top[block]


def _put(tree: PyTree, block: Block, value: PyTree) -> PyTree:
    top, structure = children(tree)
    top.update(value if isinstance(block, tuple) else {block: value})
    return structure.unflatten(top.values())


def _conditional(target: Target, position: PyTree, block: Block) -> Target:
    def function(value: PyTree, *data: PyTree) -> Array:
        return target.function(_put(position, block, value), *data)

    return Target(
        function,
        target.data,
        block_of(mirror(position, target.supports), block),
        lambda value: target.complete(_put(position, block, value)),
        _names(block),
    )


@dataclass(frozen=True)
class Gibbs(Combination):
    blocks: tuple[tuple[Block, Kernel], ...]
    whole: bool = True

    def parts(self) -> tuple[Kernel, ...]:
        return tuple(kernel for _, kernel in self.blocks)

    def moved(self) -> set[str]:
        return {name for block, _ in self.blocks for name in _names(block)}

    def _check_names(self, position: PyTree) -> None:
        known = list(children(position)[0])
        if known == [None]:
            raise ValueError("gibbs needs named parameters, but the position is one array.")
        if unknown := sorted(self.moved() - set(known), key=str):
            raise ValueError(
                f'gibbs has a block for "{printable(str(unknown[0]))}", but the parameters are '
                f"{known}."
            )
        self.require_coverage(position)

    def validate(self, position: PyTree, supports: PyTree) -> None:
        self._check_names(position)
        supports = mirror(position, supports)
        for block, kernel in self.blocks:
            # A lone array is checked under its name, so that an error can give the name.
            lone = not isinstance(block, tuple) and jax.tree_util.all_leaves(
                [block_of(position, block)]
            )
            named = _names(block) if lone and not isinstance(kernel, Gibbs) else block
            kernel.validate(block_of(position, named), block_of(supports, named))

    def init(self, logdensity: LogDensity, position: PyTree) -> CombinedState:
        target = as_target(logdensity)
        self._check_names(position)
        given, position = position, as_position(position)
        leaves = jax.tree.leaves(given, is_leaf=is_number_list)
        if all(isinstance(leaf, jax.Array | np.ndarray | np.generic) for leaf in leaves):
            self.validate(position, target.supports)
        parts = []
        for block, kernel in self.blocks:
            # The kernel sees the block as given, since it knows whether 0 means 0.0.
            parts.append(kernel.init(_conditional(target, position, block), block_of(given, block)))
            position = _put(position, block, parts[-1].position)
        return CombinedState(position, tuple(parts))

    def step(
        self, key: Array, logdensity: LogDensity, state: CombinedState
    ) -> tuple[CombinedState, CombinedInfo]:
        target, position, parts, infos = as_target(logdensity), state.position, [], {}
        keys = jax.random.split(key, len(self.blocks))
        for number, (block, kernel) in enumerate(self.blocks):
            conditional = _conditional(target, position, block)
            part, info = advance(
                kernel, keys[number], conditional, state.parts[number], block_of(position, block)
            )
            position = _put(position, block, part.position)
            parts.append(part)
            infos["+".join(map(str, _names(block)))] = info
        return CombinedState(position, tuple(parts)), combine(infos, statistic(info, "logdensity"))


def gibbs(blocks: Mapping[Block, KernelLike]) -> Kernel:
    """Move each block in turn, under its conditional density given all the others.

    A key is a parameter's name, whose kernel sees that parameter, or a tuple of names, whose
    kernel sees a dict of them. Every parameter must be in a block, here or in another part of the
    same `cycle` or `mixture`. Statistics are named by block, as in `a+b.acceptance`.

    >>> from jaxbayes.kernels import categorical, mala, nuts
    >>> kernel = gibbs({"beta": nuts(), ("a", "b"): mala(), "z": categorical(2)})
    """
    if not isinstance(blocks, Mapping) or not blocks:
        raise ValueError('gibbs needs a dict of blocks, such as {"beta": nuts()}.')
    for block in blocks:
        if not 0 < len(set(_names(block))) == len(_names(block)):
            raise ValueError(f"A block of gibbs must hold distinct names, but one is {block!r}.")
    kernels = [as_kernel(kernel, f"The block {b!r} of gibbs") for b, kernel in blocks.items()]
    return Gibbs(tuple(zip(blocks, kernels, strict=True)))
