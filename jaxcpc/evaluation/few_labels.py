"""The few-label protocol of Hénaff et al. (2019): a deep classifier on the grid of latents."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxcpc.data.arrays import as_labels
from jaxcpc.data.batches import Batch, Batches, empty_batch, fill
from jaxcpc.data.source import Damaged, Source, describe_damage
from jaxcpc.data.streams import Stream
from jaxcpc.models.convolution import Conv
from jaxcpc.models.image import ImageCPC
from jaxcpc.models.layers import LayerNorm
from jaxcpc.models.resnet import Block, Stack
from jaxcpc.training.inputs import open_data
from jaxcpc.training.programs import compiled
from jaxcpc.training.progress import progress_bar
from jaxcpc.training.settings import count, positive
from jaxcpc.training.step import as_key, key_data


class Head(nnx.Module):
    """Residual blocks over the grid, then a linear layer. The paper's has 11 blocks."""

    def __init__(self, grid: tuple[int, ...], classes: int, small: bool, rngs: nnx.Rngs) -> None:
        *cells, width = grid
        stack = Stack(2, 32, width, 1) if small else Stack(11, 1024, 4096, 1)
        self.small, self.norm = small, LayerNorm(width, axes=3)
        self.blocks = nnx.List[Block]()
        for _ in range(stack.blocks):
            self.blocks.append(Block(width, stack, norm=True, gain=0.2 / stack.blocks, rngs=rngs))
            width = stack.width
        # A small network sees too little of the image to tell where a feature lies after pooling.
        inputs = width * int(np.prod(cells)) if small else width
        self.output = Conv(inputs, classes, gain=0.01, rngs=rngs)

    def __call__(self, grid: Array, key: Array | None = None) -> Array:
        grid = self.norm(grid)
        if key is not None:
            # Dropping whole cells is cheap, and no class can rest on one of them.
            grid = grid * jax.random.bernoulli(key, 0.6, (*grid.shape[:3], 1)) / 0.6
        for block in self.blocks:
            grid = block(grid)
        return self.output(grid.reshape(len(grid), -1) if self.small else grid.mean((1, 2)))


class Classifier(nnx.Module):
    """The result of `fine_tune`: its own copy of the CPC model, and a head."""

    def __init__(self, model: ImageCPC, head: Head, classes: tuple) -> None:
        self.model, self.head, self.classes = model, head, classes

    def __call__(self, batch: Array) -> Array:
        """Logits, in the order of `classes`."""
        return self.head(self.model._grid(batch))

    def predict(self, images: Any) -> np.ndarray:
        """The likeliest label of each image, in an array or in a folder's sorted files."""
        source = _complete(open_data(self.model, images))
        logits, size, chosen = compiled(type(self).__call__, self), 64 if self.head.small else 2, []
        for first in range(0, len(source.names), size):
            batch = empty_batch(source, size, 1)
            for row, index in enumerate(range(first, min(first + size, len(source.names)))):
                try:
                    fill(batch, row, source.read(index, 0, 1), timed=False)
                except Damaged as error:
                    source.note_damage(index, error)
            chosen.append(np.asarray(logits(batch.inputs)).argmax(1))
        return np.array(self.classes)[np.concatenate(chosen)[: len(_complete(source).names)]]


def fine_tune(
    key: Array,
    model: ImageCPC,
    images: Any,
    labels: Any,
    *,
    frozen_steps: int = 600,
    steps: int = 300,
    batch_size: int = 32,
    learning_rate: float = 2e-3,
    progress: bool | None = None,
) -> Classifier:
    """Learn to classify images from a few labels. `model` is left as it is.

    A deep classifier first learns on the frozen grid of latents for `frozen_steps`. Then it and
    the encoder learn together for `steps`, which may be 0, at a tenth of the `learning_rate`.
    `images` is as for `train`, with one of `labels` for each.
    """
    if not isinstance(model, ImageCPC):
        raise TypeError(f"fine_tune needs an ImageCPC, not {type(model).__name__}. Use `probe`.")
    source = _complete(open_data(model, images))
    classes, targets = np.unique(as_labels(labels, "labels"), return_inverse=True)
    if np.shape(labels) != (len(source.names),) or len(classes) < 2:
        raise ValueError(
            f"labels must hold one label for each of {len(source.names)} images, of at least two "
            f"kinds, not shape {np.shape(labels)} with {len(classes)} kind(s)."
        )
    frozen_steps, steps = count("frozen_steps", frozen_steps), steps and count("steps", steps)
    rate, key = positive("learning_rate", learning_rate), as_key(key_data(key))
    examples, seed = np.arange(len(targets)), int(key_data(key)[1])
    size = count("batch_size", batch_size)
    batches = Batches(
        source, examples, seed=seed, size=size, window=1, groups=targets, by_group=False
    )

    grid = nnx.eval_shape(ImageCPC._grid, model, jnp.asarray(empty_batch(source, 1, 1).inputs))
    head = Head(grid.shape[1:], len(classes), not model.design.large, nnx.Rngs(key))
    classifier = Classifier(nnx.clone(model), head, tuple(classes.tolist()))
    head_only = nnx.All(nnx.Param, nnx.PathContains("head"))
    with_encoder = nnx.Any(head_only, nnx.All(nnx.Param, nnx.PathContains("encoder")))
    with progress_bar(progress, frozen_steps + steps) as update:
        phase = functools.partial(_phase, key, classifier, batches, update)
        phase(head_only, range(frozen_steps), rate)
        if steps:
            phase(with_encoder, range(frozen_steps, frozen_steps + steps), rate / 10)
    _complete(source)
    return classifier


def _phase(
    key: Array,
    classifier: Classifier,
    batches: Batches,
    update: Any,
    trained: Any,
    steps: range,
    rate: float,
) -> None:
    import optax

    graph, (params, fixed) = nnx.graphdef(classifier), nnx.state(classifier, trained, ...)
    adam = optax.adamw(optax.cosine_decay_schedule(rate, len(steps)), weight_decay=0.1)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), adam)

    @jax.jit
    def step(key: Array, params: Any, moments: Any, fixed: Any, batch: Batch, n: int) -> tuple:
        images, _, labels = batch

        def objective(params: Any) -> Array:
            merged = nnx.merge(graph, params, fixed)
            logits = merged.head(merged.model._grid(images), jax.random.fold_in(key, n))
            smoothed = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[1]), 0.1)
            return optax.softmax_cross_entropy(logits, smoothed).mean()

        loss, gradients = jax.value_and_grad(objective)(params)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, loss

    moments = jax.jit(optimizer.init)(params)
    for n in steps:
        batch = batches.read(n, range(batches.size))
        params, moments, loss = step(key, params, moments, fixed, batch, n)
        if (n + 1) % 50 == 0 or n == steps[-1]:
            if not np.isfinite(loss):
                raise FloatingPointError(f"The loss was {loss} at step {n}. Lower learning_rate.")
            update(n + 1, f"loss {loss:.3f}")
    nnx.update(classifier, params)


def _complete(source: Source) -> Source:
    """Labels go by position, so leaving a file out would shift them."""
    if isinstance(source, Stream):
        raise TypeError("The images must have an order: pass an array, a list or a folder.")
    if source.damaged:
        raise ValueError(describe_damage(source.damaged))
    source.warn_of_damage()
    return source
