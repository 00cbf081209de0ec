"""MAP against NumPyro's AutoDelta, and evidence and LOO against the sampling before them.

Each timing is a first call in a new process, so compilation counts. Imports of JAX, NumPyro and
jaxbayes do not. NumPyro gets the better of its BFGS and of Adam, tuned beforehand at no charge.
"""

import argparse
import importlib.util
import multiprocessing
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jaxbayes as jb
from benchmarks.bayes import posteriors
from jaxbayes.target import Layout, prepare_position

ACCURACY = 0.02  # standard errors
RATES, LENGTHS = (0.03, 0.3, 3.0, 30.0), (1000, 10_000)


def _regression(p: Any, d: Any) -> jax.Array:
    mean = p.get("alpha", p.get("Intercept", 0)) + d["x"] @ p.get("beta", p.get("b"))
    return norm.logpdf(d["y"], mean, p["sigma"])


LIKELIHOODS: dict[str, Callable[..., jax.Array]] = {
    **dict.fromkeys(("autoregression", "diamonds", "kid_scores", "earnings"), _regression),
    "eight_schools": lambda p, d: norm.logpdf(d["y"], p["mu"] + p["tau"] * p["z"], d["sigma"]),
    "mixture": lambda p, d: jnp.logaddexp(
        jnp.log(p["theta"]) + norm.logpdf(d["y"], p["mu"][0], p["sigma"][0]),
        jnp.log1p(-p["theta"]) + norm.logpdf(d["y"], p["mu"][1], p["sigma"][1]),
    ),
}


def _child(function: Callable[..., Any], name: str, folder: Path, *args: Any) -> Any:
    warnings.simplefilter("ignore")
    jax.config.update("jax_enable_compilation_cache", False)
    jax.jit(abs)(1.0)  # Starts the back end, which every contender needs.
    return function(posteriors.load(name, folder), *args)


def fresh(*args: Any) -> Any:
    """Run in a child of this process, which has imported everything and compiled nothing."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_child, *args).result()


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def ours(p: posteriors.Posterior) -> tuple[float, float, Any]:
    def run() -> Any:
        return jb.map_estimate(p.logdensity, p.init, data=p.data, supports=p.supports).params

    first, params = timed(run)
    return first, timed(run)[0], params


def error(params: Any, truth: tuple[Any, Any]) -> float:
    gaps = jax.tree.map(lambda x, mode, sd: np.max(abs(x - mode) / sd), params, *truth)
    return float(np.max(np.nan_to_num(jax.tree.leaves(gaps), nan=np.inf, posinf=np.inf)))


def prepare(p: posteriors.Posterior) -> tuple[tuple[Any, Any], tuple[float, int]]:
    """The float64 mode with its errors, and the shortest schedule for Adam that reaches it."""
    import optax

    with jax.enable_x64(True):
        best = jb.map_estimate(p.logdensity, p.init, data=p.data, supports=p.supports)
    # On a boundary there is no standard error, so those parameters are measured in units of 1.
    truth = best.params, jax.tree.map(lambda x: np.nan_to_num(x, nan=1), best.standard_errors)
    init = prepare_position(p.init, p.supports)
    layout = Layout.of(init, p.supports)

    @jax.jit
    def adam(rate: float, length: int) -> Any:
        def step(number: jax.Array, state: Any) -> Any:
            slope = jax.grad(lambda x: -p.logdensity(layout.unflatten(x)[0], p.data))(state[0])
            update, memory = optax.scale_by_adam().update(slope, state[1])
            return state[0] - rate * 1e-3 ** (number / length) * update, memory

        start = jnp.asarray(layout.flatten(init), float)
        end, _ = jax.lax.fori_loop(0, length, step, (start, optax.scale_by_adam().init(start)))
        return layout.unflatten(end)[0]

    for length in LENGTHS:
        least, rate = min((error(adam(rate, length), truth), rate) for rate in RATES)
        if least < ACCURACY:
            break
    return truth, (rate, length)


def auto_delta(p: posteriors.Posterior, schedule: tuple[float, int] | None) -> tuple[float, Any]:
    import numpyro
    from numpyro.distributions import ImproperUniform, constraints
    from numpyro.infer import SVI, Trace_ELBO, autoguide, init_to_value

    sets = {
        None: constraints.real,
        jb.positive: constraints.positive,
        jb.unit_interval: constraints.unit_interval,
        jb.ordered: constraints.ordered_vector,
    }

    def model(data: Any) -> None:
        params = {
            name: numpyro.sample(name, ImproperUniform(sets[p.supports.get(name)], (), np.shape(x)))
            for name, x in p.init.items()
        }
        numpyro.factor("density", p.logdensity(params, data))

    def run() -> Any:
        start = prepare_position(p.init, p.supports)
        guide = autoguide.AutoDelta(model, init_loc_fn=init_to_value(values=start))
        rate, length = schedule or (0, 1)
        adam = numpyro.optim.Adam(lambda number: rate * 1e-3 ** (number / length))
        svi = SVI(model, guide, adam if schedule else numpyro.optim.Minimize(), Trace_ELBO())
        result = svi.run(jax.random.key(0), length, p.data, progress_bar=False)
        return jax.device_get(guide.median(result.params))

    return timed(run)


def after_sampling(p: posteriors.Posterior, name: str) -> list[float]:
    key, likelihood = jax.random.key(0), LIKELIHOODS.get(name)
    seconds, fit = timed(
        lambda: jb.sample(
            key, p.logdensity, p.init, data=p.data, supports=p.supports, progress=False
        )
    )
    evidence, result = timed(lambda: jb.evidence(key, p.logdensity, fit, data=p.data))
    if likelihood is None:
        return [seconds, evidence, result.standard_error, np.nan]
    model = jb.Model(
        lambda params: p.logdensity(params, p.data) - likelihood(params, p.data).sum(), likelihood
    )
    loo, _ = timed(lambda: jb.loo(model, fit, data=p.data))
    return [seconds, evidence, result.standard_error, loo]


def map_table(names: list[str], folder: Path) -> bool:
    peer = importlib.util.find_spec("numpyro") is not None
    if peer:
        import numpyro.infer.autoguide  # noqa: F401
    else:
        print("numpyro is not installed, so its columns are skipped.\n")
    print(
        "| posterior | ours, s | again, s | error "
        "| AutoDelta Adam, s | error | AutoDelta BFGS, s | error | speed-up |"
    )
    print("|---|" + "--:|" * 8)
    accurate = True
    for name in names:
        truth, schedule = fresh(prepare, name, folder)
        first, again, params = fresh(ours, name, folder)
        accurate &= error(params, truth) < ACCURACY
        cells = [name, f"{first:.2f}", f"{again:.3f}", f"{error(params, truth):.1g}"]
        if peer:
            runs = [fresh(auto_delta, name, folder, choice) for choice in (schedule, None)]
            runs = [(seconds, error(found, truth)) for seconds, found in runs]
            cells += [cell for s, gap in runs for cell in (f"{s:.2f}", f"{gap:.1g}")]
            reached = [seconds for seconds, gap in runs if gap < ACCURACY]
            ratio = min(reached or [seconds for seconds, _ in runs]) / first
            cells.append(f"{'' if reached else 'over '}{ratio:.1f}×")
        print(f"| {' | '.join(cells)} |", flush=True)
    return accurate


def cost_table(names: list[str], folder: Path) -> None:
    print("| posterior | sample, s | evidence, s | its error, nats | loo, s |\n|---|" + "--:|" * 4)
    for name in names:
        sample, evidence, nats, loo = fresh(after_sampling, name, folder, name)
        last = "" if np.isnan(loo) else f"{loo:.2f}"
        print(f"| {name} | {sample:.2f} | {evidence:.2f} | {nats:.3f} | {last} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder that holds posteriors/")
    parser.add_argument("--quick", action="store_true", help="one posterior")
    parser.add_argument("--only", choices=["map", "cost"])
    parser.add_argument("--posteriors", nargs="+", choices=list(posteriors.BUILDERS))
    options = parser.parse_args()
    if options.data is None:
        print("Skipped: this benchmark needs --data, the folder that holds posteriors/.")
        return
    names = options.posteriors or (["kid_scores"] if options.quick else list(posteriors.BUILDERS))
    accurate = options.only == "cost" or map_table(names, options.data / "posteriors")
    if options.only != "map":
        print()
        cost_table(names, options.data / "posteriors")
    if not accurate:
        sys.exit(f"A MAP estimate was more than {ACCURACY} standard errors off.")


if __name__ == "__main__":
    main()
