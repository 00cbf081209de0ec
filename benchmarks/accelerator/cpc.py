"""A CPC training step on the device, against the loss's own slope and against the CPU."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import jaxcpc
from benchmarks.accelerator.parts import Result, Scope

_RISE = 0.01  # of the loss, over the finite difference: well above TF32's noise, and nearly linear


def _task(kind: str) -> tuple[jaxcpc.CPC, np.ndarray]:
    rng, rngs = np.random.default_rng(0), nnx.Rngs(0)
    if kind == "audio":
        return jaxcpc.AudioCPC(rngs=rngs), rng.standard_normal((4, 5_120), np.float32)
    return jaxcpc.ImageCPC(rngs=rngs), rng.random((4, 32, 32, 3), np.float32)


def _flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(np.asarray(leaf, float)) for leaf in jax.tree.leaves(tree)])


def _check(kind: str) -> Result:
    model, batch = _task(kind)
    start, step = jaxcpc.make_step(jax.random.key(0), model, optax.sgd(1.0))
    start, step = jax.device_get(start), jax.jit(step)
    after, metrics = jax.device_get(step(start, batch))
    # A plain step of size one subtracts the gradient.
    gradient = jax.tree.map(np.subtract, start.params, after.params)
    length = np.linalg.norm(_flat(gradient))

    def loss_along(distance: float) -> float:
        params = jax.tree.map(lambda p, g: p + np.float32(distance) * g, start.params, gradient)
        return float(step(start._replace(params=params), batch)[1].loss)

    distance = _RISE / 2 / length**2
    slope_error = abs((loss_along(distance) - loss_along(-distance)) / _RISE - 1)
    result = {"case": kind, "passed": slope_error < 0.1, "loss": float(metrics.loss)}
    result["slope's error"] = slope_error
    if jax.default_backend() != "cpu":
        on_cpu, cpu_metrics = step(*jax.device_put((start, batch), jax.devices("cpu")[0]))
        loss_error = abs(float(metrics.loss) / float(cpu_metrics.loss) - 1)
        error = float(np.linalg.norm(_flat(after.params) - _flat(on_cpu.params)) / length)
        result["passed"] = result["passed"] and loss_error < 2e-3 and error < 0.05
        result |= {"loss against the CPU": loss_error, "gradient against the CPU": error}
    return result


def check_step(scope: Scope) -> Iterator[Result]:
    """The "small" presets, at the precision that users get, which on a GPU is TF32."""
    for kind in ["audio", "image"][: scope.pick(smoke=1, cpu=2, full=2)]:
        yield _check(kind)
