"""`train`: check everything on the host, put the parts together, and run the loop."""

import contextlib
import numbers
import os
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from jaxcpc.data.batches import Batches, empty_batch, hold_out
from jaxcpc.data.source import Source
from jaxcpc.models.cpc import CPC
from jaxcpc.models.objective import CPCMetrics, cpc_loss
from jaxcpc.training import checkpoints, identity
from jaxcpc.training.devices import Devices, like, to_host
from jaxcpc.training.folder import RunFolder
from jaxcpc.training.inputs import open_data
from jaxcpc.training.loop import Loop
from jaxcpc.training.run import Run, find_problems
from jaxcpc.training.settings import Settings, count, default_window
from jaxcpc.training.step import TrainState, as_key, cast, key_data, make_step

if TYPE_CHECKING:
    import optax

VALIDATION_BATCHES = 4


def train(
    key: Array,
    model: CPC,
    data: Any,
    *,
    steps: int | None = None,
    batch_size: int | None = None,
    window: int | None = None,
    negatives: str | int = "batch",
    groups: Sequence[Any] | np.ndarray | None = None,
    validation: Any = 0.05,
    learning_rate: float | None = None,
    schedule: str = "cosine",
    clip: float | None = 1.0,
    weight_decay: float = 0.0,
    optimizer: "optax.GradientTransformation | None" = None,
    dtype: str = "float32",
    devices: Sequence[Any] | None = None,
    checkpoint: str | os.PathLike | None = None,
    checkpoint_every: int | None = None,
    progress: bool | None = None,
) -> Run:
    """Train `model` in place on unlabelled data, on every device.

    Args:
        key: Decides the order of the data, the augmentation and the sampled negatives.
        model: Any `CPC`. Where an option is None, `model.recipe()` gives it.
        data: A file or folder; an array with an example a row; or a list of examples, which
            may differ in length. A text example is a string or a list of sentences.
        steps: How many updates to make.
        batch_size: Examples in a batch, over all devices together.
        window: The most time steps of an example in a batch. Longer ones are cut at random.
        negatives: "batch", "same_example", "other_examples", "same_group", or how many to sample.
        groups: For "same_group": one label for each example, or each file in sorted order.
        validation: The share of `data` to hold out, or other data, or None.
        learning_rate: Adam's peak rate.
        schedule: "cosine" or "constant", after a warm-up of a twentieth of the steps.
        clip: The largest norm of a gradient, or None.
        weight_decay: AdamW's.
        optimizer: Any Optax optimiser, in place of the four options above.
        dtype: "float32", or "bfloat16" for mixed precision.
        devices: Default: `jax.devices()`, those of all hosts.
        checkpoint: A folder for the log and the checkpoints. The same call resumes from it.
        checkpoint_every: Steps between checkpoints. Default: about every 30 seconds.
        progress: Whether to show a bar. Default: on a terminal.

    Raises:
        FloatingPointError: If the loss turns NaN. The model and the checkpoints are left intact.
        KeyboardInterrupt: After Ctrl-C, once the model and its folder have the latest weights.

    See docs/cpc.md for an example.
    """
    seed = [int(word) for word in np.asarray(key_data(key))]
    source = open_data(model, data, adapt=True)
    recipe = model.recipe()
    settings = Settings(
        steps=recipe.steps if steps is None else steps,
        batch_size=recipe.batch_size if batch_size is None else batch_size,
        window=default_window(model, source) if window is None else window,
        negatives=negatives,
        learning_rate=recipe.learning_rate if learning_rate is None else learning_rate,
        schedule=schedule,
        clip=clip,
        weight_decay=weight_decay,
        dtype=dtype,
    ).checked()
    if checkpoint_every is not None:
        count("checkpoint_every", checkpoint_every)
    ids = _group_ids(source, groups, settings.negatives)
    batches, held_out = _batches(model, source, validation, ids, seed[0] << 32 | seed[1], settings)
    first_ahead = _check_task(model, batches, settings)

    noise = identity.made_up(batches.read(0, range(batches.size)).inputs)

    spread = Devices(devices, max(batches.size, held_out.size if held_out else 0))
    options: dict[str, Any] = {"negatives": settings.negatives, "axis_name": spread.axis_name}
    chosen = optimizer or settings.optimizer(nnx.state(model, nnx.Param))
    state, step = make_step(key, model, chosen, dtype=dtype, **options)
    record = settings._asdict() | {
        "seed": seed[0] << 32 | seed[1],
        "optimizer": "adamw" if optimizer is None else "custom",
        "data": f"{len(source.names)} examples with checksum {source.fingerprint:08x}",
        "groups": None if ids is None else f"checksum {zlib.crc32(ids.tobytes()):08x}",
        "validation": float(validation) if isinstance(validation, numbers.Real) else 0.0,
    }
    folder = None if checkpoint is None else RunFolder(checkpoint)
    with folder.claimed(model, record) if folder else contextlib.nullcontext():
        history = []
        if folder and checkpoints.saved_steps(folder.checkpoints):
            state = checkpoints.restore(folder.checkpoints, state)
            history = folder.read_log(int(state.step))
        fixed = range(min(held_out.steps_per_epoch, VALIDATION_BATCHES) if held_out else 0)
        loop = Loop(
            state=spread.replicate(state),
            step=spread.compile(step, donate=True),
            evaluate=spread.compile(_evaluator(model, dtype, options)),
            batches=batches,
            validation=[spread.split(held_out.read(n, spread.rows)) for n in fixed if held_out],
            devices=spread,
            folder=folder,
            first_ahead=first_ahead,
            fingerprint=lambda state: identity.fingerprint(
                _updated(nnx.clone(model), state), noise
            ),
            history=history,
        )
        del state
        loop.run(settings.steps, checkpoint_every, progress)
    _updated(model, loop.state)
    if loop.interrupted:
        raise KeyboardInterrupt
    damaged = source.damaged
    if held_out:
        held_out.source.warn_of_damage()
        damaged = damaged | held_out.source.damaged
    loop.warn_once()
    return Run(model, loop.history, find_problems(loop.history), damaged, loop.waiting)


def _updated(model: CPC, state: TrainState) -> CPC:
    trained = state.params, state.buffers
    nnx.update(model, *jax.tree.map(lambda leaf: like(leaf, to_host(leaf).copy()), trained))
    return model


def _group_ids(source: Source, groups: Any, negatives: str | int) -> np.ndarray | None:
    if (groups is None) == (negatives == "same_group"):
        raise ValueError(
            'negatives="same_group" and `groups`, one label an example, go together. '
            "Pass both or neither."
        )
    if groups is None:
        return None
    labels = np.asarray(groups)
    everything = sorted({*source.names, *source.damaged}) if source.damaged else source.names
    if labels.shape == (len(everything),):
        places = {name: index for index, name in enumerate(everything)}
        labels = labels[[places[name] for name in source.names]]
    if labels.shape != (len(source.names),):
        raise ValueError(
            f"groups must hold one label for each of {len(everything)} examples, "
            f"not shape {labels.shape}."
        )
    return np.unique(labels, return_inverse=True)[1].astype(np.int32)[source.owners]


def _batches(
    model: CPC, source: Source, validation: Any, ids: Any, seed: int, settings: Settings
) -> tuple[Batches, Batches | None]:
    options: dict[str, Any] = {"seed": seed, "size": settings.batch_size, "window": settings.window}
    if validation is None or isinstance(validation, numbers.Real):
        share = float(validation or 0)
        if not 0 <= share < 1:
            raise ValueError(f"validation must be a share from 0 up to 1, not {validation}.")
        other, other_ids, (kept, held) = source, ids, hold_out(source, share, **options)
    else:
        other, other_ids = open_data(model, validation), None
        kept, held = np.arange(len(source.sizes)), np.arange(len(other.sizes))
    held_out = Batches(other, held, groups=other_ids, **options) if len(held) else None
    return Batches(source, kept, groups=ids, **options), held_out


def _check_task(model: CPC, batches: Batches, settings: Settings) -> int:
    """Trace the task once, so that bad shapes are refused before a run's folder is made."""
    if settings.negatives == "other_examples" and batches.size < 2:
        raise ValueError('negatives="other_examples" needs at least two examples in a batch.')
    source, ahead = batches.source, []
    window = min(settings.window, int(source.sizes.max()))

    def task(model: CPC, inputs: Array) -> None:
        ahead.append(int(model.pairs(inputs, None, None).ahead.min()))

    nnx.eval_shape(task, nnx.clone(model), jax.numpy.asarray(empty_batch(source, 1, window).inputs))
    return ahead[0]


def _evaluator(model: CPC, dtype: str, options: dict[str, Any]) -> Callable:
    frozen = nnx.clone(model)
    frozen.eval()
    graph = nnx.graphdef(frozen)

    def evaluate(state: TrainState, inputs: Array, lengths: Array, groups: Array) -> CPCMetrics:
        model = nnx.merge(graph, cast(state.params, dtype), state.buffers, copy=True)
        key = as_key(state.key_data)
        return cpc_loss(key, model, inputs, lengths=lengths, groups=groups, **options)[1]

    return evaluate
