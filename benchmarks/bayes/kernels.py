"""Kernels against their peers, and the memory of a large model.

- A step through our interface against BlackJAX's, at the same tuning, in a compiled scan.
- NUTS within Gibbs on a spike-and-slab regression against NumPyro's DiscreteHMCGibbs.
- The peak memory of a 10,000-parameter model beyond its draws.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxbayes as jb


def _fresh(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _regression(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(0)
    x = generator.normal(size=(rows, columns))
    y = x[:, :4] @ [1.0, -0.6, 0.3, 0.2] + generator.normal(size=rows)
    return x.astype("f4"), y.astype("f4")


def step_costs(steps: int) -> None:
    """Microseconds a step on a logistic regression of 500 rows and 20 columns."""
    import blackjax

    x, y = _regression(500, 20)

    def likelihood(beta: jax.Array) -> jax.Array:
        return jnp.sum(jax.nn.log_sigmoid(np.sign(y) * (x @ beta)))

    def density(beta: jax.Array) -> jax.Array:
        return likelihood(beta) - beta @ beta / 2

    def propose(key: jax.Array, beta: jax.Array) -> jax.Array:
        return beta + 0.05 * jax.random.normal(key, beta.shape)

    zeros, ones = jnp.zeros(20), jnp.ones(20)
    stepping_out = {"interval": blackjax.mcmc.slice.stepping_out, "max_expansions": 32}
    pairs = {
        "NUTS": (jb.nuts(step_size=0.05), blackjax.nuts(density, 0.05, ones)),
        "HMC": (jb.hmc(step_size=0.05, num_steps=8), blackjax.hmc(density, 0.05, ones, 8)),
        "MALA": (jb.mala(step_size=0.003), blackjax.mala(density, 0.003)),
        "random walk": (jb.random_walk(step_size=0.05), blackjax.normal_random_walk(density, 0.05)),
        "Metropolis-Hastings": (jb.metropolis_hastings(propose), blackjax.rmh(density, propose)),
        "slice": (
            jb.slice_sampler(step_size=0.3),
            blackjax.coordinate_slice(density, initial_widths=0.3, **stepping_out),
        ),
        "elliptical slice": (
            jb.elliptical_slice(zeros, ones),
            blackjax.elliptical_slice(likelihood, mean=zeros, cov=ones),
        ),
    }

    def compiled(algorithm: Any, count: int) -> Callable[[], Any]:
        def step(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
            state = algorithm.step(key, state)[0]
            return state, state.position

        run = jax.jit(lambda keys: jax.lax.scan(step, algorithm.init(zeros), keys)[1])
        keys = jax.random.split(jax.random.key(0), count)
        return lambda: run(keys).block_until_ready()

    print("| kernel | ours, µs a step | BlackJAX | ours ÷ BlackJAX |\n|---|---|---|---|")
    for name, (ours, theirs) in pairs.items():
        count = steps // {"slice": 50, "NUTS": 5, "HMC": 5, "elliptical slice": 5}.get(name, 1)
        runs = [compiled(jb.to_blackjax(ours, density), count), compiled(theirs, count)]
        best = [np.inf, np.inf]
        for _ in range(6):
            for side, run in enumerate(runs):
                started = time.perf_counter()
                run()
                best[side] = min(best[side], (time.perf_counter() - started) / count * 1e6)
        print(f"| {name} | {best[0]:.1f} | {best[1]:.1f} | {best[0] / best[1]:.2f} |", flush=True)


def _spike_and_slab(sampler: str, seed: int, draws: int) -> tuple[float, float, Any, Any]:
    """Seconds of a first call, the least bulk ESS, and the effects' means and standard errors."""
    x, y = _regression(100, 20)
    if sampler == "jaxbayes":

        def logdensity(p: Any, data: Any) -> jax.Array:
            prior = p["z"].sum() * np.log(0.2 / 0.8) - (p["beta"] @ p["beta"] + p["sigma"] ** 2) / 2
            mean = data["x"] @ (p["z"] * p["beta"])
            return prior + jax.scipy.stats.norm.logpdf(data["y"], mean, p["sigma"]).sum()

        def run(key: jax.Array) -> Any:
            kernel = jb.gibbs({("beta", "sigma"): jb.nuts(), "z": jb.categorical(2)})
            init = {"beta": np.zeros(20), "sigma": 1, "z": np.ones(20, int)}
            supports, data = {"sigma": jb.positive, "z": jb.discrete}, {"x": x, "y": y}
            return jb.sample(
                key, logdensity, init, supports, data=data, kernel=kernel, draws=draws
            ).draws

    else:
        import numpyro
        from numpyro import distributions, infer

        numpyro.set_host_device_count(4)

        def model() -> None:
            z = numpyro.sample("z", distributions.Bernoulli(0.2).expand([20]))
            beta = numpyro.sample("beta", distributions.Normal().expand([20]))
            sigma = numpyro.sample("sigma", distributions.HalfNormal())
            numpyro.sample("y", distributions.Normal(x @ (z * beta), sigma), obs=y)

        def run(key: jax.Array) -> Any:
            kernel = infer.DiscreteHMCGibbs(infer.NUTS(model), modified="modified" in sampler)
            chains = infer.MCMC(
                kernel, num_warmup=1000, num_samples=draws, num_chains=4, progress_bar=False
            )
            chains.run(key)
            return jax.device_get(chains.get_samples(group_by_chain=True))

    key = jax.random.key(seed)
    started = time.perf_counter()
    result = run(key)
    seconds = time.perf_counter() - started
    table = jb.Fit({"effect": result["z"] * result["beta"], "sigma": result["sigma"]}).summary()
    ess, means, errors = (
        np.array([r[c] for r in table.values()]) for c in ("ess_bulk", "mean", "mcse")
    )
    return seconds, ess.min(), means, errors


def gibbs_speed(seeds: int, draws: int) -> bool:
    """Four chains on 20 candidate predictors, a fresh process each. True if the answers agree."""
    samplers = ["jaxbayes", "NumPyro", "NumPyro, modified"]
    if not find_spec("numpyro"):
        print("NumPyro is not installed, so it is skipped.")
        samplers = samplers[:1]
    runs = [
        [_fresh(_spike_and_slab, name, seed, draws) for name in samplers] for seed in range(seeds)
    ]
    print("\n| sampler | seconds | least ESS | ESS a second | ours ÷ this |\n|---|---|---|---|---|")
    agree, rates = True, []
    for name, own in zip(samplers, zip(*runs, strict=True), strict=True):
        seconds, ess = (np.median([run[column] for run in own]) for column in (0, 1))
        rates.append(ess / seconds)
        print(
            f"| {name} | {seconds:.1f} | {ess:.0f} | {rates[-1]:.0f} | {rates[0] / rates[-1]:.1f} |"
        )
        ours = runs[0][0]
        agree &= bool((abs(own[0][2] - ours[2]) < 5 * np.hypot(own[0][3], ours[3])).all())
    return agree


def _large(size: int) -> tuple[float, float, float, float]:
    scales = np.geomspace(0.1, 10, size).astype("f4")
    started = time.perf_counter()
    fit = jb.sample(jax.random.key(0), lambda x: -jnp.sum((x / scales) ** 2) / 2, np.zeros(size))
    seconds, peak = (
        time.perf_counter() - started,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    error = abs(fit.draws.std((0, 1)) / scales - 1).max()
    return seconds, peak * 1024 / 1e9, fit.draws.nbytes / 1e9, error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["steps", "gibbs", "memory"])
    parser.add_argument("--data", help="not needed: all data here are simulated")
    parser.add_argument("--quick", action="store_true")
    options, right = parser.parse_args(), True
    if "steps" in options.parts:
        step_costs(1000 if options.quick else 5000)
    if "gibbs" in options.parts:
        right &= gibbs_speed(1 if options.quick else 3, 2000)
    if "memory" in options.parts:
        size = 1000 if options.quick else 10_000
        seconds, peak, draws, error = _fresh(_large, size)
        right &= error < 0.15
        print(
            f"\n{size} parameters: {seconds:.0f} s, and the whole process peaks at "
            f"{peak - draws:.2f} GB beyond {draws:.2f} GB of draws. Worst sd: {error:.0%} off."
        )
    if not right:
        raise SystemExit("An answer was wrong, so these timings do not count.")


if __name__ == "__main__":
    main()
