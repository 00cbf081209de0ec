"""The fused InfoNCE loss with gradients, against dense Optax, PyTorch and its own three products.

The floor is 6 Q N D operations at the best rate that a large square product reaches here, in XLA
or in PyTorch, just before or after each size. Contenders take turns, and each keeps its best round.
"""

import argparse
import importlib.util
import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import softmax

from benchmarks.suite.tables import table
from jaxcpc.loss import info_nce

SMALL = [(64, 64), (256, 128), (256, 512), (1024, 128)]
# A dense matrix whose rows are a power of two long may suit the cache badly, so some are not.
LARGE = [(4096, 64), (5000, 96), (4096, 512), (12000, 384)]
LARGE += [(16384, 128), (16384, 512), (20000, 64), (32768, 64)]
_TEMPERATURE = 0.1
_PEERS = {"dense": "× dense Optax", "torch": "× PyTorch", "compiled": "× torch.compile"}


def _dense(queries: jax.Array, keys: jax.Array) -> jax.Array:
    scores = jnp.dot(queries / _TEMPERATURE, keys.T, preferred_element_type=jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(len(keys))).mean()


@jax.jit
def _products(queries: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The loss's three products in blocks of at most 512 queries, with no softmax between them."""

    def step(total: jax.Array, block: jax.Array) -> tuple[jax.Array, jax.Array]:
        scores = block @ keys.T
        return total + jax.lax.optimization_barrier(block.T) @ scores, scores @ keys

    count = math.ceil(len(queries) / 512)
    queries = jnp.pad(queries, ((0, -len(queries) % count), (0, 0)))
    blocks = queries.reshape(count, -1, queries.shape[1])
    return jax.lax.scan(step, jnp.zeros_like(keys.T), blocks)


def compiled(loss: Callable, *arrays: jax.Array) -> tuple[Callable[[], Any], float]:
    """A call that waits for the loss and its gradients, and its temporary MB."""
    program = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*arrays).compile()
    megabytes = program.memory_analysis().temp_size_in_bytes / 2**20
    return lambda: jax.block_until_ready(program(*arrays)), megabytes


def _torch_tensors(*arrays: jax.Array) -> list[Any] | None:
    """The arrays in PyTorch, or None when it cannot run on the device that JAX uses."""
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    device = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
    if device is None or (device == "cuda" and not torch.cuda.is_available()):
        return None
    dtype = getattr(torch, arrays[0].dtype.name)
    return [torch.tensor(np.asarray(a, np.float32), device=device, dtype=dtype) for a in arrays]


def _torch_loss(queries: Any, keys: Any, *, with_compiler: bool) -> Callable[[], Any]:
    import torch

    inputs = queries.requires_grad_(), keys.requires_grad_()
    labels = torch.arange(len(keys), device=keys.device)

    def dense(queries: Any, keys: Any) -> Any:
        return torch.nn.functional.cross_entropy(queries / _TEMPERATURE @ keys.T, labels)

    def call() -> Any:
        loss = function(*inputs)
        gradients = torch.autograd.grad(loss, inputs)
        return loss.item(), gradients

    function = torch.compile(dense, dynamic=False) if with_compiler else dense
    if with_compiler:
        torch.compiler.reset()  # After eight shapes it would stop compiling.
        call()
    return call


def race(calls: dict[str, Callable[[], Any]], patience: float) -> tuple[dict[str, float], dict]:
    """Each call's best time over rounds that fill `patience` seconds, and its result."""
    best, results, began = dict.fromkeys(calls, np.inf), {}, time.perf_counter()
    while not results or time.perf_counter() - began < patience:
        for name, call in calls.items():
            # Short calls run in a burst, so that another library's idle threads settle.
            turn_ends = time.perf_counter() + patience / 30
            while (start := time.perf_counter()) < turn_ends or name not in results:
                results[name] = call()
                best[name] = min(best[name], time.perf_counter() - start)
    return best, results


def best_rate(dtype: str) -> float:
    """Operations a second of a large square product."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix, product = jnp.ones((size, size), dtype), jax.jit(jnp.dot)
    calls = {"xla": lambda: product(matrix, matrix).block_until_ready()}
    if tensors := _torch_tensors(matrix):
        calls["torch"] = lambda: (tensors[0] @ tensors[0])[0, 0].item()
    return 2 * size**3 / min(race(calls, 1)[0].values())


def _check(results: dict[str, Any], queries: jax.Array, keys: jax.Array) -> None:
    """Hold ours to float64 on some queries, and to the dense loss on everything."""
    tolerance = 1e-3 if queries.dtype == jnp.float32 else 3e-2
    loss, gradients = results["ours"]
    rows, everyone = np.asarray(queries[:32], float), np.asarray(keys, float)
    pull = softmax(rows @ everyone.T / _TEMPERATURE, axis=1) @ everyone - everyone[:32]
    pairs = [(gradients[0][:32], pull / _TEMPERATURE / len(keys))]
    if "dense" in results:
        pairs += zip(*map(jax.tree.leaves, (results["ours"], results["dense"])), strict=True)
    pairs += [(loss, results[name][0]) for name in ("torch", "compiled") if name in results]
    for found, wanted in pairs:
        found, wanted = np.asarray(found, float), np.asarray(wanted, float)
        if not np.abs(found - wanted).max() <= tolerance * np.abs(wanted).max():
            sys.exit(f"The fused loss is wrong at {queries.shape}, so its time does not count.")


def measure(size: int, features: int, given: argparse.Namespace) -> list[Any]:
    """One row of the table."""
    rows = np.random.default_rng(0).normal(size=(2, size, features)) / features**0.5
    queries, keys = (jnp.asarray(side, given.dtype) for side in rows)

    def fused(queries: jax.Array, keys: jax.Array) -> jax.Array:
        return info_nce(queries, keys, None, _TEMPERATURE, implementation=given.implementation)

    ours, memory = compiled(fused, queries, keys)
    dense, dense_memory = compiled(_dense, queries, keys)
    calls = {"ours": ours, "products": lambda: jax.block_until_ready(_products(queries, keys))}
    _products.lower(queries, keys).compile()
    if dense_memory <= given.most_gb * 2**10:
        calls["dense"] = dense
        if tensors := _torch_tensors(queries, keys):
            calls["torch"] = _torch_loss(*tensors, with_compiler=False)
            if size >= 4096 and not given.quick:
                calls["compiled"] = _torch_loss(*tensors, with_compiler=True)
    rate = best_rate(given.dtype)
    best, results = race(calls, given.patience if size >= 4096 else given.patience / 5)
    _check(results, queries, keys)
    gains = [best[name] / best["ours"] if name in best else None for name in _PEERS]
    rate = max(rate, best_rate(given.dtype))
    floors = [best[name] * rate / (6 * size**2 * features) for name in ("ours", "products")]
    return [size, features, best["ours"] * 1e3, *gains, *floors, rate / 1e9, memory, dense_memory]


def parse_size(text: str) -> tuple[int, int]:
    """Rows and features, from text such as 4096x64."""
    size, features = map(int, text.split("x"))
    return size, features


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", help="not used: the data are simulated")
    add("--quick", action="store_true", help="the small sizes, and two large ones")
    add("--sizes", nargs="+", type=parse_size, metavar="NxD", help="such as 65536x512")
    add("--dtype", choices=["float32", "bfloat16"], default="float32")
    add("--implementation", choices=["xla", "pallas"], default="xla")
    add("--most-gb", type=float, default=4, help="skip the dense peers when they need more")
    add("--patience", type=float, default=4, help="seconds of rounds at each size")
    given = parser.parse_args()
    if _torch_tensors(jnp.zeros(1)) is None:
        print("Skipping PyTorch, which is missing or cannot use this device.\n")
    if given.dtype == "float32":  # Ours does not round products to TF32, so the peers must not.
        jax.config.update("jax_default_matmul_precision", "highest")
    sizes = given.sizes or SMALL + (LARGE[:2] if given.quick else LARGE)
    rows = [measure(size, features, given) for size, features in sizes]
    header = ["Q = N", "D", "ours ms", *_PEERS.values(), "ours ÷ floor"]
    print(table([*header, "products ÷ floor", "GFLOP/s", "ours MB", "dense MB"], rows))
    print(f"{given.dtype} on {jax.devices()[0].device_kind}.")
    large = [row for row in rows if row[0] >= 4096]
    uneven = [row for row in large if row[0].bit_count() > 1]
    for label, chosen in ("from 4,096 up", large), ("where Q is no power of two", uneven):
        for column, peer in enumerate(_PEERS.values(), start=3):
            if gains := [row[column] for row in chosen if row[column]]:
                print(f"Geometric mean {label}: {statistics.geometric_mean(gains):.2f} {peer}.")


if __name__ == "__main__":
    main()
