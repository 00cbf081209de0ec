"""Memory maps and iterables of batches, which are read a block at a time."""

import itertools
import tracemalloc

import jax
import numpy as np
import pytest

from jaxbayes import nn
from jaxbayes.nn import sources
from jaxbayes.nn.methods import streaming
from jaxbayes.nn.preparation import Needs, prepare
from tests.bayes.nn.modules import linear

KEY, ROWS, generator = jax.random.key(0), 1003, np.random.default_rng(0)
X = generator.normal(size=(ROWS, 2))
Y = X @ [1.0, -0.5] + 0.5 * generator.normal(size=ROWS)
X, Y = X[Y.argsort()], np.sort(Y)  # so that a run of rows is no fair sample
DESIGN = np.column_stack([X, np.ones(ROWS)])
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN / 0.25 + np.eye(3))
MEAN, STD = COVARIANCE @ DESIGN.T @ Y / 0.25, np.sqrt(np.diag(COVARIANCE))
OPTIONS = {"noise": 0.5, "prior": nn.Prior(scale=1.0, fan_in=False), "standardize": False}
BATCHES = [(X[i : i + 37], Y[i : i + 37]) for i in range(0, ROWS, 37)]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_VALUES", 2500)


def mapped(array, folder):
    np.save(folder / "x.npy", array)
    return np.load(folder / "x.npy", mmap_mode="r")


def at_the_mean():
    module = linear(2, 1)
    module.kernel[...], module.bias[...] = np.float32(MEAN[:2, None]), np.float32(MEAN[2:])
    return module


def coefficients(posterior):
    draws = posterior.draws
    return np.concatenate([draws["kernel"][..., 0], draws["bias"]], -1).reshape(-1, 3)


@pytest.mark.parametrize("kind", ["memmap", "list", "function", "endless"])
def test_each_epoch_holds_every_row_once(kind, tmp_path):
    x = {"list": BATCHES, "function": lambda: iter(BATCHES), "endless": itertools.cycle(BATCHES)}
    data = (x[kind], None) if kind in x else (mapped(X, tmp_path), Y)
    task = prepare(
        linear(2, 1), *data, rows=ROWS if kind in x else None, needs=Needs(16), **OPTIONS
    )
    assert task.stream.blocks == 4
    for first in (0, 4):
        blocks = [task.block(first + number) for number in range(4)]
        x, y, counts = map(np.concatenate, zip(*blocks, strict=True))
        order = np.flatnonzero(counts)[y[counts > 0].argsort()]
        np.testing.assert_allclose(np.hstack([x, y])[order], np.column_stack([X, Y]), atol=1e-6)


def test_a_sorted_memmap_gives_the_mode_and_a_checkpoint_continues(tmp_path, monkeypatch):
    def fit(**options):
        method = nn.MAP(batch_size=25, steps=1200, learning_rate=0.02)
        return coefficients(nn.fit(KEY, linear(2, 1), x, Y, method=method, **OPTIONS, **options))

    def interrupt(stepper, block, load=streaming._BlockStepper._load):
        if block == 30:
            raise KeyboardInterrupt
        load(stepper, block)

    x = mapped(X, tmp_path)
    mode = fit()
    np.testing.assert_allclose((mode[0] - MEAN) / STD, 0, atol=0.3)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(streaming._BlockStepper, "_load", interrupt)
        fit(checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(fit(checkpoint=tmp_path / "run"), mode)


@pytest.mark.slow
def test_a_sampler_weighs_each_block_as_a_share_of_all_rows(tmp_path):
    method = nn.SGHMC(chains=1, batch_size=50, cycle=42, draws=150, optimizer_steps=0)
    posterior = nn.fit(KEY, at_the_mean(), mapped(X, tmp_path), Y, method=method, **OPTIONS)
    draws = coefficients(posterior)
    # With 150 draws a mean's standard error is 0.08 sd, and that of an sd is 6%.
    np.testing.assert_allclose((draws.mean(0) - MEAN) / STD, 0, atol=0.4)
    np.testing.assert_allclose(draws.std(0) / STD, 1, atol=0.3)


def test_one_pass_of_a_generator_is_enough_for_laplace():
    method = nn.Laplace(steps=0, tune_prior=False)
    posterior = nn.fit(KEY, at_the_mean(), iter(BATCHES), method=method, rows=ROWS, **OPTIONS)
    covariance = np.cov(coefficients(posterior).T, bias=True)
    np.testing.assert_allclose(covariance, COVARIANCE, atol=1e-3 * COVARIANCE.max())


def test_labels_and_their_weights_come_from_all_blocks():
    batches = [(x, np.where(y > 2, "rare", "usual")) for x, y in BATCHES]
    options = {"likelihood": "categorical", "class_weight": "balanced", "needs": Needs(16)}
    task = prepare(linear(2, 2), batches, None, rows=ROWS, **options)
    assert task.coding.classes == ["rare", "usual"]
    rare = sum(rows.counts[rows.targets == 0].sum() for rows in task.epoch())
    assert rare == pytest.approx(ROWS / 2)


def test_a_method_that_needs_all_rows_gets_them(tmp_path):
    for data, rows in (((mapped(X, tmp_path), Y), None), ((BATCHES, None), ROWS)):
        task = prepare(linear(2, 1), *data, rows=rows, needs=nn.NUTS()._needs)
        assert task.stream is None and task.data.size == task.objective.rows == ROWS


def test_a_memmap_is_never_copied_whole(tmp_path):
    x, y = mapped(np.ones((20_000, 500), np.uint8), tmp_path), np.arange(20_000) % 2
    module = linear(500, 2)
    tracemalloc.start()
    try:
        prepare(module, x, y, likelihood="categorical", needs=Needs(16)).block(3)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
    finally:
        tracemalloc.stop()


def test_a_bad_row_in_a_later_block_is_named_by_its_number(tmp_path):
    x = mapped(np.where(np.arange(ROWS)[:, None] == 700, np.nan, X), tmp_path)
    with pytest.raises(ValueError, match=r"x\[700, 0\] = nan"):
        list(prepare(linear(2, 1), x, Y, needs=Needs(16)).epoch())


@pytest.mark.parametrize(
    ("x", "rows", "message"),
    [
        (lambda: BATCHES, None, "pass rows="),
        (lambda: BATCHES, 2000, "rows is 2000, but x ended after 1003"),
        (lambda: BATCHES, 800, "more rows than rows=800"),
        (lambda: iter(BATCHES), ROWS, "cannot start again"),
        (lambda: [], ROWS, "no batch"),
        (lambda: X, ROWS, "must be an iterable of batches"),
        (lambda: [(X, Y[1:])], ROWS, "same rows"),
        (lambda: [BATCHES[0], (X[:, :1], Y)], ROWS, "differ only in their number of rows"),
    ],
)
def test_bad_batches_get_a_clear_error(x, rows, message):
    with pytest.raises(ValueError, match=message):
        task = prepare(linear(2, 1), x(), None, rows=rows, needs=Needs(16))
        [list(task.epoch()) for _ in range(2)]
