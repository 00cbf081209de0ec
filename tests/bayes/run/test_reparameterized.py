"""`sample` on hierarchies as they are written, against answers found without sampling."""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxbayes as jb
from benchmarks.bayes.posteriors import normal
from benchmarks.bayes.sampling import hierarchies, sources
from jaxbayes.run import driver, reparameterized, scouting
from tests.formats.write_bayes import interrupted

KEY = jax.random.key(0)
SCHOOLS = hierarchies.load("schools")
pytestmark = pytest.mark.filterwarnings("ignore::jaxbayes.SamplingWarning")


def sample(posterior, key=KEY, **options):
    arguments = posterior.logdensity, posterior.init, posterior.supports
    return jb.sample(key, *arguments, data=posterior.data, devices=jax.devices()[:1], **options)


def assert_mean(draws, exact):
    """Within five Monte Carlo standard errors."""
    row = jb.Fit({"x": draws}).summary()["x"]
    assert row["ess_bulk"] > 500
    assert abs(row["mean"] - exact) < 5 * row["sd"] / np.sqrt(row["ess_bulk"])


def schools_by_quadrature():
    """The log of the evidence, with the density's own constants, and the mean of log tau."""
    logs, y, sigma = np.linspace(-10, 6, 801), SCHOOLS.data["y"], SCHOOLS.data["sigma"]
    likelihood = [
        stats.multivariate_normal.logpdf(y, cov=np.diag(sigma**2 + np.exp(2 * t)) + 25)
        for t in logs
    ]
    weights = np.exp(likelihood + logs - np.log1p(np.exp(2 * logs) / 25))
    return np.log(weights.sum() * 0.02) + 4 * np.log(2 * np.pi), weights @ logs / weights.sum()


@pytest.fixture(scope="module")
def schools():
    return sample(SCHOOLS)


def test_centred_eight_schools_is_right_and_says_what_was_found(schools):
    assert_mean(np.log(schools.draws["tau"]), schools_by_quadrature()[1])
    assert not schools.problems
    assert "Warm-up rescaled mu, theta by tau." in repr(schools)
    last = jax.tree.map(lambda leaf: leaf[0, -1], schools.draws)
    value = float(SCHOOLS.logdensity(last, SCHOOLS.data))
    assert schools.stats["logdensity"][0, -1] == pytest.approx(value, abs=0.01)
    with pytest.raises(ValueError, match="reparameterize=False"):
        schools.tuning()


def test_a_search_for_modes_just_after_a_new_map_probes_in_that_map(monkeypatch):
    stood, probed, search = [], [], scouting.modes.Search

    def scout(loop, moment, seen):
        stood.append((moment.states.logdensity[0], moment.coordinates is loop.moment.coordinates))
        return scouting.scout(loop, moment, seen)

    def spy(density, root, points, levels):
        probed.append((density(points[0])[0], *stood[-1]))
        return search(density, root, points, levels)

    monkeypatch.setattr(driver, "scout", scout)
    monkeypatch.setattr(scouting.modes, "Search", spy)
    monkeypatch.setattr(scouting, "_EARLIEST", 15)
    monkeypatch.setattr(scouting, "_LATEST", 15)
    sample(SCHOOLS, draws=10)
    ((found, expected, same_map),) = probed
    assert not same_map
    assert found == pytest.approx(expected, abs=1e-3)


def test_evidence_works_on_its_draws(schools):
    found = jb.evidence(KEY, SCHOOLS.logdensity, schools, data=SCHOOLS.data)
    assert found.log_value == pytest.approx(schools_by_quadrature()[0], abs=0.3)


def test_as_written_the_same_model_is_reported():
    fit = sample(SCHOOLS, reparameterize=False)
    assert not fit.reparameterization
    assert "divergences" in {problem.kind for problem in fit.problems}


@pytest.mark.parametrize("step", [20, 150])
def test_a_checkpoint_resumes_and_a_saved_fit_extends_to_the_same_draws(step, schools, tmp_path):
    with interrupted(tmp_path / "run", step):
        sample(SCHOOLS, draws=400, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="another reparameterize"):
        sample(SCHOOLS, draws=400, checkpoint=tmp_path / "run", reparameterize=False)
    sample(SCHOOLS, draws=400, checkpoint=tmp_path / "run").save(tmp_path / "fit")
    options = {"data": SCHOOLS.data, "draws": 600, "devices": jax.devices()[:1]}
    longer = jb.extend(jb.load(tmp_path / "fit"), SCHOOLS.logdensity, **options)
    np.testing.assert_equal(longer.draws, schools.draws)
    assert longer.reparameterization == schools.reparameterization


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": jb.hmc(), "chains": 64, "draws": 100, "keep": ["tau"]},
        pytest.param({"chains": 64, "draws": 100}, marks=pytest.mark.slow),
        pytest.param({"kernel": jb.cycle(jb.nuts(), jb.hmc()), "thin": 2}, marks=pytest.mark.slow),
    ],
)
def test_other_kernels_and_many_chains_are_right(options):
    arguments = SCHOOLS.logdensity, SCHOOLS.init, SCHOOLS.supports
    fit = jb.sample(KEY, *arguments, data=SCHOOLS.data, **options)
    assert_mean(np.log(fit.draws["tau"]), schools_by_quadrature()[1])


def test_a_crossed_model_agrees_with_quadrature_over_its_scales():
    rng = np.random.default_rng(0)
    designs = np.eye(4).repeat(5, 0), np.tile(np.eye(5), (4, 1))
    y = rng.normal(1 + designs[0] @ rng.normal(size=4) + designs[1] @ rng.normal(0, 0.3, 5))

    def logdensity(p):
        prior = normal(p["mu"], 0, 5) + normal(p["a"], 0, p["s"][0]) + normal(p["b"], 0, p["s"][1])
        mean = p["mu"] + (p["a"][:, None] + p["b"][None]).ravel()
        return prior + normal(p["s"], 0, 1) + normal(y, mean, 1.0)

    logs = np.array(list(itertools.product(np.linspace(-9, 2, 45), repeat=2)))
    between = np.array([design @ design.T for design in designs])
    covariances = np.tensordot(np.exp(2 * logs), between, 1) + np.eye(20) + 25
    squares = np.linalg.solve(covariances, y) @ y + np.linalg.slogdet(covariances)[1]
    weights = np.exp((logs - np.exp(2 * logs) / 2).sum(1) - squares / 2)
    init = {"mu": 0.0, "a": np.zeros(4), "b": np.zeros(5), "s": np.ones(2)}
    fit = jb.sample(KEY, logdensity, init, {"s": jb.positive}, devices=jax.devices()[:1])
    for scale, exact in enumerate(weights @ logs / weights.sum()):
        assert_mean(np.log(fit.draws["s"][..., scale]), exact)


def test_a_map_that_fits_no_better_is_dropped():
    def spoilt(*args, fitted=reparameterized.fitted):
        found = fitted(*args)
        stage = found.stages[0]
        return found._replace(stages=(stage._replace(prior_intercept=stage.origin + 30),))

    well_measured = SCHOOLS._replace(data=SCHOOLS.data | {"sigma": np.full(8, 3.0)})
    with mock.patch.object(reparameterized, "fitted", spoilt):
        fit = sample(well_measured)
    assert fit.reparameterization.startswith("Warm-up kept the model as written")


def test_a_model_without_a_hierarchy_compiles_nothing_more(compilations):
    regression = sources.load("kid_scores", None)
    sample(regression, draws=10, reparameterize=False)
    before = compilations()
    assert not sample(regression, draws=10).reparameterization
    assert compilations() == before


@pytest.mark.slow
@pytest.mark.parametrize(("dropped", "simulations"), [(True, 20), (False, 300)])
def test_calibration_passes_only_with_the_jacobian(dropped, simulations):
    def logdensity(p, y):
        prior = normal(p["v"], 0, 1) + normal(p["x"], 0, jnp.exp(p["v"]))
        return prior + normal(y, p["x"], 2.0)

    def draw_prior(key):
        noise = jax.random.normal(key, (5,))
        return {"v": noise[0], "x": jnp.exp(noise[0]) * noise[1:]}

    def forward(coordinates, z, right=reparameterized._forward):
        point, log_jacobian = right(coordinates, z)
        return point, log_jacobian * (not dropped)

    def simulator(key, p):
        return p["x"] + 2 * jax.random.normal(key, (4,))

    with (
        mock.patch.object(reparameterized, "_forward", forward),
        # The fitted map is judged first, and always wins.
        mock.patch.object(reparameterized, "_misfit", side_effect=itertools.cycle([0, 1])),
    ):
        result = jb.check_model(KEY, logdensity, draw_prior, simulator, simulations=simulations)
    assert result.passed != dropped


TARGETS = {"funnel_10": 70, "funnel_100": 70, "schools": 80, "radon": 22, "seeds": 40}
TARGETS |= {"election": 20, "horseshoe": 35, "three_levels": 10, "random_walk": 20, "student": 15}


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("double", [False, True], ids=["float32", "float64"])
def test_a_centred_model_is_efficient_and_agrees_with_the_non_centred_one(name, double, shared):
    with jax.enable_x64(double):
        centred, by_hand = (hierarchies.load(name, shared, centred=x) for x in (True, False))
        fit = sample(centred)
        kernel = jb.nuts(target_acceptance=0.95)
        other = sample(by_hand, kernel=kernel, reparameterize=False, draws=2000)
        reports = centred.report(fit.draws), by_hand.report(other.draws)
    ours, theirs = (jb.Fit(report).summary().values() for report in reports)
    gradients = fit.warmup_gradients + fit.stats["gradients"].sum()
    assert not fit.problems
    assert 1000 * min(row["ess_bulk"] for row in ours) / gradients > TARGETS[name]
    for one, two in zip(ours, theirs, strict=True):
        error = one["sd"] * np.sqrt(1 / one["ess_bulk"] + 1 / two["ess_bulk"])
        assert abs(one["mean"] - two["mean"]) < 5 * error
