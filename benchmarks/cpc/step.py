"""A whole training step (forward, backward, Adam) against the same network in PyTorch.

python -m benchmarks run cpc_step [--only {audio,image}]

PyTorch gets our weights, and the two losses must agree before anything is timed.
"""

import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import jaxcpc
from benchmarks.cpc import common
from jaxcpc.models.patches import Augmentation


def our_step(model: jaxcpc.CPC, batch: np.ndarray) -> Callable[[], float]:
    state, step = jaxcpc.make_step(jax.random.key(0), nnx.clone(model), optax.adam(2e-4))
    state, compiled = jax.tree.map(jax.numpy.copy, state), jax.jit(step, donate_argnums=0)

    def run() -> float:
        nonlocal state
        state, metrics = jax.block_until_ready(compiled(state, batch))
        return float(metrics.loss)

    return run


def timed(function: Callable, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    return (time.perf_counter() - start) / repeats


def main(kind: str, batch_size: int | None, rounds: int) -> None:
    from benchmarks.cpc import torch_peer

    generator, rngs = np.random.default_rng(0), nnx.Rngs(0)
    model: Any
    if kind == "audio":
        model = jaxcpc.AudioCPC("v1", rngs=rngs)
        batch = generator.standard_normal((batch_size or 8, 20_480), np.float32)
        layouts = {
            "PyTorch": torch_peer.audio_step(model, batch),
            "torch.compile": torch_peer.audio_step(model, batch, compiled=True),
        }
    else:
        model = jaxcpc.ImageCPC(image_shape=(28, 28), rngs=rngs)
        # Without jitter, and mirrored so that flips change nothing, both see the same pixels.
        model.design = model.design._replace(augmentation=Augmentation())
        half = generator.random((batch_size or 16, 28, 14), np.float32)
        batch = np.concatenate([half, half[:, :, ::-1]], axis=2)
        layouts = {
            "PyTorch": torch_peer.image_step(model, batch, channels_last=False),
            "PyTorch, channels last": torch_peer.image_step(model, batch, channels_last=True),
            "torch.compile": torch_peer.image_step(model, batch, channels_last=True, compiled=True),
        }
    steps = {"jaxcpc": our_step(model, batch), **layouts}

    start = time.perf_counter()
    losses = [[steps["jaxcpc"]()]]
    first = time.perf_counter() - start
    losses[0].append(steps["jaxcpc"]())
    losses += [[step(), step()] for step in layouts.values()]
    np.testing.assert_allclose(losses[1:], losses[:1] * len(layouts), rtol=1e-3)

    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            times[name].append(timed(step, 1 if kind == "audio" else 20))
    ours = statistics.median(times["jaxcpc"])
    common.header(f"{kind} {model.preset}, batch of {len(batch)}", "ms a step", "range", "÷ ours")
    for name, each in times.items():
        median = statistics.median(each)
        spread = f"{1e3 * min(each):.1f} to {1e3 * max(each):.1f}"
        common.row(name, f"{1e3 * median:.1f}", spread, f"{median / ours:.2f}")
    print(f"\nOur first step, with compilation, took {first:.1f} s.")


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--only", choices=["audio", "image"])
    parser.add_argument("--batch-size", type=int)
    given = parser.parse_args()
    if importlib.util.find_spec("torch") is None:
        print("Skipped: PyTorch is missing. Install it with `pip install torch`.")
    else:
        for each in [given.only] if given.only else ["image", "audio"]:
            main(each, given.batch_size, rounds=1 if given.quick else 5)
