"""Ours, NumPyro and BlackJAX, on the same JAX density.

A peer is given more than its usual front end would give it: warm-up and sampling are one compiled
program with no progress bar, and on a CPU each chain has a device of its own, so that all cores
work and no chain waits for another's tree.
"""

import importlib
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, PartitionSpec

import jaxbayes as jb
from benchmarks.bayes.posteriors import Posterior
from benchmarks.bayes.sampling import sources
from benchmarks.bayes.sampling.job import CHAINS, Job, Run
from jaxbayes.target.layout import Layout

WARMUP = 1000


def run(job: Job) -> Iterator[Run]:
    """Time the job's one metric. Imports and the start of the back end are not timed."""
    jax.config.update("jax_enable_x64", not job.float32)
    if job.library != "jaxbayes" and job.chain_method == "devices":
        jax.config.update("jax_num_cpu_devices", CHAINS)
    importlib.import_module({"numpyro": "numpyro.infer"}.get(job.library, job.library))
    posterior = sources.load(job.posterior, Path(job.data) if job.data else None, job.library)
    key = jax.block_until_ready(jax.random.key(job.seed))
    yield (_ours if job.library == "jaxbayes" else _peer)(job, posterior, key)


def sample(key: jax.Array, posterior: Posterior, **options: Any) -> tuple[jb.Fit, float]:
    """`jaxbayes.sample` as a user calls it, and its seconds."""
    start = time.perf_counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jb.SamplingWarning)
        options = {"data": posterior.data, "supports": posterior.supports, **options}
        fit = jb.sample(key, posterior.logdensity, posterior.init, progress=False, **options)
    return fit, time.perf_counter() - start


def gradients(fit: jb.Fit) -> int:
    """How many gradients the run took, warm-up included."""
    return int(fit.warmup_gradients + np.sum(fit.stats["gradients"]))


def flat_density(posterior: Posterior) -> tuple[Layout, np.ndarray, Callable[..., jax.Array]]:
    """The layout, the start and the density in unconstrained coordinates."""
    init = {name: np.asarray(value, float) for name, value in posterior.init.items()}
    layout = Layout.of(init, posterior.supports)

    def logdensity(vector: jax.Array, data: Any = posterior.data) -> jax.Array:
        position, log_jacobian = layout.unflatten(vector)
        return posterior.logdensity(position, data) + log_jacobian

    return layout, layout.flatten(init), logdensity


def _ours(job: Job, posterior: Posterior, key: jax.Array) -> Run:
    fit, first = sample(key, posterior, chains=CHAINS, draws=job.draws)
    _, compiled = sample(key, posterior, chains=CHAINS, draws=job.draws)
    divergences = int(np.sum(fit.stats["diverging"]))
    return Run(job.metrics[0], fit.draws, first, compiled, gradients(fit), divergences)


def _peer(job: Job, posterior: Posterior, key: jax.Array) -> Run:
    layout, start, logdensity = flat_density(posterior)
    starts = start + np.random.default_rng(job.seed).uniform(-1, 1, (CHAINS, len(start)))
    keys = jax.block_until_ready(jax.random.split(key, CHAINS))
    chain = {"numpyro": numpyro_chain, "blackjax": _blackjax}[job.library]

    def one_chain(key: jax.Array, start: jax.Array) -> tuple:
        return chain(key, logdensity, start, job.metrics[0], job.draws)

    def on_device(keys: jax.Array, starts: jax.Array) -> tuple:
        return jax.tree.map(lambda leaf: leaf[None], one_chain(keys[0], starts[0]))

    chains = jax.vmap(one_chain)
    if job.chain_method == "devices":
        mesh, spec = jax.make_mesh((CHAINS,), ("c",), (AxisType.Auto,)), PartitionSpec("c")
        chains = jax.shard_map(on_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    began = time.perf_counter()
    program = jax.jit(chains).lower(keys, starts).compile()
    ready = time.perf_counter()
    vectors, steps, diverged = jax.device_get(program(keys, starts))
    draws = layout.unflatten(vectors)[0]
    end = time.perf_counter()
    return Run(
        job.metrics[0], draws, end - began, end - ready, int(steps.sum()), int(diverged.sum())
    )


def numpyro_chain(
    key: jax.Array, logdensity: Any, start: jax.Array, metric: str, draws: int, warmup: int = WARMUP
) -> tuple:
    """One chain's draws, gradient counts and divergences."""
    from numpyro.infer import NUTS

    kernel = NUTS(potential_fn=lambda vector: -logdensity(vector), dense_mass=metric == "dense")

    def step(state: Any, _: None) -> tuple:
        state = kernel.sample(state, (), {})
        return state, (state.z, state.num_steps, state.diverging)

    state = kernel.init(key, warmup, start, (), {})
    vectors, steps, diverged = jax.lax.scan(step, state, length=warmup + draws)[1]
    return vectors[warmup:], steps, diverged[warmup:]


def _blackjax(key: jax.Array, logdensity: Any, start: jax.Array, metric: str, draws: int) -> tuple:
    import blackjax

    if metric == "low_rank":
        rank = min(len(start), 32)
        warmup = blackjax.window_adaptation_low_rank(
            blackjax.nuts, logdensity, max_rank=rank, gradient_based_init=True
        )
    else:
        warmup = blackjax.window_adaptation(blackjax.nuts, logdensity, metric == "diagonal")
    warmup_key, key = jax.random.split(key)
    (_, tuning), history = warmup.run(warmup_key, start, WARMUP)
    # The low-rank warm-up hands back an estimated centre, which can lie far out in the tails.
    state = jax.tree.map(lambda leaf: leaf[-1], history.state)
    kernel = blackjax.nuts(logdensity, **tuning)

    def step(state: Any, key: jax.Array) -> tuple:
        state, info = kernel.step(key, state)
        return state, (state.position, info.num_integration_steps, info.is_divergent)

    vectors, steps, diverged = jax.lax.scan(step, state, jax.random.split(key, draws))[1]
    return vectors, history.info.num_integration_steps.sum() + steps.sum(), diverged
