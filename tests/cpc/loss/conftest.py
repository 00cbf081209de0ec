from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

LEARNED = "queries", "keys", "temperature", "shared_keys", "hard_negatives"


def _one_way(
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
    exclude_self=False,
    shared_keys=None,
    hard_negatives=None,
    label_smoothing=0.0,
):
    queries, keys = np.asarray(queries, np.float64), np.asarray(keys, np.float64)
    (count, width), rows = queries.shape, np.arange(len(queries))
    shared = np.zeros((0, width)) if shared_keys is None else np.asarray(shared_keys, np.float64)
    hard = np.zeros((count, 0, width)) if hard_negatives is None else hard_negatives.astype(float)
    key_mask = np.ones(len(keys), bool) if key_mask is None else np.asarray(key_mask)
    weights = np.ones(count) if weights is None else weights
    several = isinstance(positives, str)
    paired = rows if positives is None or several else np.asarray(positives)
    if query_groups is None and key_groups is not None:
        query_groups, weights = key_groups[paired], weights * key_mask[paired]
    real = key_mask & ~(np.eye(count, len(keys), dtype=bool) & exclude_self)
    same = None if key_groups is None else query_groups[:, None] == key_groups
    is_positive = real & (same if several else np.eye(len(keys), dtype=bool)[paired])
    chosen = True if negatives == "all" else same == (negatives == "same_group")
    is_negative = real & chosen & ~is_positive
    weights = weights * is_positive.any(axis=1)

    # Every query gets its own copy of every candidate.
    common = np.concatenate([keys, shared])
    everyone = np.concatenate([np.broadcast_to(common, (count, *common.shape)), hard], axis=1)
    extra = (0, 0), (0, everyone.shape[1] - len(keys))
    positive, negative = np.pad(is_positive, extra), np.pad(is_negative, extra, constant_values=1)
    allowed = positive | negative | (weights == 0)[:, None]
    scores = np.einsum("qd,qnd->qn", queries, everyone) / temperature
    log_softmax = scores - logsumexp(np.where(allowed, scores, -np.inf), axis=1, keepdims=True)
    candidates = allowed.sum(axis=1)
    target = (1 - label_smoothing) * positive / np.maximum(positive.sum(axis=1, keepdims=True), 1)
    target += label_smoothing * allowed / candidates[:, None]
    shares = weights / (weights.sum() or 1)
    losses = -(target * log_softmax).sum(axis=1) * (weights > 0)
    softmax = np.exp(np.where(allowed, log_softmax, -np.inf))
    slopes = shares[:, None] * (softmax - target) / temperature
    best = [np.where(kind, scores, -np.inf).max(axis=1) for kind in (positive, negative)]
    hits = (best[0] > best[1]) & (weights > 0)
    on_common = slopes[:, : len(common)].T @ queries
    gradients = {
        "queries": np.einsum("qn,qnd->qd", slopes, everyone),
        "keys": on_common[: len(keys)],
        "temperature": -(slopes * scores).sum(),
        "shared_keys": on_common[len(keys) :],
        "hard_negatives": slopes[:, len(common) :, None] * queries[:, None],
    }
    return SimpleNamespace(
        loss=shares @ losses,
        gradients=gradients,
        losses=losses,
        hits=hits,
        weights=weights,
        accuracy=shares @ hits,
        bound=shares @ (np.log(candidates) - losses),
        candidates=candidates * (weights > 0),
        is_negative=is_negative,
    )


def _dense(queries, keys, *positional, symmetric=False, **options):
    if not symmetric:
        return _one_way(queries, keys, *positional, **options)
    if "key_mask" in options:
        options["weights"] = options.get("weights", 1) * options["key_mask"]
    groups = options.get("key_groups")
    swapped = {"query_groups": groups, "key_groups": options.get("query_groups", groups)}
    swapped |= {"shared_keys": None, "hard_negatives": None}
    there = vars(_one_way(queries, keys, *positional, **options))
    back = vars(_one_way(keys, queries, *positional, **options | swapped))
    gradients = {name: gradient / 2 for name, gradient in there["gradients"].items()}
    for ours, theirs in ("queries", "keys"), ("keys", "queries"), ("temperature", "temperature"):
        gradients[ours] += back["gradients"][theirs] / 2
    means = {name: (there[name] + back[name]) / 2 for name in ("loss", "accuracy", "bound")}
    names = "losses", "hits", "weights", "candidates"
    arrays = {name: np.concatenate([there[name], back[name]]) for name in names}
    return SimpleNamespace(gradients=gradients, **means, **arrays)


@pytest.fixture(scope="session")
def dense():
    """The loss, its gradients and its metrics from the whole matrix, in NumPy float64."""
    return _dense


def _problem(seed, num_queries, num_keys, width, negatives="all"):
    rng = np.random.default_rng(seed)
    arguments = {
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
    return {k: v for k, v in arguments.items() if negatives != "all" or "groups" not in k}


@pytest.fixture(scope="session")
def problem():
    """Random arguments that use the options of the one-way loss with one positive."""
    return _problem


def _results(arrays, options):
    from jaxcpc.loss import info_nce_with_metrics

    def loss(learned):
        return info_nce_with_metrics(**arrays | learned, **dict(options))

    learned = {name: arrays[name] for name in LEARNED if name in arrays}
    (value, metrics), gradients = jax.value_and_grad(loss, has_aux=True)(learned)
    return {"loss": value, "gradients": gradients, **metrics._asdict()}


@pytest.fixture(scope="session")
def fused():
    """The loss, its metrics and its gradients, with every array traced."""
    compiled = jax.jit(_results, static_argnums=1)

    def run(queries, keys, positives=None, temperature=1.0, **rest):
        rest |= {"queries": queries, "keys": keys}
        rest |= {"positives": positives, "temperature": temperature}
        options = {k: v for k, v in rest.items() if isinstance(v, str | int | None)}
        arrays = {k: v for k, v in rest.items() if k not in options}
        return compiled(arrays, tuple(options.items()))

    return run


@pytest.fixture(scope="session")
def agree():
    """Assert that a result of `fused` is that of `dense`, relative to each array's scale."""

    def check(result, expected, tolerance=2e-5):
        pairs = [(k, v, getattr(expected, k)) for k, v in result.items() if k != "gradients"]
        pairs += [(k, v, expected.gradients[k]) for k, v in result["gradients"].items()]
        for name, found, wanted in pairs:
            found, wanted = np.asarray(found, float), np.asarray(wanted, float)
            assert np.isfinite(found).all(), name
            margin = tolerance * max(np.abs(wanted).max(), 1 if wanted.ndim == 0 else 1e-3)
            np.testing.assert_allclose(found, wanted, rtol=0, atol=margin, err_msg=name)

    return check
