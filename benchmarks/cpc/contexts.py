"""A context network's forward and backward pass: the GRU against the linear recurrence.

python -m benchmarks run cpc_contexts
"""

import statistics
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np
from flax import nnx

import jaxcpc
from benchmarks.cpc import common
from benchmarks.cpc.step import timed
from jaxcpc.models import mingru


def gradient(context: nnx.Module, latents: np.ndarray) -> Callable:
    graph, state = nnx.split(context)
    loss = jax.grad(lambda state, x: (nnx.merge(graph, state)(x) ** 2).mean(), argnums=(0, 1))
    program = jax.jit(loss).lower(state, latents).compile()
    return lambda: jax.block_until_ready(program(state, latents))


if __name__ == "__main__":
    given = common.parser(__doc__).parse_args()
    common.header("batch × latents, ms", "GRU", "MinGRU, step by step", "MinGRU, parallel scan")
    for size, time in [(8, 64)] if given.quick else [(8, 64), (1, 2048)]:
        latents = np.random.default_rng(0).standard_normal((size, time, 64), np.float32)
        passes = [gradient(jaxcpc.GRU(64, 128, rngs=nnx.Rngs(0)), latents)]
        for scan in (mingru.sequential_scan, mingru.parallel_scan):
            with mock.patch.object(mingru, "linear_scan", scan):
                passes.append(gradient(jaxcpc.MinGRU(64, 128, rngs=nnx.Rngs(0)), latents))
        rounds = [[timed(each, 10) for each in passes] for _ in range(5)]
        medians = map(statistics.median, zip(*rounds, strict=True))
        common.row(f"{size} × {time}", *(f"{1e3 * each:.1f}" for each in medians))
