"""From a user's module and raw data to a checked task that a method can solve."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxbayes.core.batches import padded
from jaxbayes.core.compile import Program
from jaxbayes.nn import inputs as reading
from jaxbayes.nn import likelihoods, network, priors, tracing
from jaxbayes.nn.inputs import Units
from jaxbayes.nn.objective import Data, LogPosterior, Rows
from jaxbayes.nn.tracing import Forward

_MOST_FEATURES = 2**28  # values; beyond this the fixed part of a network is recomputed


class Coding(NamedTuple):
    """How raw inputs and targets relate to the network's."""

    example: Any  # the inputs, with no rows
    input_units: list[Units | None]
    target_units: Units
    columns: list[str] | None
    dtype: str
    flat_targets: bool  # one target a row or step, so predictions have no axis for it


class Task(NamedTuple):
    objective: LogPosterior
    data: Data
    start: np.ndarray  # the module's own weights, as a position
    trained: bool  # whether those weights have been trained
    coding: Coding
    module: Any  # our copy
    inputs: Any  # as the network takes them, in the order of `data.rows`
    mask_input: int | None  # which input also masks the targets

    def with_fixed_scales(self) -> "Task":
        return self._replace(objective=dataclasses.replace(self.objective, learn_scale=False))


def prepare(
    module: Any,
    x: Any,
    y: Any,
    *,
    likelihood: str = "gaussian",
    bayesian: Any = None,
    prior: priors.Prior | priors.LogPrior | None = None,
    noise: Any = None,
    mask: Any = None,
    standardize: bool | None = None,
) -> Task:
    family = likelihoods.choose(likelihood, noise)
    if not (prior is None or isinstance(prior, priors.Prior) or callable(prior)):
        raise TypeError(f"prior must be nn.Prior(...) or a function of the weights: {prior!r}.")
    module = network.evaluation_copy(module)
    net, arrays = network.split(module, bayesian)
    if not net.size:
        names = ", ".join(leaf.name for leaf in net.leaves[:8])
        raise ValueError(
            f"No weight is Bayesian. Pass a filter that matches some of: {names}, ... such as "
            'bayesian=nnx.PathContains("head"). Pretrained BERT weights are fixed by default.'
        )
    trained = network.looks_trained(net.leaves, arrays)
    all_chosen = len(net.chosen) >= len(jax.tree.leaves(nnx.state(module, nnx.Param)))
    dtype = jnp.result_type(np.float32, *(leaf.dtype for leaf in net.weights)).name

    raw = _as_columns(net, reading.read_inputs(x), dtype)
    # Weights that were trained, or that stay fixed, expect the inputs as they are.
    rescale = all_chosen and not trained if standardize is None else standardize
    input_units = _input_units(net, raw, dtype, rescale)
    inputs = reading.convert(raw, input_units, dtype)
    whole = checked_forward(module, net, inputs)
    shape = family.target_shape(whole.output_shape)
    targets, counts = reading.read_targets(y, mask, raw, shape, classes(family, whole))

    # A fixed shuffle, so that data sorted by label gives mixed minibatches.
    order = np.random.default_rng(0).permutation(len(targets))
    inputs, targets, counts = jax.tree.map(lambda a: a[order], (inputs, targets, counts))
    sample = min(1024, tracing.rows_at_once(whole.widest(whole=True) // 8 + 1, len(order)))
    network.measure_batch_statistics(module, jax.tree.map(lambda a: a[:sample], inputs))
    weights, fixed = net.separate(network.split(module, bayesian)[1])
    forward, features = _staged(whole, fixed, inputs)

    has_ids = any(unit is None for unit in input_units)
    outputs = _outputs(forward, weights, fixed, features, order) if trained or has_ids else None
    target_units, log_unit = Units.identity(), np.zeros(1)
    if family.name == "gaussian":
        spread = Units.of(targets, counts)
        if standardize or (standardize is None and not _explains(outputs, targets, counts, spread)):
            target_units = spread
        unit = _known_noise(noise, shape[-1]) if family.noise == "known" else spread.scale
        log_unit = np.log(unit / target_units.scale)
        targets = np.where(counts, target_units.apply(targets), 0)

    gaussian = prior if isinstance(prior, priors.Prior) else priors.Prior()
    mean, scale = priors.moments(gaussian, module, forward, weights)
    start = (network.flatten(weights) - mean) / scale
    if family.noise == "learned":
        start = np.append(start, np.full(shape[-1], np.log(0.5)))
    # A vague prior must not make the optimiser's steps, which are in its units, too long.
    stride = np.ones_like(start)
    usual = priors.moments(priors.Prior(scale=1.0), module, forward, weights)[1]
    stride[: net.size] = np.sqrt(np.minimum(usual / scale, 1))
    custom = None if isinstance(prior, priors.Prior) else prior
    rows = Rows(features, working(targets), working(counts.astype(float)))
    data = Data(rows, fixed, *map(working, (mean, scale, log_unit, stride)))
    flat = family.name == "gaussian" and shape[-1] == 1
    return Task(
        LogPosterior(forward, family, gaussian.learn_scale, custom),
        data,
        working(start),
        network.looks_trained(net.weights, weights),
        Coding(reading.blank(raw), input_units, target_units, reading.column_names(x), dtype, flat),
        module,
        inputs,
        reading.target_mask_input(raw, shape, family.name == "categorical"),
    )


def narrowed(task: Task, leaves: list[int], position: np.ndarray) -> tuple[Task, np.ndarray]:
    """The task, and the position in it, with all but `leaves` fixed at `position`."""
    objective, data = task.objective, task.data
    old = objective.forward.network
    if tuple(leaves) == old.chosen:
        return task, position
    new = old.choosing(leaves)
    _, fixed = new.separate(old.join(old.unflatten(objective.weights(position, data)), data.fixed))
    kept = np.repeat([i in leaves for i in old.chosen], [leaf.size for leaf in old.weights])
    with_noise = np.append(kept, np.ones(position.size - kept.size, bool))
    forward, features = _staged(Forward.of(new, task.inputs), fixed, task.inputs)
    data = Data(
        data.rows._replace(features=features),
        fixed,
        data.prior_mean[kept],
        data.prior_scale[kept],
        data.log_unit,
        data.stride[with_noise],
    )
    objective, position = dataclasses.replace(objective, forward=forward), position[with_noise]
    return task._replace(objective=objective, data=data, start=position), position


def _staged(forward: Forward, fixed: Any, inputs: Any) -> tuple[Forward, Any]:
    if forward.feature_size * len(jax.tree.leaves(inputs)[0]) > _MOST_FEATURES:
        forward = dataclasses.replace(forward, staged=False)
    return forward, tracing.all_features(forward, fixed, inputs)


def working(array: Any) -> np.ndarray:
    """`array` in JAX's current precision."""
    array = np.asarray(array)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def classes(family: likelihoods.Likelihood, forward: Forward) -> int | None:
    return max((2, *forward.output_shape[-1:])) if family.name == "categorical" else None


def checked_forward(module: Any, net: network.Network, inputs: Any) -> Forward:
    """Trace the network on these inputs, and say plainly if it cannot take them."""
    try:
        forward = Forward.of(net, inputs)
    except TypeError as error:
        shapes = jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", inputs)
        raise ValueError(
            f"The module cannot take x, which is {shapes}. Check its input width. It said: {error}"
        ) from error
    if hasattr(module, "_check_inputs"):
        network.call(module._check_inputs, inputs)
    return forward


def _accepts(net: network.Network, inputs: Any) -> bool:
    try:
        with warnings.catch_warnings(action="error"):
            Forward.of(net, inputs)
    except (TypeError, ValueError, IndexError, Warning):
        return False
    return True


def _as_columns(net: network.Network, raw: Any, dtype: str) -> Any:
    """A vector is one feature for each row, unless the module wants a vector."""
    if isinstance(raw, np.ndarray) and raw.ndim == 1:
        return raw[:, None] if _accepts(net, raw[:1, None].astype(dtype)) else raw
    return raw


def _input_units(net: network.Network, raw: Any, dtype: str, rescale: bool) -> list[Units | None]:
    arrays, structure = jax.tree.flatten(raw)
    row = [
        array[:1].astype(dtype if array.dtype.kind == "f" else working(array[:1]).dtype)
        for array in arrays
    ]
    units: list[Units | None] = []
    for i, array in enumerate(arrays):
        measured = array.dtype.kind == "f"
        if not measured and len(arrays) == 1:
            # Whole numbers are measurements if the module takes fractions, and ids if it does not.
            as_floats = [*row[:i], row[i].astype(dtype), *row[i + 1 :]]
            measured = _accepts(net, jax.tree.unflatten(structure, as_floats))
        if not measured:
            units.append(None)
        elif not rescale or reading.is_mask(array, raw):
            units.append(Units.identity())
        else:
            mask = reading.padding_mask(raw, array.shape[:2])
            axes = (1,) * (array.ndim - 2)
            if mask is not None and not axes:  # one series: its steps share their units
                units.append(Units.of(array[mask > 0]))
            else:
                counts = None if mask is None else mask.reshape(mask.shape + axes)
                units.append(Units.of(array, counts))
    return units


def _outputs(
    forward: Forward, weights: Any, fixed: Any, features: Any, order: np.ndarray
) -> np.ndarray:
    """The module's own outputs for the first batch, having checked them for every row."""
    program = Program(Forward.outputs, forward)
    size = tracing.rows_at_once(forward.widest(), len(order))
    first = None
    for index, (batch, real) in enumerate(padded(features, size)):
        outputs = np.asarray(program(weights, fixed, batch))[:real]
        bad = ~np.isfinite(outputs.reshape(real, -1)).all(axis=1)
        if bad.any():
            raise ValueError(
                f"The module's output for row {order[index * size + bad.argmax()]} of x is not "
                "finite. Look for an id outside an embedding table, or a NaN among the weights."
            )
        first = outputs if first is None else first
    assert first is not None
    return first


def _explains(outputs: np.ndarray | None, targets: Any, counts: Any, spread: Units) -> bool:
    """Whether the module already predicts the raw targets, clearly better than their mean does."""
    if outputs is None:
        return False
    targets, counts = targets[: len(outputs)], counts[: len(outputs)]
    means = outputs.reshape(*targets.shape[:-1], -1)[..., : targets.shape[-1]]
    errors = spread.apply(means) - spread.apply(targets)
    return bool(np.sum(errors**2 * counts) < 0.9 * np.sum(spread.apply(targets) ** 2 * counts))


def _known_noise(noise: Any, width: int) -> np.ndarray:
    values = np.asarray(noise, np.float64).ravel()
    if values.size not in (1, width) or not np.all((values > 0) & np.isfinite(values)):
        raise ValueError(
            f"noise must be a positive standard deviation, or one for each of the {width} outputs, "
            f"not {noise!r}. Leave it out to learn it."
        )
    return np.broadcast_to(values, width)
