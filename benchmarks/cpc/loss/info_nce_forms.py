"""The symmetric InfoNCE loss against the dense one and two calls, and what each option costs.

Times are for the loss and both gradients in float32. Contenders take turns, and each keeps its best
round. Every form is first checked against a float64 formula.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import log_softmax

import jaxcpc
from benchmarks.cpc.loss.info_nce import compiled, parse_size, race
from benchmarks.suite.tables import table

SYMMETRIC = [(4096, 64), (5000, 96), (4096, 256), (4096, 512), (12000, 384), (16384, 128)]
SYMMETRIC += [(20000, 64), (32768, 64)]
OPTIONS = [(5000, 64), (4096, 256)]


def unit_rows(seed: int, *shape: int, dtype: str = "float32") -> jax.Array:
    """Random features of length 1."""
    rows = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return jnp.asarray(rows / np.linalg.norm(rows, axis=-1, keepdims=True), dtype)


def forms(size: int, width: int, dtype: str = "float32") -> dict[str, dict[str, Any]]:
    """The keyword arguments of each form of the loss, for `size` queries and keys."""
    rows = jnp.arange(size)
    return {
        "symmetric": {"symmetric": True},
        "same_group": {"positives": "same_group", "key_groups": rows % 31, "exclude_self": True},
        "exclude_self": {"positives": (rows + size // 2) % size, "exclude_self": True},
        "shared_keys": {"shared_keys": unit_rows(2, size, width, dtype=dtype)},
        "hard_negatives": {"hard_negatives": unit_rows(3, size, 4, width, dtype=dtype)},
        "label_smoothing": {"label_smoothing": 0.1},
    }


def program(loss: Callable, options: dict[str, Any], *sides: jax.Array) -> tuple[Callable, float]:
    """`compiled`, with the arrays among the options as arguments, so that XLA folds none."""
    arrays = {name: value for name, value in options.items() if isinstance(value, jax.Array)}
    return compiled(lambda q, k, arrays: loss(q, k, **options | arrays), *sides, arrays)


def in_float64(
    queries: Any, keys: Any, temperature: float, symmetric: bool = False, **options: Any
) -> tuple[float, tuple[np.ndarray, np.ndarray]]:
    """One of `forms` and its two gradients, from a matrix that has a column for every candidate."""
    if symmetric:
        there, back = in_float64(queries, keys, temperature), in_float64(keys, queries, temperature)
        gradients = np.add(there[1], back[1][::-1]) / 2
        return (there[0] + back[0]) / 2, (gradients[0], gradients[1])
    queries, keys = (np.asarray(side).astype(float) for side in (queries, keys))
    own, width = np.eye(len(keys), dtype=bool), keys.shape[1]
    allowed = ~(own & options.get("exclude_self", False))
    if "key_groups" in options:
        positive = allowed & np.equal.outer(*[np.asarray(options["key_groups"])] * 2)
    else:
        positive = own[np.asarray(options.get("positives", range(len(keys))))]
    shared = np.asarray(options.get("shared_keys", np.zeros((0, width)))).astype(float)
    hard = np.asarray(options.get("hard_negatives", np.zeros((len(keys), 0, width)))).astype(float)
    columns = np.concatenate([keys, shared, *hard])
    allowed = np.hstack([allowed, np.ones((len(keys), len(shared))), own.repeat(hard.shape[1], 1)])
    positive = np.pad(positive, ((0, 0), (0, len(columns) - len(keys))))
    smoothing = options.get("label_smoothing", 0)
    targets = (1 - smoothing) * positive / positive.sum(1, keepdims=True)
    targets += smoothing * allowed / allowed.sum(1, keepdims=True)
    logs = log_softmax(np.where(allowed, queries @ columns.T / temperature, -1e9), axis=1)
    slopes = (np.exp(logs) - targets) / temperature / len(keys)
    return -(targets * logs).sum(1).mean(), (slopes @ columns, slopes[:, : len(keys)].T @ queries)


def _require_same(found: Any, wanted: Any, name: str) -> None:
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        if not np.abs(np.asarray(ours) - theirs).max() <= 1e-3 * np.abs(theirs).max():
            sys.exit(f"The loss is wrong with {name}, so its time does not count.")


def _symmetric_row(size: int, width: int, given: argparse.Namespace) -> list[Any]:
    one_way = partial(jaxcpc.info_nce, temperature=given.temperature)

    def dense(queries: jax.Array, keys: jax.Array) -> jax.Array:
        scores, labels = queries / given.temperature @ keys.T, jnp.arange(size)
        entropy = partial(optax.softmax_cross_entropy_with_integer_labels, scores, labels)
        return (entropy(axis=1).mean() + entropy(axis=0).mean()) / 2

    losses = {
        "ours": partial(one_way, symmetric=True),
        "two calls": lambda queries, keys: (one_way(queries, keys) + one_way(keys, queries)) / 2,
        "dense": dense,
    }
    sides = unit_rows(0, size, width), unit_rows(1, size, width)
    programs = {name: compiled(loss, *sides) for name, loss in losses.items()}
    calls = {name: call for name, (call, mb) in programs.items() if mb <= given.most_gb * 2**10}
    best, results = race(calls, given.patience)
    for name in calls:
        _require_same(results["ours"], results[name], "symmetric=True")
    gains = [best[name] / best["ours"] if name in best else None for name in ("dense", "two calls")]
    return [size, width, best["ours"] * 1e3, *gains, programs["ours"][1], programs["dense"][1]]


def _options_row(size: int, width: int, given: argparse.Namespace) -> list[Any]:
    """Each option's time, over that of the plain loss and the scoring of any extra keys."""
    loss = partial(jaxcpc.info_nce, temperature=given.temperature)

    def with_shared(queries: jax.Array, keys: jax.Array, shared_keys: jax.Array) -> jax.Array:
        return loss(queries, jnp.concatenate([keys, shared_keys]))

    def with_hard(queries: jax.Array, keys: jax.Array, hard_negatives: jax.Array) -> jax.Array:
        scores = jnp.einsum("qd,qkd->qk", queries, hard_negatives)
        return loss(queries, keys) + jax.nn.logsumexp(scores, axis=1).mean()

    sides, chosen = (unit_rows(0, size, width), unit_rows(1, size, width)), forms(size, width)
    del chosen["symmetric"]
    calls = {name: program(loss, options, *sides)[0] for name, options in chosen.items()}
    calls["plain"] = compiled(loss, *sides)[0]
    for name, baseline in ("shared_keys", with_shared), ("hard_negatives", with_hard):
        calls[f"plain {name}"] = program(baseline, chosen[name], *sides)[0]
    best, _ = race(calls, 4 * given.patience)
    return [
        size,
        width,
        *(best[name] / best.get(f"plain {name}", best["plain"]) for name in chosen),
    ]


def _megabytes(function: Callable, *shapes: tuple[int, ...]) -> float:
    arguments = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return (
        jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes / 2**20
    )


def _memory_rows() -> list[list[Any]]:
    """XLA's temporaries for second derivatives, and for a convolutional encoder in chunks."""

    def penalty(queries: jax.Array, keys: jax.Array, symmetric: bool) -> jax.Array:
        gradients = jax.grad(jaxcpc.info_nce, (0, 1))(queries, keys, symmetric=symmetric)
        return sum(jnp.sum(gradient**2) for gradient in gradients)

    def two_views(filters: jax.Array, views: jax.Array, chunk_size: int) -> jax.Array:
        def encode(images: jax.Array) -> jax.Array:
            images = jnp.tile(images, (1, 1, 1, 16))
            for kernel in filters:
                layout = "NHWC", "HWIO", "NHWC"
                convolve = partial(jax.lax.conv_general_dilated, dimension_numbers=layout)
                images = jax.nn.relu(convolve(images, kernel, (1, 1), "SAME"))
            return images.mean(axis=(1, 2))

        features = jaxcpc.encode_in_chunks(encode, views, chunk_size=chunk_size)
        return jaxcpc.info_nce(*jnp.split(features, 2), symmetric=True)

    rows = []
    for name, symmetric in ("one-way", False), ("symmetric", True):
        second = jax.grad(partial(penalty, symmetric=symmetric), (0, 1))
        size = _megabytes(second, (32768, 256), (32768, 256))
        rows.append([f"the gradient of the gradient, {name}, 32,768 × 256", size])
    for count, chunk_size in (128, 128), (2048, 2048), (2048, 128):
        step = jax.grad(partial(two_views, chunk_size=chunk_size))
        size = _megabytes(step, (8, 3, 3, 48, 48), (count, 32, 32, 3))
        rows.append([f"eight convolutions, {count:,} images, {chunk_size:,} at a time", size])
    return rows


def _print_symmetric(given: argparse.Namespace) -> None:
    sizes = given.sizes or SYMMETRIC[: 2 if given.quick else None]
    rows = [_symmetric_row(*size, given) for size in sizes]
    header = ["Q = N", "D", "symmetric ms", "× dense Optax", "× two calls", "ours MB", "dense MB"]
    print(table(header, rows))
    for column in 3, 4:
        if gains := [row[column] for row in rows if row[column]]:
            print(f"Geometric mean: {statistics.geometric_mean(gains):.2f} {header[column]}.\n")


def main() -> None:
    """Print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    add, parts = parser.add_argument, ["check", "symmetric", "options", "memory"]
    add("--data", help="not used: the data are simulated")
    add("--quick", action="store_true", help="the smallest sizes")
    add("--parts", nargs="+", choices=parts, default=parts)
    add("--sizes", nargs="+", type=parse_size, metavar="NxD", help="such as 65536x512")
    add("--temperature", type=float, default=0.1, help="of cosine scores")
    add("--most-gb", type=float, default=4, help="skip the dense peer when it needs more")
    add("--patience", type=float, default=4, help="seconds of rounds at each size")
    given = parser.parse_args()
    jax.config.update("jax_default_matmul_precision", "highest")
    if "check" in given.parts:
        sides = unit_rows(0, 700, 24), unit_rows(1, 700, 24)
        for name, options in forms(700, 24).items():
            options["temperature"] = given.temperature
            found = program(jaxcpc.info_nce, options, *sides)[0]()
            _require_same(found, in_float64(*sides, **options), name)
    if "symmetric" in given.parts:
        _print_symmetric(given)
    if "options" in given.parts:
        sizes = given.sizes or OPTIONS[: 1 if given.quick else None]
        rows = [_options_row(*size, given) for size in sizes]
        print(table(["Q = N", "D", *list(forms(2, 1))[1:]], rows))
    if "memory" in given.parts:
        print(table(["gradient", "MB"], _memory_rows()))


if __name__ == "__main__":
    main()
