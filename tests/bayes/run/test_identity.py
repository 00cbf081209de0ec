"""A changed model never gets the old one's answer, and an unchanged one is never refused."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from jax.scipy.stats import norm

import jaxbayes as jb
from jaxbayes import nn
from tests.formats import chains, copies

KEY, ONE = jax.random.key(0), {"devices": jax.devices()[:1]}
Y = np.random.default_rng(0).normal(1000, 300, 200)
pytestmark = [
    pytest.mark.long,
    pytest.mark.filterwarnings("ignore:.*(ESS|R-hat):jaxbayes.SamplingWarning"),
]


def model(width):
    """At the start the likelihood is -10⁸, whose rounding hides the prior."""
    return lambda p, y: norm.logpdf(p["mu"], 0, width) + norm.logpdf(y, p["mu"], p["sd"]).sum()


def run(logdensity, **options):
    options = {"data": Y, "draws": 50, **ONE} | options
    return jb.sample(KEY, logdensity, {"mu": 0, "sd": 1}, {"sd": jb.positive}, **options)


@pytest.mark.parametrize("kernel", [None, jb.random_walk()], ids=["nuts", "walk"])
def test_another_prior_is_refused_where_the_start_cannot_show_it(kernel, tmp_path):
    fit = run(model(1000), checkpoint=tmp_path, kernel=kernel)
    with pytest.raises(ValueError, match=r"checkpoint .* another logdensity"):
        run(model(500), checkpoint=tmp_path, kernel=kernel)
    with pytest.raises(ValueError, match="fit was made with another logdensity"):
        jb.extend(fit, model(500), data=Y, draws=5, kernel=kernel, **ONE)
    longer = jb.extend(fit, model(1000.0), data=Y, draws=5, kernel=kernel, **ONE)
    assert longer.draws["mu"].shape == (4, 55)


@pytest.mark.parametrize("other", [lambda p: p["sd"], lambda p: 1.1 * p["mu"], None, "sd"])
def test_another_keep_is_refused(other, tmp_path):
    fit = run(model(1000), checkpoint=tmp_path, keep=lambda p: p["mu"])
    with pytest.raises(ValueError, match="another keep"):
        run(model(1000), checkpoint=tmp_path, keep=other)
    with pytest.raises(ValueError, match="another keep"):
        jb.extend(fit, model(1000), data=Y, draws=5, keep=other, **ONE)


def test_another_conditional_inside_a_kernel_is_refused(tmp_path):
    def sample(shift):
        kernel = jb.exact(lambda key, _: shift + jax.random.normal(key))
        return jb.sample(KEY, norm.logpdf, 0, kernel=kernel, checkpoint=tmp_path, **ONE).draws

    np.testing.assert_array_equal(sample(0.0), sample(0.0))
    with pytest.raises(ValueError, match="another kernel"):
        sample(0.5)


def test_another_order_of_summation_is_no_other_density(four_devices):
    y = np.random.default_rng(0).normal(0, 0.24, 8000)  # The terms nearly cancel.
    fit = jb.sample(
        KEY, model(1), {"mu": 0, "sd": 0.24}, {"sd": jb.positive}, data=y, draws=10, chains=1
    )
    assert jb.extend(fit, model(1), data=jb.shard(y), draws=5).draws["mu"].shape == (1, 15)


def test_a_fit_of_the_first_release_refuses_a_change_that_only_its_last_points_show():
    call, fit = chains.FITS["hmc"], jb.load(copies.RELEASE / "fits" / "hmc.jaxbayes")
    del fit._continuation["identity"]["logdensity"]  # its values at the start
    other = call._replace(logdensity=lambda p, y: call.logdensity(p, y) - p["rate"])
    with pytest.raises(ValueError, match="another logdensity: it had other values"):
        other.extend(fit, 5)


def test_a_network_with_another_prior_or_function_is_refused(tmp_path):
    x = np.linspace(-2, 2, 20)

    def fit(width=10.0, activation=jax.nn.tanh, seed=0):
        def prior(weights):
            return sum(norm.logpdf(w, 0, width).sum() for w in weights.values())

        module = nn.MLP(1, [2], 1, activation=activation, rngs=nnx.Rngs(seed))
        options = {"prior": prior, "method": nn.MAP(steps=100), "checkpoint": tmp_path}
        return nn.fit(KEY, module, x, 2 * x, **options).draws

    np.testing.assert_equal(fit(), fit())
    for name, change in [
        ("prior", {"width": 0.01}),
        ("network", {"activation": jax.nn.elu}),
        ("start", {"seed": 1}),
    ]:
        with pytest.raises(ValueError, match=f"another {name}"):
            fit(**change)


HOLD = "import sys, filelock\nwith filelock.FileLock(sys.argv[1]): print(flush=True); input()"


def test_a_second_process_is_refused_and_a_finished_run_writes_nothing(tmp_path):
    command = [sys.executable, "-c", HOLD, tmp_path / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with pytest.raises(RuntimeError, match="in use by another run"):
            run(model(1000), checkpoint=tmp_path)
        first.communicate(b"\n")
    assert not list(tmp_path.glob("*.jb"))
    fit = run(model(1000), checkpoint=tmp_path)
    (tmp_path / ".lock").unlink(missing_ok=True)
    # Root may write anywhere, so what shows that a read-only folder serves is that nothing changes.
    before = {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.iterdir()]}
    np.testing.assert_equal(run(model(1000), checkpoint=tmp_path).draws, fit.draws)
    assert {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.iterdir()]} == before


def test_a_bucket_is_not_taken_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="local or a mounted folder"):
        run(model(1000), checkpoint="gs://bucket/run")
    with pytest.raises(ValueError, match="local or a mounted folder"):
        run(model(1000)).save(Path("s3://bucket/fit.jb"))
    assert not list(tmp_path.iterdir())
