"""From a user's module and raw data to a `Task`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxbayes.core.batches import map_batches
from jaxbayes.core.compile import Program
from jaxbayes.core.trees import count_of, take
from jaxbayes.nn import coding as units
from jaxbayes.nn import inputs as reading
from jaxbayes.nn import likelihoods, network, priors, sources, targets, tracing
from jaxbayes.nn.coding import Coding
from jaxbayes.nn.inputs import Block, Units, working
from jaxbayes.nn.likelihoods import Likelihood
from jaxbayes.nn.objective import Data, LogPosterior, Rows
from jaxbayes.nn.task import Stream, Task, staged
from jaxbayes.nn.tracing import Forward
from jaxbayes.target.precision import check_narrowing

_JUDGED_ROWS = 256  # on which a module with no biases shows whether it has been trained


class Needs(NamedTuple):
    """What a method asks of its task."""

    batch_size: int | None = None  # the most rows that it needs at once; None for all
    post_hoc: bool = False  # the module is trained, and must stay as it is
    last_layer: bool = False  # only that is Bayesian


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Turns a block of the user's data into checked rows."""

    module: Any
    network: network.Network
    likelihood: Likelihood
    coding: Coding
    class_weights: np.ndarray | None = None

    def targets(self, shape: tuple[int, ...], block: Block) -> tuple[np.ndarray, np.ndarray]:
        """The raw targets and their weights, for outputs of this shape."""
        values, counts = targets.read(self.likelihood, shape, self.coding.classes, block)
        counts[len(counts) if block.real is None else block.real :] = False
        return values, targets.weighted(counts, values, block.weight, self.class_weights)

    def inputs(self, block: Block) -> Any:
        inputs = self.coding.convert(self.coding.read(block.x), block.row_numbers)
        units.check_values(self.module, self.network, inputs)
        return inputs

    def rows(self, inputs: Any, values: np.ndarray, counts: np.ndarray) -> Rows:
        if self.likelihood.name == "gaussian":
            values = np.where(counts, self.coding.target_units.apply(values), 0)
        return Rows(inputs, working(values), working(counts))

    def __call__(self, shape: tuple[int, ...] | None, block: Block) -> Rows:
        inputs = self.inputs(block)
        shape = units.checked_forward(self.network, inputs).output_shape if shape is None else shape
        rows = self.rows(inputs, *self.targets(shape, block._replace(x=inputs)))
        return take(rows, _shuffle(count_of(rows)))


def _shuffle(rows: int) -> np.ndarray:
    """A fixed shuffle, so that data sorted by label gives mixed minibatches."""
    return np.random.default_rng(0).permutation(rows)


def prepare(
    module: Any,
    x: Any,
    y: Any,
    *,
    likelihood: Any = "gaussian",
    bayesian: Any = None,
    prior: priors.Prior | priors.LogPrior | None = None,
    noise: Any = None,
    mask: Any = None,
    standardize: bool | None = None,
    classes: Any = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    rows: int | None = None,
    validation: Any = None,
    needs: Needs = Needs(),  # noqa: B008 (it is immutable)
    announce: Callable[[str], None] = lambda decision: None,
) -> Task:
    """The options are those of `fit`."""
    family = likelihoods.choose(likelihood, noise)
    if not (prior is None or isinstance(prior, priors.Prior) or callable(prior)):
        raise TypeError(f"prior must be nn.Prior(...) or a function of the weights: {prior!r}.")
    if validation is not None and not (
        isinstance(validation, tuple | list) and len(validation) == 2
    ):
        raise ValueError("validation must be a pair (x, y) of rows that the module has not seen.")
    module = network.evaluation_copy(module)
    net, arrays = network.split(module, bayesian)
    if not net.size:
        names = ", ".join(leaf.name for leaf in net.leaves[:8])
        raise ValueError(
            f"No weight is Bayesian. Pass a filter that matches some of: {names}, ... such as "
            'bayesian=nnx.PathContains("head"). Pretrained BERT weights are fixed by default.'
        )
    all_chosen = len(net.chosen) >= len(jax.tree.leaves(nnx.state(module, nnx.Param)))
    dtype = jnp.result_type(np.float32, *(leaf.dtype for leaf in net.weights)).name

    source = sources.source_of(Block(x, y, mask, sample_weight), rows, needs.batch_size)
    block = source.read(0)
    block = block._replace(x=(raw := units.as_columns(net, block.x, dtype)))
    reading.map_inputs(functools.partial(reading.require_finite, index=block.row_numbers), raw)
    example, columns = reading.blank(raw), reading.column_names(x)
    coding = Coding(
        example, units.raw_units(net, raw, dtype), Units.identity(), columns, dtype, False
    )
    whole = units.checked_forward(net, coding.convert(example))
    if needs.last_layer:
        net = net.choosing(whole.last_layer())
        whole = Forward.of(net, coding.convert(example))
    shape = whole.output_shape
    reader = _Reader(module, net, family, coding)
    reader = _with_classes(
        reader, source, shape, block.y if y is None else y, classes, class_weight
    )
    order = _shuffle(count_of(raw))
    values, counts = take(reader.targets(shape, block), order)
    if not counts.any():
        raise ValueError("Every target has a weight of zero. Check sample_weight and class_weight.")

    # Weights that were trained, or that stay fixed, expect the inputs as they are.
    known = needs.post_hoc or network.looks_trained(net.leaves, arrays)
    fits = known is None and _fits(reader, whole, arrays, raw, order, values, counts)
    trained, coding = bool(known or fits), reader.coding
    if all_chosen and not trained if standardize is None else standardize:
        coding = coding._replace(input_units=units.standard_units(raw, coding.input_units))
    inputs = take(dataclasses.replace(reader, coding=coding).inputs(block._replace(x=raw)), order)
    coding.check_precision(raw)
    if not needs.post_hoc:
        sample = tracing.rows_at_once(whole.widest(whole=True) // 8 + 1, len(order))
        network.measure_batch_statistics(module, take(inputs, slice(sample)))
    weights, fixed = net.separate(network.split(module, bayesian)[1])
    forward, features = staged(whole, fixed, inputs)

    has_ids, outputs = None in coding.input_units, None
    if trained or has_ids:
        numbers = order if block.row_numbers is None else block.row_numbers[order]
        outputs = _outputs(forward, weights, fixed, features, numbers, every_row=has_ids)
    log_unit = np.zeros(1)
    if family.name == "gaussian":
        spread = Units.of(values, counts)
        explained = outputs is not None and units.unexplained(outputs, values, counts, spread) < 0.9
        if not (explained or needs.post_hoc) if standardize is None else standardize:
            coding = coding._replace(target_units=spread)
        known_noise = family.noise == "known"
        unit = units.known_noise(noise, values.shape[-1]) if known_noise else spread.scale
        log_unit = np.log(unit / coding.target_units.scale)
    if coding.target_units.is_identity:
        check_narrowing(values, "y")
    one_target = family.name in ("gaussian", "poisson", "bernoulli") and values.shape[-1] == 1
    reader = dataclasses.replace(reader, coding=coding._replace(flat_targets=one_target))
    if standardize is None and not needs.post_hoc:
        announce(_decision(trained, all_chosen, coding))

    gaussian = prior if isinstance(prior, priors.Prior) else priors.Prior()
    custom = None if isinstance(prior, priors.Prior) else prior
    mean, scale = priors.moments(gaussian, module, forward, weights)
    start = (network.flatten(weights) - mean) / scale
    if family.noise == "learned":
        start = np.append(start, np.full(values.shape[-1], np.log(0.5)))
    # A vague prior must not make the optimiser's steps, which are in its units, too long.
    stride = np.ones_like(start)
    usual = priors.moments(priors.Prior(scale=1.0), module, forward, weights)[1]
    stride[: net.size] = np.sqrt(np.minimum(usual / scale, 1))
    first = reader.rows(features, values, counts)
    stream = Stream(source.blocks, lambda number: reader(shape, source.read(number)))
    total = source.rows if source.blocks > 1 else len(order)
    return Task(
        LogPosterior(forward, family, gaussian.learn_scale, custom, total),
        Data(first, fixed, *map(working, (mean, scale, log_unit, stride))),
        working(start),
        bool(needs.post_hoc or fits or network.looks_trained(net.weights, weights)),
        reader.coding,
        module,
        inputs,
        targets.mask_input(family, raw, counts.shape[1:]),
        stream if source.blocks > 1 else None,
        None if validation is None else reader(None, Block(*validation)),
    )


def _with_classes(
    reader: _Reader, source: sources.Source, shape: tuple[int, ...], y: Any, given: Any, weight: Any
) -> _Reader:
    """The reader, with the classes' labels and weights. Either may take a pass over the data."""
    family, names = reader.likelihood, None
    count = family.classes(shape)
    if count and family.name == "categorical":
        names = targets.class_names(given, y, (block.y for block in source.epoch()), count)
    elif given is not None:
        raise ValueError('classes applies only to likelihood="categorical". Leave it out.')
    reader = dataclasses.replace(reader, coding=reader.coding._replace(classes=names))
    pieces = (reader.targets(shape, block._replace(weight=None)) for block in source.epoch())
    weights = targets.class_weights(weight, names, count, family.name == "bernoulli", pieces)
    return dataclasses.replace(reader, class_weights=weights)


def _fits(
    reader: _Reader, whole: Forward, arrays: Any, raw: Any, order: Any, values: Any, counts: Any
) -> bool:
    """Whether the module, as it is, predicts the targets clearly better than a constant does."""
    net, family, some = whole.network, reader.likelihood, slice(_JUDGED_ROWS)
    inputs = reader.coding.convert(take(raw, order[some]))
    program = functools.partial(Program(network.Network.__call__, net), *net.separate(arrays))
    size = tracing.rows_at_once(whole.widest(whole=True), count_of(inputs))
    outputs, values, counts = map_batches(program, inputs, size), values[some], counts[some]
    if family.name == "custom" or not counts.any():
        return False
    if family.name == "gaussian":
        return units.unexplained(outputs, values, counts, Units.of(values, counts)) < 0.5
    loss = -np.average(family(jnp.asarray(outputs), jnp.zeros(1)).log_density(values), None, counts)
    classes = family.classes(whole.output_shape)
    return bool(loss < 0.8 * family.constant_loss(values, counts, np.zeros(1), classes))


def _outputs(
    forward: Forward, weights: Any, fixed: Any, features: Any, numbers: np.ndarray, every_row: bool
) -> np.ndarray:
    """The module's own outputs for the first batch, having checked them, or `every_row`'s."""
    program = functools.partial(Program(Forward.outputs, forward), weights, fixed)
    size = tracing.rows_at_once(forward.widest(), len(numbers))
    first = take(features, slice(size))
    finite = map_batches(
        lambda batch: np.isfinite(program(batch)).reshape(size, -1).all(axis=1),
        features if every_row else first,
        size,
    )
    if not finite.all():
        raise ValueError(
            f"The module's output for row {numbers[finite.argmin()]} of x is not finite. Look for "
            "an id outside an embedding table, or a NaN among the weights."
        )
    return map_batches(program, first, size)


def _decision(trained: bool, all_chosen: bool, coding: Coding) -> str:
    state = "trained" if trained else "untrained" if all_chosen else "partly fixed"
    inputs = any(unit and not unit.is_identity for unit in coding.input_units)
    scaled = " and ".join(["x"] * inputs + ["y"] * (not coding.target_units.is_identity))
    action = f"standardises {scaled}" if scaled else "leaves x and y in their own units"
    return f"nn.fit took the module for {state}, and {action}. Pass standardize= to decide."
