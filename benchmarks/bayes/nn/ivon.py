"""The time of a training step with `nn.ivon`, as a ratio to the same step with Adam.

python -m benchmarks run nn_ivon
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from benchmarks.bayes.nn import text
from benchmarks.bayes.nn.trained import CNN, MLP
from jaxbayes import nn


def timer(module: nnx.Module, optimizer: Any, x: Any, y: Any) -> Callable[[int], float]:
    graph, params = nnx.split(module, nnx.Param)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry: Any, x: Any, y: jax.Array) -> Any:
        def loss(params: Any) -> jax.Array:
            logits = nnx.merge(graph, jax.tree.unflatten(structure, params))(*x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    leaves, structure = jax.tree.flatten(jax.tree.map(jax.numpy.array, params))
    carry, (x, y) = (leaves, optimizer.init(leaves)), jax.device_put((x, y))

    def seconds_a_step(steps: int) -> float:
        nonlocal carry
        start = time.perf_counter()
        for _ in range(steps):
            carry = step(carry, x, y)
        jax.block_until_ready(carry)
        return (time.perf_counter() - start) / steps

    seconds_a_step(2)
    return seconds_a_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help=argparse.SUPPRESS)
    parser.add_argument("--quick", action="store_true")
    rounds = 1 if parser.parse_args().quick else 9
    generator, rngs = np.random.default_rng(0), nnx.Rngs(0)
    pixels = generator.random((128, 28, 28, 1), np.float32)
    ids = generator.integers(text.WORDS, size=(128, text.STEPS))
    cases = {
        "MLP, batches of 32": (MLP(28, rngs), (pixels[:32],)),
        "MLP, batches of 128": (MLP(28, rngs), (pixels,)),
        "CNN, batches of 128": (CNN(28, rngs), (pixels,)),
        "Transformer, batches of 128": (text.NETWORKS["Transformer"](rngs), (ids, ids > 0)),
    }
    print("| network | Adam, ms | IVON, ms | ratio |\n|---|---|---|---|")
    worst = 0.0
    for name, (module, x) in cases.items():
        y = generator.integers(2, size=len(x[0]))
        optimizers = optax.adam(1e-4), nn.ivon(jax.random.key(0), 1e-3, rows=10_000)
        timers = [timer(module, optimizer, x, y) for optimizer in optimizers]
        steps = 1 + int(0.08 / timers[0](3))
        adam, ivon = np.median([[each(steps) for each in timers] for _ in range(rounds)], 0)
        worst = max(worst, ivon / adam)
        print(f"| {name} | {1e3 * adam:.2f} | {1e3 * ivon:.2f} | {ivon / adam:.2f} |", flush=True)
    sys.exit(int(worst > 1.3 and rounds > 1))


if __name__ == "__main__":
    main()
