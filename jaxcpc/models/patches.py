"""Cut an image into a grid of patches, and augment each patch on its own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Augmentation(NamedTuple):
    """Random changes that stop a model from matching patches by low-level cues."""

    margin: int = 0
    """Crop each patch by this many pixels at a random place, and pad it back."""
    jitter: float = 0.0
    """Scale each patch's brightness and contrast by up to this share."""
    drop_colour: float = 0.0
    """The chance that a patch keeps one random colour channel only."""
    warp: float = 0.0
    """The most that a patch is sheared or rotated, in radians."""
    affine: float = 0.0
    """In place of the flip, move the whole image by an affine map this far from the identity."""


def cut(images: Array, size: int, stride: int) -> Array:
    """(…, height, width, channels) to (…, rows, columns, size, size, channels)."""

    def windows(array: Array, axis: int) -> list[Array]:
        starts = range(0, array.shape[axis] - size + 1, stride)
        return [jax.lax.slice_in_dim(array, start, start + size, axis=axis) for start in starts]

    rows = jnp.stack(windows(images, -3), axis=-4)
    return jnp.stack(windows(rows, -2), axis=-4)


def augment(key: Array, image: Array, size: int, stride: int, settings: Augmentation) -> Array:
    """One image, with values from 0 to 1, flipped half the time or moved, as augmented patches."""
    flip_key, patch_key = jax.random.split(key)
    if settings.affine:
        image = _move(
            image, settings.affine * jax.random.uniform(flip_key, (2, 3), image.dtype, -1)
        )
    else:
        image = jnp.where(jax.random.bernoulli(flip_key), image[:, ::-1], image)
    grid = cut(image, size, stride)
    patches = grid.reshape(-1, *grid.shape[2:])
    draws = jax.random.uniform(patch_key, (len(patches), 8), patches.dtype)
    patches = jax.vmap(lambda each, patch: _augment_patch(each, patch, settings))(draws, patches)
    return patches.reshape(grid.shape)


def _augment_patch(uniforms: Array, patch: Array, settings: Augmentation) -> Array:
    down, across, brightness, contrast, drop, channel, turn, shear = uniforms
    if settings.warp:
        patch = _warp(patch, settings.warp * (2 * turn - 1), settings.warp * (2 * shear - 1))
    if settings.jitter:
        mean = patch.mean()
        patch = mean + (patch - mean) * (1 + settings.jitter * (2 * contrast - 1))
        patch = patch * (1 + settings.jitter * (2 * brightness - 1))
    if settings.drop_colour and patch.shape[-1] == 3:
        kept = (jnp.arange(3) == jnp.floor(3 * channel)) | (drop >= settings.drop_colour)
        patch = patch * kept[None, None, :]
    if margin := settings.margin:
        start = [(place * (margin + 1)).astype(int) for place in (down, across, 0 * down)]
        size = len(patch) - margin
        patch = jax.lax.dynamic_slice(patch, start, (size, size, patch.shape[-1]))
        sides = (margin // 2, margin - margin // 2)
        patch = jnp.pad(patch, (sides, sides, (0, 0)), constant_values=0.5)
    return patch


def _warp(patch: Array, angle: Array, shear: Array) -> Array:
    centre = (len(patch) - 1) / 2
    down, across = jnp.indices(patch.shape[:2]) - centre
    across = across + jnp.tan(shear) * down
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    places = [centre + cos * down - sin * across, centre + sin * down + cos * across]
    return _resample(patch, places)


def _move(image: Array, change: Array) -> Array:
    """The change's first two columns add to the identity, and its third is a shift in radii."""
    centre = (len(image) - 1) / 2
    down, across = jnp.indices(image.shape[:2]) - centre
    shifts = [row[0] * down + row[1] * across + row[2] * len(image) / 2 for row in change]
    return _resample(image, [centre + down + shifts[0], centre + across + shifts[1]])


def _resample(image: Array, places: list[Array]) -> Array:
    def sample(plane: Array) -> Array:
        return jax.scipy.ndimage.map_coordinates(plane, places, order=1, mode="nearest")

    return jax.vmap(sample, 2, 2)(image)
