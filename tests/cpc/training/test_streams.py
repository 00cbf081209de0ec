"""Training on data made on demand, and the hooks of a real project."""

import itertools
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxcpc
from jaxcpc.data.batches import Batches
from jaxcpc.data.streams import StreamBatches
from jaxcpc.training.feeding import augmented
from jaxcpc.training.inputs import open_data

KEY = jax.random.key(0)
WALKS = np.random.default_rng(0).standard_normal((24, 10, 2), np.float32).cumsum(1)
pytestmark = [
    pytest.mark.filterwarnings("ignore:The loss is stuck", "ignore:The model beats"),
    pytest.mark.usefixtures("quick_compiles"),
]


def fresh(*extra):
    rngs = nnx.Rngs(0)
    encoder = nnx.Sequential(nnx.Linear(2, 4, rngs=rngs), *extra)
    predictor = jaxcpc.Predictor(4, 4, steps=1, rngs=rngs)
    return jaxcpc.CPC(encoder, nnx.Linear(4, 4, rngs=rngs), predictor)


def train(data, model=None, **options):
    options = {"steps": 20, "devices": jax.devices()[:1]} | options
    return jaxcpc.train(KEY, model or fresh(), data, **options)


def batches():
    for step in itertools.count():
        yield np.random.default_rng(step).standard_normal((4, 10, 2)).cumsum(1)


class Noisy:
    """As PyTorch has it: an example and its label, with fresh noise at every reading."""

    def __init__(self, count=24):
        self.count, self.reads, self.generator = count, 0, np.random.default_rng(0)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads += 1
        return WALKS[index % 24] + self.generator.normal(size=(10, 2)), 7


def fed(data, steps, size=4):
    source = open_data(fresh(), data)
    feed = StreamBatches(source, seed=0, size=size, window=10).run(steps, range(size), replay=True)
    return list(feed)


def test_a_lazy_data_set_is_read_afresh_and_only_where_needed():
    data = Noisy(100_000)
    feed = Batches(open_data(fresh(), data), np.array([5]), seed=0, size=1, window=10)
    first, second = (feed.read(step, range(1)).inputs[0] for step in range(2))
    assert abs(first - second).max() > 0
    assert abs(first - WALKS[5]).max() < 5
    assert data.reads < 200


def test_a_loader_starts_again_and_its_batches_are_split_or_padded():
    class Loader:
        def __iter__(self):
            buffer = np.zeros_like(WALKS)
            for rows in (slice(4), slice(4, 10)):
                buffer[: len(WALKS[rows])] = WALKS[rows]
                yield [buffer[: len(WALKS[rows])], np.zeros(len(WALKS[rows]))]

    found = fed(Loader(), range(5))
    assert [np.count_nonzero(batch.lengths) for batch in found] == [4, 4, 2, 4, 4]
    real = np.concatenate([batch.inputs[batch.lengths > 0] for batch in found])
    np.testing.assert_array_equal(real, np.concatenate([WALKS[:10], WALKS[:8]]))


class Batched(Noisy):
    """As a Grain `MapDataset` is after `batch`."""

    def __getitem__(self, index):
        return WALKS[4 * index : 4 * index + 4], np.zeros(4)


class IterableDataset(Noisy):
    """PyTorch's class of this name inherits an index, which it does not use."""

    def __iter__(self):
        assert threading.current_thread() is threading.main_thread()
        return iter(np.split(WALKS, 6))


class DataLoader:
    """PyTorch's gives a list of fields, which may all have the same number of axes."""

    def __init__(self, fields):
        def default_collate(rows):
            return [rows] * fields

        self.collate_fn = default_collate

    def __iter__(self):
        return map(self.collate_fn, np.split(WALKS, 6))


@pytest.mark.parametrize("data", [Batched(6), IterableDataset(), DataLoader(1), DataLoader(2)])
def test_the_batches_of_other_libraries_are_taken_in_order_and_again(data):
    source = open_data(jaxcpc.SequenceCPC(2, width=2, rngs=nnx.Rngs(0)), data)
    feed = StreamBatches(source, seed=0, size=4, window=10).run(range(12), range(4), replay=True)
    found = np.concatenate([batch.inputs for batch in feed])
    np.testing.assert_array_equal(found, np.tile(WALKS, (2, 1, 1)))


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (WALKS[:4] * np.nan, "In batch 9: Example 0 holds NaN"),
        (WALKS[:4, :, :1], r"In batch 9, the data are float32\[1\]"),
        ({"x": WALKS, "y": WALKS}, "Give the inputs alone"),
    ],
)
def test_a_bad_batch_is_refused_when_it_comes(later, message):
    with pytest.raises(ValueError, match=message):
        fed(iter([WALKS[:4]] * 9 + [later]), range(10))


def test_data_on_demand_embed_as_their_array_does():
    class Rows(Noisy):
        def __getitem__(self, index):
            return WALKS[index % 24]

    model = fresh()
    whole = jaxcpc.embed(model, WALKS).features
    streamed = jaxcpc.embed(model, (WALKS[n : n + 5] for n in range(0, 24, 5)))
    np.testing.assert_array_equal(streamed.features, whole)
    np.testing.assert_array_equal(jaxcpc.embed(model, Rows(144)).features, np.tile(whole, (6, 1)))
    assert streamed.names[-1] == "23"


def test_a_generator_of_text_loses_no_document():
    model = jaxcpc.TextCPC(9, rngs=nnx.Rngs(0))
    source = open_data(model, (text for text in ["Only here.", "A cat."]), adapt=True)
    assert len(source.names) == 2
    assert "only" in model.words


@pytest.mark.slow
def test_a_generator_that_ran_out_is_reported_and_a_fresh_one_resumes_exactly(tmp_path):
    with pytest.warns(jaxcpc.TrainingWarning, match="ran out after 13 of 20"):
        train(itertools.islice(batches(), 13), checkpoint=tmp_path)
    resumed, whole = train(batches(), checkpoint=tmp_path), train(batches())
    chex.assert_trees_all_equal(nnx.state(resumed.model), nnx.state(whole.model))
    with pytest.warns(jaxcpc.DataWarning, match="not those it began with"):
        train(itertools.islice(batches(), 5, None), checkpoint=tmp_path)
    with pytest.raises(ValueError, match="data was 'batches"):
        train(Noisy(), checkpoint=tmp_path)


def test_augment_gets_a_new_key_at_every_step_and_is_checked():
    def run(augment, first):
        feed = (batch for batch in fed(iter([WALKS[:4]] * 3), range(first, 3)))
        return [batch.inputs - WALKS[:4] for batch in augmented(KEY, augment, feed, first, 4)]

    def jitter(key, batch):
        return batch + jax.random.normal(key, batch.shape)

    whole = run(jitter, 0)
    assert abs(whole[1] - whole[2]).max() > 1
    np.testing.assert_array_equal(run(jitter, 1), whole[1:])
    with pytest.raises(ValueError, match=r"returned float32\[4, 5, 2\]"):
        run(lambda key, batch: batch[:, :5], 0)


@pytest.mark.slow
def test_the_hooks_of_a_project(tmp_path):
    pytest.importorskip("tensorboardX")
    from tensorboardX.proto.event_pb2 import Event

    seen, augments, folder = [], [], tmp_path / "run"
    options = {
        # Readings that go back and forth are predicted worse once the walks are learned.
        "validation": WALKS[:, :1] * np.float32([[1], [-1]] * 5)[None],
        "augment": lambda key, batch: augments.append(1) or batch,
        "optimizer": optax.adam(0.02),
        "checkpoint": folder,
        "keep_best": True,
        "tensorboard": tmp_path / "board",
    }
    stopped = train(Noisy(), callback=lambda run: seen.append(run) or True, **options)
    assert (stopped.history[-1]["step"], len(augments)) == (10, 10)
    chex.assert_trees_all_equal(nnx.state(seen[0].model), nnx.state(stopped.model))
    with pytest.raises(ValueError, match="steps was 20 and is now 30"):
        train(Noisy(), steps=30, **options)
    finished = train(Noisy(), **options)
    longer = train(Noisy(), steps=30, **options)
    losses = {row["step"]: row["loss"] for row in longer.history if row["split"] == "validation"}
    assert list(losses) == [10, 20, 30]
    assert min(losses, key=losses.get) == 20
    best, last = (nnx.state(jaxcpc.load(folder, fresh(), best=best)) for best in (True, False))
    chex.assert_trees_all_equal(best, nnx.state(finished.model))
    chex.assert_trees_all_equal(last, nnx.state(longer.model))

    logged = {}
    for file in (tmp_path / "board").iterdir():
        raw = file.read_bytes()
        while raw:  # A record is its length and a checksum, then the event and a checksum.
            size = int.from_bytes(raw[:8], "little")
            event, raw = Event.FromString(raw[12 : 12 + size]), raw[16 + size :]
            for value in event.summary.value:
                if value.tag == "loss/validation":
                    logged[event.step] = value.simple_value
    assert logged == pytest.approx(losses)


def update(model, **options):
    state, step = jaxcpc.make_step(KEY, model, optax.sgd(1.0), **options)
    return jax.jit(step)(state, WALKS[:7], np.array([10, 4, 0, 10, 9, 10, 10]))


def test_chunks_give_the_whole_batchs_gradient():
    whole = update(fresh(jnp.tanh))
    chex.assert_trees_all_close(update(fresh(jnp.tanh), chunk_size=3), whole, atol=1e-6, rtol=1e-5)
    moved = whole[0].params.encoder.layers[0].kernel[...] - fresh().encoder.layers[0].kernel[...]
    assert abs(moved).max() > 1e-3


@pytest.mark.slow
def test_chunks_advance_dropout_and_refuse_batch_norm():
    state, _ = update(fresh(nnx.Dropout(0.5, rngs=nnx.Rngs(0))), chunk_size=3)
    assert state.buffers.encoder.layers[1].rngs.count[...] == 3
    with pytest.raises(ValueError, match="as batch norm does"):
        update(fresh(nnx.BatchNorm(4, rngs=nnx.Rngs(0))), chunk_size=3)


@pytest.mark.slow
@pytest.mark.usefixtures("four_devices")
def test_the_trainer_in_chunks_on_two_devices_equals_the_whole_batch_on_one():
    def run(**options):
        model = jaxcpc.SequenceCPC(2, "base", width=4, rngs=nnx.Rngs(0))
        return nnx.state(train(WALKS, model, optimizer=optax.sgd(0.1), **options).model)

    chunked = run(chunk_size=3, devices=jax.devices()[:2])
    chex.assert_trees_all_close(chunked, run(), atol=1e-5, rtol=1e-4)
