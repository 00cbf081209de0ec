import functools

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import logsumexp

import jaxcpc

LENGTHS, GROUPS = np.array([20, 13, 0, 17]), np.array([5, 7, 5, 5])
pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture(scope="module")
def case():
    model = jaxcpc.SequenceCPC(2, stride=2, width=4, steps=2, rngs=nnx.Rngs(0))
    batch = np.random.default_rng(0).standard_normal((4, 20, 2), np.float32)
    batch[np.arange(20) >= LENGTHS[:, None]] = 1e3

    @nnx.jit
    def parts(model):
        latents, contexts = model.encode(batch)
        return latents, model.predictor(contexts)

    return model, batch, *(np.asarray(part, np.float64) for part in parts(model))


def by_loops(latents, predictions, allowed):
    """The loss and log N of each prediction that has a real target, by steps ahead."""
    cells = [(b, t) for b in range(4) for t in range(LENGTHS[b] // 2)]
    rows = {3: [], 4: []}
    for example, time in cells:
        for step, ahead in enumerate(rows):
            if (target := (example, time + ahead)) in cells:
                keys = [cell for cell in cells if cell == target or allowed(example, cell[0])]
                scores = [predictions[example, time, step] @ latents[key] for key in keys]
                rows[ahead].append((logsumexp(scores) - scores[keys.index(target)], len(keys)))
    return [np.array(each) for each in rows.values()]


def measure(model, batch, negatives):
    loss = functools.partial(jaxcpc.cpc_loss, lengths=LENGTHS, groups=GROUPS, negatives=negatives)
    return nnx.jit(loss)(jax.random.key(0), model, batch)


@pytest.mark.parametrize(
    ("negatives", "allowed"),
    [
        ("batch", lambda a, b: True),
        ("same_example", lambda a, b: a == b),
        ("other_examples", lambda a, b: a != b),
        ("same_group", lambda a, b: GROUPS[a] == GROUPS[b]),
    ],
)
def test_each_choice_of_negatives_equals_plain_loops_that_skip_padding(case, negatives, allowed):
    model, batch, latents, predictions = case
    loss, metrics = measure(model, batch, negatives)
    steps = by_loops(latents, predictions, allowed)
    losses, counts = np.concatenate(steps).T
    np.testing.assert_allclose(loss, losses.mean(), rtol=1e-5)
    np.testing.assert_allclose(metrics.bound, np.mean(np.log(counts) - losses), atol=1e-5)
    np.testing.assert_allclose(metrics.losses, [each[:, 0].mean() for each in steps], rtol=1e-5)
    np.testing.assert_array_equal(metrics.counts, [len(each) for each in steps])


def test_sampling_gives_each_prediction_that_many_negatives(case):
    loss, metrics = measure(*case[:2], 5)
    assert loss + metrics.bound == pytest.approx(np.log(6), abs=1e-5)


def test_no_latent_of_a_users_encoder_that_touches_padding_counts():
    rngs = nnx.Rngs(0)
    encoder = nnx.Conv(1, 4, (16,), 4, padding="VALID", rngs=rngs)
    model = jaxcpc.CPC(encoder, jaxcpc.GRU(4, 4, rngs=rngs), None)
    lengths = np.array([40, 37, 20, 15, 0])
    mask = model._latent_mask(np.zeros((5, 40, 1), np.float32), 7, lengths)
    np.testing.assert_array_equal(np.sum(mask, 1), np.maximum((lengths - 16) // 4 + 1, 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"negatives": "speaker"}, "must be one of batch"),
        ({"negatives": 0}, "how many to sample"),
        ({"negatives": "same_group"}, "needs `groups`"),
        ({"lengths": np.ones(3, int)}, r"lengths must have shape \(4,\)"),
    ],
)
def test_bad_options_are_named(case, options, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: jaxcpc.cpc_loss(jax.random.key(0), *case[:2], **options))
