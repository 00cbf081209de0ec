"""`train`: check everything on the host, put the parts together, and run the loop."""

import contextlib
import numbers
import os
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from jaxcpc.data.batches import Batches
from jaxcpc.data.source import Reading
from jaxcpc.data.streams import OnDemand, Stream, StreamBatches
from jaxcpc.models.cpc import CPC
from jaxcpc.models.objective import CPCMetrics, cpc_loss
from jaxcpc.training import checkpoints, identity
from jaxcpc.training.devices import Devices, like, to_host
from jaxcpc.training.feeding import augmented, group_ids, split_batches
from jaxcpc.training.files import local_path
from jaxcpc.training.folder import RunFolder
from jaxcpc.training.inputs import open_data
from jaxcpc.training.kind import is_path, kind_of
from jaxcpc.training.leaks import find_leaks
from jaxcpc.training.loop import Loop
from jaxcpc.training.run import Run, TrainingWarning, find_problems
from jaxcpc.training.settings import Settings, count, default_steps, default_window
from jaxcpc.training.step import TrainState, as_key, cast, key_data, make_step
from jaxcpc.training.tensorboard import summary_writer, tensorboard_log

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
    negatives: str | int | None = None,
    groups: Sequence[Any] | np.ndarray | None = None,
    validation: Any = 0.05,
    learning_rate: float | None = None,
    schedule: str = "cosine",
    clip: float | None = 1.0,
    weight_decay: float | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    dtype: str = "float32",
    devices: Sequence[Any] | None = None,
    checkpoint: str | os.PathLike | None = None,
    checkpoint_every: int | None = None,
    progress: bool | None = None,
    augment: Callable[[Array, Array], Any] | None = None,
    chunk_size: int | None = None,
    callback: Callable[[Run], Any] | None = None,
    keep_best: bool = False,
    tensorboard: str | os.PathLike | None = None,
    encoding: str | None = None,
) -> Run:
    """Train `model` in place on unlabelled data, on every device.

    Args:
        key: Decides the order of the data, the augmentation and the sampled negatives.
        model: Any `CPC`. Where an option is None, `model.recipe()` gives it.
        data: A file or folder; an array with an example a row; a data frame; a list of examples,
            which may differ in length; a lazy data set, with `len` and an example at each index;
            or any other iterable, of batches. A text example is a string or a list of sentences.
        steps: How many updates to make in all. A finished run goes on if it is given more.
        batch_size: Examples in a batch, over all devices together. An iterable has its own.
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
        devices: Default: those of all hosts, or the one that `jax.default_device` names.
        checkpoint: A folder for the log and the checkpoints. The same call resumes from it.
        checkpoint_every: Steps between checkpoints. Default: about every 30 seconds.
        progress: Whether to show a bar. Default: on a terminal.
        augment: `augment(key, batch)` returns a changed training batch of the same shape. It is
            not compiled, so it may use NumPy, and it sees the padding too.
        chunk_size: Encode this many examples at a time on each device, for a batch that is too
            large for its memory. The gradient stays that of the whole batch, so a run may resume
            with another size. Dropout then draws other masks, and batch norm is refused.
        callback: Gets the `Run` so far, with a copy of the model, whenever the log grows.
            If it returns True, training saves and stops.
        keep_best: Also keep the checkpoint of lowest validation loss, for `load(best=True)`.
        tensorboard: A folder for TensorBoard logs.
        encoding: That of text and CSV files. Default: Unicode, or else Windows-1252 with a warning.

    Raises:
        FloatingPointError: If the loss turns NaN. The model and the checkpoints are left intact.
        KeyboardInterrupt: After Ctrl-C, once the model and its folder have the latest weights.

    See docs/cpc.md for an example.
    """
    high, low = np.asarray(key_data(key)).tolist()
    seed, folder = high << 32 | low, None if checkpoint is None else RunFolder(checkpoint)
    reading = folder.reading(encoding) if folder else Reading(encoding)
    source = open_data(model, data, adapt=True, reading=reading)
    recipe = model.recipe()
    own_size = source.batch_size if isinstance(source, Stream) else recipe.batch_size
    settings = Settings(
        steps=recipe.steps if steps is None else steps,
        batch_size=own_size if batch_size is None else batch_size,
        window=default_window(model, source) if window is None else window,
        negatives=recipe.negatives if negatives is None else negatives,
        learning_rate=recipe.learning_rate if learning_rate is None else learning_rate,
        schedule=schedule,
        clip=clip,
        weight_decay=recipe.weight_decay if weight_decay is None else weight_decay,
        dtype=dtype,
    ).checked()
    if steps is None:
        settings = settings._replace(steps=default_steps(recipe, source, settings))
    _check_options(checkpoint_every, chunk_size, tensorboard, augment=augment, callback=callback)
    ids = group_ids(source, groups, settings.negatives)
    if validation is None or isinstance(validation, numbers.Real):
        validation = float(validation or 0)
    else:
        validation = open_data(model, validation, reading=reading)
    batches, held_out = split_batches(source, validation, ids, seed, settings)
    if keep_best and not (folder and held_out):
        raise ValueError(
            "keep_best needs a `checkpoint` folder and validation data. An iterable, or a few "
            "recordings, give no share to hold out: then pass other data as `validation`."
        )
    noise, ahead = _check_task(model, batches, settings)
    leaks = find_leaks(model, noise, ahead, timed=source.timed)
    for leak in leaks:
        warnings.warn(leak, TrainingWarning, stacklevel=2)

    spread = Devices(devices, max(batches.size, held_out.size if held_out else 0))
    options: dict[str, Any] = {"negatives": settings.negatives, "axis_name": spread.axis_name}
    options["chunk_size"] = chunk_size
    chosen = optimizer or settings.optimizer(nnx.state(model, nnx.Param))
    state, step = make_step(key, model, chosen, dtype=dtype, **options)
    amount = "batches" if isinstance(source, Stream) else f"{len(source.names)} examples"
    record = settings._asdict() | {
        "seed": seed,
        "optimizer": "adamw" if optimizer is None else "custom",
        "data": f"{amount} with checksum {source.fingerprint:08x}",
        "groups": None if ids is None else f"checksum {zlib.crc32(ids.tobytes()):08x}",
        "validation": validation if isinstance(validation, float) else 0.0,
        "augment": None if augment is None else "custom",
    }

    def result(model: CPC, loop: Loop, problems: list[str]) -> Run:
        damaged: dict[str, str] = {}
        for each in (source, held_out.source) if held_out else (source,):
            each.warn_of_damage()
            damaged |= each.damaged
        return Run(model, list(loop.history), leaks + problems, damaged, loop.waiting)

    def report(loop: Loop, rows: list[dict[str, Any]]) -> bool:
        write_rows(rows)
        source.warn_of_damage()
        answer = callback and callback(result(_updated(nnx.clone(model), loop.state), loop, []))
        return answer is True or (getattr(answer, "dtype", None) == np.bool_ and bool(answer))

    with contextlib.ExitStack() as held:
        history, same_data = [], True
        if folder:
            exact = not isinstance(source, OnDemand)
            same_data = held.enter_context(folder.claimed(model, record, exact=exact))
            if checkpoints.saved_steps(folder.checkpoints):
                state = checkpoints.restore(folder.checkpoints, state)
                history = folder.read_log(int(state.step))
        left = range(int(state.step), settings.steps)
        write_rows = held.enter_context(tensorboard_log(tensorboard if left else None, left.start))
        feed = batches.run(left, spread.rows, replay=same_data)
        if augment:
            host_key = jax.random.fold_in(as_key(key_data(key)), 2**31 + spread.rows.start)
            feed = augmented(host_key, augment, feed, left.start, batches.size - spread.rows.start)
        fixed = range(min(held_out.steps_per_epoch, VALIDATION_BATCHES) if held_out else 0)
        loop = Loop(
            state=spread.replicate(state),
            step=spread.compile(step, donate=True),
            evaluate=spread.compile(_evaluator(model, dtype, options)),
            validation=[spread.split(held_out.read(n, spread.rows)) for n in fixed if held_out],
            devices=spread,
            folder=folder,
            first_ahead=int(ahead.min()),
            fingerprint=lambda state: identity.fingerprint(
                _updated(nnx.clone(model), state), noise
            ),
            report=report,
            keep_best=keep_best,
            history=history,
        )
        del state
        loop.run(feed, settings.steps, checkpoint_every, progress)
    _updated(model, loop.state)
    if loop.interrupted:
        raise KeyboardInterrupt
    problems = find_problems(loop.history)
    if (done := int(loop.state.step)) < settings.steps and not loop.stopped:
        problems.append(
            f"The batches ran out after {done} of {settings.steps} steps, before the learning "
            "rate had come down. Set `steps`, or pass something that can be iterated again."
        )
        warnings.warn(problems[-1], TrainingWarning, stacklevel=2)
    loop.warn_once()
    return result(model, loop, problems)


def _check_options(
    checkpoint_every: int | None, chunk_size: int | None, tensorboard: Any, **hooks: Any
) -> None:
    for name, value in (("checkpoint_every", checkpoint_every), ("chunk_size", chunk_size)):
        if value is not None:
            count(name, value)
    for name, hook in hooks.items():
        if hook is not None and not callable(hook):
            raise TypeError(f"{name} must be a function, not {hook!r:.60}.")
    if tensorboard is not None:
        if not is_path(tensorboard):
            raise TypeError(f"tensorboard must be a folder's path, not {tensorboard!r}.")
        local_path(tensorboard)
        summary_writer()


def _updated(model: CPC, state: TrainState) -> CPC:
    trained = state.params, state.buffers
    nnx.update(model, *jax.tree.map(lambda leaf: like(leaf, to_host(leaf).copy()), trained))
    return model


def _check_task(
    model: CPC, batches: Batches | StreamBatches, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Trace the task once, so that bad shapes are refused before a run's folder is made.

    It returns a made-up batch, and how far ahead each prediction for it lies.
    """
    if settings.negatives == "other_examples" and batches.size < 2:
        raise ValueError('negatives="other_examples" needs at least two examples in a batch.')
    source, ahead = batches.source, []
    source = source.head if isinstance(source, OnDemand) else source
    window = min(settings.window, int(source.sizes.max()))
    examples = np.flatnonzero(source.sizes >= window)
    batch = Batches(source, examples, seed=0, size=2, window=window).read(0, range(2))
    noise = kind_of(model).noise(model, batch.inputs[: max(np.count_nonzero(batch.lengths), 1)])

    def task(model: CPC, inputs: Array) -> None:
        ahead.append(model.pairs(inputs, None, None).ahead)

    nnx.eval_shape(task, nnx.clone(model), jax.numpy.asarray(noise))
    return noise, ahead[0]


def _evaluator(model: CPC, dtype: str, options: dict[str, Any]) -> Callable:
    frozen = nnx.clone(model)
    frozen.eval()
    graph = nnx.graphdef(frozen)

    def evaluate(state: TrainState, inputs: Array, lengths: Array, groups: Array) -> CPCMetrics:
        model = nnx.merge(graph, cast(state.params, dtype), state.buffers, copy=True)
        key = as_key(state.key_data)
        return cpc_loss(key, model, inputs, lengths=lengths, groups=groups, **options)[1]

    return evaluate
