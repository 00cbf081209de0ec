"""CPC on a grid of image patches, after van den Oord et al. (2018) and Hénaff et al. (2019)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxcpc.models.convolution import Conv
from jaxcpc.models.cpc import CPC, Pairs, Recipe, choose_preset
from jaxcpc.models.layers import Predictor
from jaxcpc.models.patches import Augmentation, augment, cut
from jaxcpc.models.perceptrons import Perceptron
from jaxcpc.models.resnet import MaskedContext, ResNet, Stack


class Design(NamedTuple):
    """Everything in which the presets differ."""

    side: int
    channels: int
    patch: int
    stride: int
    augmentation: Augmentation
    stem: tuple[int, int, int]
    """Width, kernel size and stride."""
    stacks: tuple[Stack, ...]
    """Without any, the encoder and the context are perceptrons of the stem's width."""
    norm: bool
    large: bool
    """Max-pool after the stem, and recompute blocks in the backward pass."""
    context: tuple[int, int]
    """Width and blocks."""
    directions: int
    skip: int
    steps: int
    target_features: int | None = None
    scale: float = 1.0
    temperature: float | None = None
    """With one, a second augmented view is predicted, and scores are cosines over this."""


_FIRST_STACKS = Stack(3, 64, 256, 1), Stack(4, 128, 512, 2)
V1 = Design(
    side=256, channels=1, patch=64, stride=32, augmentation=Augmentation(margin=4),
    stem=(64, 7, 2), stacks=(*_FIRST_STACKS, Stack(23, 256, 1024, 2)), norm=False, large=True,
    context=(256, 5), directions=1, skip=1, steps=5,
)  # fmt: skip
V2 = Design(
    side=260, channels=3, patch=80, stride=36,
    augmentation=Augmentation(margin=8, jitter=0.4, drop_colour=1.0, warp=0.2),
    stem=(64, 7, 2), stacks=(*_FIRST_STACKS, Stack(46, 512, 4096, 2)), norm=True, large=True,
    context=(256, 5), directions=4, skip=2, steps=3, target_features=64, scale=0.1,
)  # fmt: skip


def _small(image_shape: Sequence[int]) -> Design:
    """A grid of 6 × 6 or 7 × 7 patches that overlap by half, of 8 or of 16 pixels."""
    height, width, channels = (*image_shape, 1)[:3]
    stride = 4 if max(height, width) < 48 else 8
    side = stride * min(max(round(max(height, width) / stride), 7), 8)
    return Design(
        side=side, channels=channels, patch=2 * stride, stride=stride,
        augmentation=Augmentation(jitter=0.2, drop_colour=0.5),
        stem=(32, stride, stride // 2), stacks=(Stack(1, 32, 64, 2),), norm=True, large=False,
        context=(32, 1), directions=4, skip=1, steps=2, target_features=32,
    )  # fmt: skip


def _tiny(image_shape: Sequence[int]) -> Design:
    """A grid of 3 × 3 patches of half the image's side. Each edge predicts the opposite one."""
    height, width, channels = (*image_shape, 1)[:3]
    stride = min(max(round(max(height, width) / 4), 4), 8)
    return Design(
        side=4 * stride, channels=channels, patch=2 * stride, stride=stride,
        augmentation=Augmentation(jitter=0.2, drop_colour=0.5, affine=0.15),
        stem=(96, 2 * stride, 2 * stride), stacks=(), norm=True, large=False, context=(96, 1),
        directions=4, skip=1, steps=1, target_features=32, temperature=0.15,
    )  # fmt: skip


def _networks(design: Design, rngs: nnx.Rngs) -> tuple[nnx.Module, list[nnx.Module], int]:
    """The encoder, a context for each direction, and the width of both."""
    (width, kernel, stride), turns = design.stem, range(design.directions)
    if not design.stacks:
        first = Conv(design.channels * kernel**2, width, rngs=rngs)
        rows = [Conv(width, width, (1, 3), rngs=rngs) for _ in turns]
        contexts: list[nnx.Module] = [Perceptron(row, flatten=False, rngs=rngs) for row in rows]
        return Perceptron(first, flatten=True, rngs=rngs), contexts, width
    stem = Conv(design.channels, width, (kernel, kernel), stride=stride, rngs=rngs)
    large, features = design.large, design.stacks[-1].width
    encoder = ResNet(stem, design.stacks, pool=large, norm=design.norm, remat=large, rngs=rngs)
    return encoder, [MaskedContext(features, *design.context, rngs=rngs) for _ in turns], features


class Directions(nnx.Module):
    """Like modules, one for each direction, run as one: module d gets `inputs[d]`.

    Their weights are stacked, which compiles much faster than one module after another.
    """

    def __init__(self, modules: Sequence[nnx.Module]) -> None:
        states = jax.tree.map(_stack, *map(nnx.state, modules))
        self.stacked = nnx.merge(nnx.graphdef(modules[0]), states)

    def __call__(self, inputs: Array) -> Array:
        graph, states = nnx.split(self.stacked)
        return jax.vmap(lambda state, each: nnx.merge(graph, state)(each))(states, inputs)


def _stack(*arrays: Array) -> Array:
    """On the host where possible, which compiles nothing."""
    traced = isinstance(arrays[0], jax.core.Tracer)
    return jnp.stack(arrays) if traced else jnp.asarray(np.stack(arrays))


def _turn(grid: Any, quarters: int) -> Any:
    """Turn clockwise, so that predicting downwards goes down, right, up and left in turn."""
    return (np if isinstance(grid, np.ndarray) else jnp).rot90(grid, -quarters, (1, 2))


def _unit(vectors: Array) -> Array:
    return vectors * jax.lax.rsqrt((vectors**2).sum(-1, keepdims=True) + 1e-8)


class ImageCPC(CPC):
    """CPC on images of shape (batch, height, width, channels), or (batch, height, width).

    Pixels are unsigned integers, or floats from 0 to 1. The model resizes images to its own
    square size, and converts between grey and colour.

    `encoder` maps patches (count, size, size, channels) to (count, D). `context` and `predictor`
    work on (directions, batch, rows, columns, ·): the grid turned so that each direction of
    prediction (down, right, up, left) points down.

    Args:
        preset: "tiny", for images of up to about 16 pixels; "small"; or the papers' "v1" or "v2".
        image_shape: Of your images. Our presets size themselves from it, and the papers' do not.

    >>> model = ImageCPC(image_shape=(28, 28), rngs=nnx.Rngs(0))
    >>> latents, contexts = nnx.jit(ImageCPC.encode)(model, np.zeros((2, 28, 28), np.uint8))
    >>> latents.shape, contexts.shape
    ((2, 6, 6, 64), (2, 6, 6, 4, 64))
    """

    def __init__(
        self, preset: str = "small", *, image_shape: Sequence[int] = (32, 32, 3), rngs: nnx.Rngs
    ) -> None:
        if len(image_shape) not in (2, 3) or min(image_shape) < 1:
            raise ValueError(
                f"image_shape must be (height, width) or (height, width, channels), "
                f"not {tuple(image_shape)}."
            )
        sizes = [int(size) for size in image_shape]
        presets = {"tiny": _tiny(sizes), "small": _small(sizes), "v1": V1, "v2": V2}
        self.preset, self.design = preset, choose_preset(presets, preset, "image")
        design = self.design
        height, width = (design.side, design.side) if design.large else image_shape[:2]
        shrink = max(max(height, width) / design.side, 1)
        self.image_shape = math.ceil(height / shrink), math.ceil(width / shrink), design.channels
        encoder, contexts, features = _networks(design, rngs)
        targets = design.target_features or features
        turns = range(design.directions)
        options = {"steps": design.steps, "skip": design.skip, "scale": design.scale}
        super().__init__(
            encoder,
            Directions(contexts),
            Directions([Predictor(features, targets, **options, rngs=rngs) for _ in turns]),
        )
        self.targets = (
            Conv(features, targets, gain=1.0, rngs=rngs) if design.target_features else None
        )

    def encode(self, batch: ArrayLike) -> tuple[Array, Array]:
        """Latents (batch, rows, columns, D) and contexts (batch, rows, columns, directions, C)."""
        grid = self._grid(batch)
        contexts = self.context(self._turned(grid))
        return grid, jnp.stack([_turn(each, -turn) for turn, each in enumerate(contexts)], axis=3)

    def _grid(self, batch: ArrayLike, keys: Array | None = None) -> Array:
        """Each patch's latent. With `keys`, one an image, the patches are augmented first."""
        images, design = self._pixels(jnp.asarray(batch)), self.design
        if keys is None:
            patches = cut(images, design.patch, design.stride)
        else:
            options = design.patch, design.stride, design.augmentation
            patches = jax.vmap(lambda key, image: augment(key, image, *options))(keys, images)
        latents = self.encoder(4 * patches.reshape(-1, *patches.shape[3:]) - 2)
        return latents.reshape(*patches.shape[:3], -1)

    def _frames(self, batch: Array) -> Array:
        """The patches' latents, row by row."""
        grid = self._grid(batch)
        return grid.reshape(grid.shape[0], -1, grid.shape[-1])

    def features(self, batch: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """The latents' mean: over the grid as in the papers, or for "small" in 3 × 3 regions.

        For "tiny" it is the mean context of each edge.
        """
        grid = self._grid(batch).astype(jnp.float32)
        if self.design.large:
            return grid.mean((1, 2))
        if self.preset == "tiny":
            edges = self.context(self._turned(grid)[:, :, :1]).astype(jnp.float32)
            return jnp.concatenate(list(edges.mean((2, 3))), axis=-1)
        regions = jax.image.resize(grid, (grid.shape[0], 3, 3, grid.shape[-1]), "linear")
        return regions.reshape(grid.shape[0], -1)

    def pairs(self, batch: ArrayLike, lengths: ArrayLike | None, keys: Array | None) -> Pairs:
        grid, skip = self._grid(batch, keys), self.design.skip
        # The last rows have nothing below them to predict, and no context above them needs them.
        predictions = self.predictor(self.context(self._turned(grid)[:, :, : -skip - 1]))
        predictions = predictions.swapaxes(0, 1)
        size, rows, columns, _ = grid.shape
        cells = np.arange(rows * columns).reshape(1, rows, columns)
        turned = np.concatenate([_turn(cells, turn) for turn in range(self.design.directions)])
        queries, positives, ahead = [], [], []
        for step in range(predictions.shape[4]):
            targets = turned[:, skip + step + 1 :]
            chosen = predictions[:, :, : targets.shape[1], :, step]
            queries.append(chosen.reshape(size, targets.size, chosen.shape[-1]))
            positives.append(targets.reshape(-1))
            ahead.append(np.full(targets.size, skip + step + 1))
        if self.design.temperature and keys is not None:
            grid = self._grid(batch, jax.vmap(lambda key: jax.random.fold_in(key, 1))(keys))
        grid = grid if self.targets is None else self.targets(grid)
        if self.design.temperature:
            queries, grid = [_unit(each) / self.design.temperature for each in queries], _unit(grid)
        real = jnp.ones(size, bool) if lengths is None else jnp.asarray(lengths) > 0
        return Pairs(
            queries=jnp.concatenate(queries, axis=1),
            keys=grid.reshape(size, cells.size, -1),
            key_mask=jnp.broadcast_to(real[:, None], (size, cells.size)),
            positives=np.concatenate(positives),
            ahead=np.concatenate(ahead),
        )

    def recipe(self) -> Recipe:
        if self.preset == "tiny":
            return Recipe(steps=2_000, batch_size=32, learning_rate=3e-3)
        if self.preset == "small":
            return Recipe(steps=4_000, batch_size=16, learning_rate=3e-3)
        return Recipe(steps=100_000, learning_rate=2e-4 if self.preset == "v1" else 4e-4)

    def arguments(self) -> dict[str, Any]:
        return {"preset": self.preset, "image_shape": list(self.image_shape)}

    def _turned(self, grid: Array) -> Array:
        return jnp.stack([_turn(grid, turn) for turn in range(self.design.directions)])

    def _pixels(self, images: Array) -> Array:
        given, side, channels = images.shape, self.design.side, self.design.channels
        images = images[..., None] if images.ndim == 3 else images
        if images.ndim != 4 or not (
            images.shape[3] == channels or {images.shape[3], channels} == {1, 3}
        ):
            raise ValueError(
                f"A batch of images must have shape (batch, height, width, {channels}), with "
                f"channels last, not {given}."
            )
        top = 65_535 if images.dtype == jnp.uint16 else 255
        whole = jnp.issubdtype(images.dtype, jnp.integer)
        images = images.astype(jnp.float32) / (top if whole else 1)
        if images.shape[3] != channels:
            images = images.mean(-1, keepdims=True).repeat(channels, -1)
        return jax.image.resize(images, (images.shape[0], side, side, channels), "linear")
