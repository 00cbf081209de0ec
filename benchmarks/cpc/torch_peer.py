"""Audio "v1" and image "small" as a PyTorch user would write them, with our model's weights."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx
from torch import Tensor, nn
from torch.nn import functional as F

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


def _weight(values: Any) -> nn.Parameter:
    return nn.Parameter(torch.tensor(np.ascontiguousarray(values[...])))


def _conv(ours: Any, padding: Any = 0) -> nn.Module:
    """One of our layers. A dense one becomes a 1 × 1 convolution."""
    kernel = np.asarray(ours.kernel[...])
    kernel = kernel[None, None] if kernel.ndim == 2 else kernel
    *size, inputs, outputs = kernel.shape
    kind = nn.Conv1d if len(size) == 1 else nn.Conv2d
    layer = kind(inputs, outputs, tuple(size), ours.stride, padding, bias=ours.bias is not None)
    layer.weight = _weight(np.moveaxis(kernel, (-1, -2), (0, 1)))
    if ours.bias is not None:
        layer.bias = _weight(ours.bias)
    return layer


def _trainer(
    modules: list[nn.Module], loss: Callable[[], Tensor], compiled: bool
) -> Callable[[], float]:
    loss = torch.compile(loss) if compiled else loss
    weights = [w for w in nn.ModuleList(modules).to(DEVICE).parameters() if w.requires_grad]
    optimizer = torch.optim.Adam(weights, 2e-4, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        return value.item()

    return step


def audio_step(model: Any, batch: np.ndarray, *, compiled: bool = False) -> Callable[[], float]:
    encoder = nn.Sequential()
    for layer in model.encoder.layers:
        # Padding both sides and dropping the end is cheaper than a padded copy.
        encoder.extend([_conv(layer, layer.padding[0][0]), nn.ReLU(inplace=True)])
    gru, heads = nn.GRU(512, 256, batch_first=True), nn.Linear(256, 12 * 512, bias=False)
    gru.weight_ih_l0 = _weight(model.context.inputs.kernel[...].T)
    gru.weight_hh_l0 = _weight(model.context.recurrent[...].T)
    gru.bias_ih_l0 = _weight(model.context.inputs.bias)
    gru.bias_hh_l0 = nn.Parameter(torch.zeros(768), requires_grad=False)
    heads.weight = _weight(model.predictor.matrices.kernel[...].T)
    waves, size, time = torch.tensor(batch, device=DEVICE), len(batch), batch.shape[1] // 160
    example, start, ahead = np.indices((size, time, 12)).reshape(3, -1)
    real = torch.tensor(np.flatnonzero(start + ahead + 1 < time), device=DEVICE)
    positives = torch.tensor(example * time + start + ahead + 1, device=DEVICE)[real]

    def loss() -> Tensor:
        latents = encoder(waves[:, None])[:, :, :time].transpose(1, 2)
        predictions = heads(gru(latents)[0]).reshape(-1, 512).index_select(0, real)
        return F.cross_entropy(predictions @ latents.reshape(-1, 512).T, positives)

    return _trainer([encoder, gru, heads], loss, compiled)


def _each_direction(directions: Any) -> list[Any]:
    graph, states = nnx.split(directions.stacked)
    return [nnx.merge(graph, jax.tree.map(lambda x, n=n: x[n], states)) for n in range(4)]


def image_step(
    model: Any, batch: np.ndarray, *, channels_last: bool, compiled: bool = False
) -> Callable[[], float]:
    block = model.encoder.blocks[0]
    stem, shortcut, targets = (
        _conv(model.encoder.stem, 1),
        _conv(block.shortcut),
        _conv(model.targets),
    )
    branch = nn.Sequential()
    for layer, padding in zip(block.layers, (0, 1, 0), strict=True):
        branch.extend([nn.GroupNorm(1, 32), nn.ReLU(inplace=True), _conv(layer, padding)])
    contexts = []
    for context in _each_direction(model.context):
        first, _, across, down, _, last = context.blocks[0].layers
        contexts.append(
            nn.Sequential(
                _conv(first), nn.ReLU(inplace=True), _conv(across, (0, 1)),
                nn.ZeroPad2d((0, 0, 1, 0)), _conv(down), nn.ReLU(inplace=True), _conv(last),
            )
        )  # fmt: skip
    heads = [_conv(predictor.matrices) for predictor in _each_direction(model.predictor)]
    modules = [stem, shortcut, targets, branch, *contexts, *heads]
    layout = torch.channels_last if channels_last else torch.contiguous_format
    nn.ModuleList(modules).to(memory_format=layout)
    images, size = torch.tensor(batch, device=DEVICE), len(batch)
    cells = torch.arange(size * 36, device=DEVICE).reshape(size, 6, 6)
    turned = [cells.rot90(-turn, (1, 2)) for turn in range(4)]
    positives = torch.cat([each[:, ahead:].reshape(-1) for each in turned for ahead in (2, 3)])

    def loss() -> Tensor:
        maps = stem(4 * images.unfold(1, 8, 4).unfold(2, 8, 4).reshape(-1, 1, 8, 8) - 2)
        latents = F.relu(branch(maps) + shortcut(maps[:, :, ::2, ::2])).mean((2, 3))
        grid = latents.reshape(size, 6, 6, 64).permute(0, 3, 1, 2)
        queries = []
        for turn, (context, head) in enumerate(zip(contexts, heads, strict=True)):
            inputs = grid.rot90(-turn, (2, 3))[:, :, :4].contiguous(memory_format=layout)
            predictions = head(F.relu(inputs + context(inputs))).permute(0, 2, 3, 1)
            queries += [predictions[..., :32], predictions[:, :3, :, 32:]]
        keys = targets(grid).permute(0, 2, 3, 1).reshape(-1, 32)
        return F.cross_entropy(torch.cat([q.reshape(-1, 32) for q in queries]) @ keys.T, positives)

    return _trainer(modules, loss, compiled)
