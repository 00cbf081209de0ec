"""The image networks: a ResNet-v2 for one patch, and a masked context over the grid."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxcpc.models.convolution import Conv
from jaxcpc.models.layers import LayerNorm


class Stack(NamedTuple):
    """Residual blocks of one size. The first has the stride."""

    blocks: int
    bottleneck: int
    width: int
    stride: int


class Block(nnx.Module):
    """A pre-activation bottleneck (He et al. 2016), with layer norm or with no norm."""

    def __init__(
        self, in_features: int, stack: Stack, *, norm: bool, gain: float, rngs: nnx.Rngs
    ) -> None:
        _, narrow, width, self.stride = stack
        sizes = (in_features, narrow, narrow) if norm else ()
        self.norms = nnx.List([LayerNorm(size, axes=3) for size in sizes])
        self.layers = nnx.List(
            [
                Conv(in_features, narrow, rngs=rngs),
                Conv(narrow, narrow, (3, 3), stride=self.stride, rngs=rngs),
                Conv(narrow, width, gain=gain, rngs=rngs),
            ]
        )
        same = in_features == width
        self.shortcut = None if same else Conv(in_features, width, gain=1.0, rngs=rngs)

    def __call__(self, inputs: Array) -> Array:
        branch = inputs
        for index, layer in enumerate(self.layers):
            branch = layer(jax.nn.relu(self.norms[index](branch) if self.norms else branch))
        inputs = inputs[:, :: self.stride, :: self.stride]
        return branch + (inputs if self.shortcut is None else self.shortcut(inputs))


class ResNet(nnx.Module):
    """Maps patches (count, size, size, channels) to their mean-pooled features, each alone.

    With `remat`, the backward pass recomputes each block, and only its input is kept.
    """

    def __init__(
        self,
        stem: Conv,
        stacks: Sequence[Stack],
        *,
        pool: bool,
        norm: bool,
        remat: bool,
        rngs: nnx.Rngs,
    ) -> None:
        self.stem, self.pool, self.remat = stem, pool, remat
        self.blocks = nnx.List[Block]()
        # Small branches keep a deep network without batch norm stable at the start.
        gain = 2 / sum(stack.blocks for stack in stacks)
        width = stem.kernel.shape[-1]
        for stack in stacks:
            for index in range(stack.blocks):
                sizes = stack._replace(stride=1) if index else stack
                self.blocks.append(Block(width, sizes, norm=norm, gain=gain, rngs=rngs))
                width = stack.width

    def __call__(self, patches: Array) -> Array:
        maps = self.stem(patches)
        if self.pool:
            maps = nnx.max_pool(maps, (3, 3), (2, 2), "SAME")
        for block in self.blocks:
            maps = jax.checkpoint(block)(maps) if self.remat else block(maps)
        return jax.nn.relu(maps).mean((1, 2))


class MaskedContext(nnx.Module):
    """The PixelCNN of Hénaff et al. (2019): a cell sees its own row and the rows above."""

    def __init__(self, features: int, width: int, blocks: int, *, rngs: nnx.Rngs) -> None:
        self.blocks = nnx.List(
            [
                nnx.Sequential(
                    Conv(features, width, rngs=rngs),
                    jax.nn.relu,
                    Conv(width, width, (1, 3), gain=1.0, rngs=rngs),
                    Conv(width, width, (2, 1), padding=((1, 0), (0, 0)), rngs=rngs),
                    jax.nn.relu,
                    Conv(width, features, gain=1 / blocks, rngs=rngs),
                )
                for _ in range(blocks)
            ]
        )

    def __call__(self, grid: Array) -> Array:
        for block in self.blocks:
            grid = grid + block(grid)
        return jnp.maximum(grid, 0)
