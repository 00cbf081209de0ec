from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy.special import logsumexp


def _dense(
    queries,
    keys,
    positives=None,
    temperature=1.0,
    *,
    weights=None,
    key_mask=None,
    query_groups=None,
    key_groups=None,
    negatives="all",
):
    queries, keys = np.asarray(queries, np.float64), np.asarray(keys, np.float64)
    rows = np.arange(len(queries))
    positives = rows if positives is None else np.asarray(positives)
    key_mask = np.ones(len(keys), bool) if key_mask is None else np.asarray(key_mask)
    weights = (np.ones(len(rows)) if weights is None else weights) * key_mask[positives]
    allowed = np.tile(key_mask, (len(rows), 1))
    if negatives != "all":
        query_groups = key_groups[positives] if query_groups is None else query_groups
        allowed &= (query_groups[:, None] == key_groups) == (negatives == "same_group")
    target = np.eye(len(keys), dtype=bool)[positives]
    scores = queries @ keys.T / temperature
    masked = np.where(allowed | target, scores, -np.inf)
    log_softmax = masked - logsumexp(masked, axis=1, keepdims=True)
    shares = weights / (weights.sum() or 1)
    losses = -log_softmax[target] * (weights > 0)
    slopes = shares[:, None] * (np.exp(log_softmax) - target) / temperature
    hits = (scores[target] > np.where(target, -np.inf, masked).max(axis=1)) & (weights > 0)
    candidates = (allowed | target).sum(axis=1)
    return SimpleNamespace(
        loss=shares @ losses,
        gradients=(slopes @ keys, slopes.T @ queries, -(slopes * scores).sum()),
        losses=losses,
        hits=hits,
        accuracy=shares @ hits,
        bound=shares @ (np.log(candidates) - losses),
        candidates=candidates * (weights > 0),
        is_negative=allowed & ~target,
    )


@pytest.fixture(scope="session")
def dense():
    """The loss, its gradients and its metrics from the whole matrix, in NumPy float64."""
    return _dense


def _problem(seed, num_queries, num_keys, width, negatives="all"):
    rng = np.random.default_rng(seed)
    return {
        "queries": rng.normal(size=(num_queries, width)).astype(np.float32),
        "keys": rng.normal(size=(num_keys, width)).astype(np.float32),
        "positives": rng.integers(num_keys, size=num_queries),
        "temperature": 0.7,
        "weights": rng.uniform(size=num_queries) * (rng.uniform(size=num_queries) < 0.8),
        "key_mask": rng.uniform(size=num_keys) < 0.8,
        "query_groups": rng.integers(-1, 3, size=num_queries),
        "key_groups": rng.integers(-1, 3, size=num_keys),
        "negatives": negatives,
    }


@pytest.fixture(scope="session")
def problem():
    """Random arguments that use every option."""
    return _problem


@pytest.fixture(scope="session")
def fused():
    """The loss, its metrics and its three gradients, with every array traced."""
    from jaxcpc.loss import info_nce_with_metrics

    @partial(
        jax.jit, static_argnames=("negatives", "num_negatives", "implementation", "block_size")
    )
    def run(queries, keys, positives=None, temperature=1.0, **options):
        def loss(queries, keys, temperature):
            return info_nce_with_metrics(queries, keys, positives, temperature, **options)

        (value, metrics), gradients = jax.value_and_grad(loss, (0, 1, 2), has_aux=True)(
            queries, keys, temperature
        )
        return {"loss": value, "gradients": gradients, **metrics._asdict()}

    return run


@pytest.fixture(scope="session")
def agree():
    """Assert that a result of `fused` is that of `dense`, relative to each array's scale."""

    def check(result, expected, tolerance=2e-5):
        names = "loss", "losses", "hits", "accuracy", "bound", "candidates"
        pairs = [(name, result[name], getattr(expected, name)) for name in names]
        pairs += zip(
            ("queries", "keys", "temperature"), result["gradients"], expected.gradients, strict=True
        )
        for name, found, wanted in pairs:
            found, wanted = np.asarray(found, float), np.asarray(wanted, float)
            assert np.isfinite(found).all(), name
            margin = tolerance * max(np.abs(wanted).max(), 1 if wanted.ndim == 0 else 1e-3)
            np.testing.assert_allclose(found, wanted, rtol=0, atol=margin, err_msg=name)

    return check
