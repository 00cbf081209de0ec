import json
import zipfile

import jax
import numpy as np
import pytest
from scipy import stats

from benchmarks.bayes import posteriors
from benchmarks.bayes.sampling import sources


@pytest.mark.parametrize("name", posteriors.BUILDERS)
def test_simulated_data_have_the_shapes_of_the_real_data(name, shared):
    simulated, real = sources.load(name, None), sources.load(name, shared)
    assert jax.tree.map(np.shape, simulated.data) == jax.tree.map(np.shape, real.data)
    assert simulated.reference is None


def test_every_posterior_builds_without_data_and_has_a_scalar_density():
    for name in sources.NAMES:
        posterior = sources.load(name, None)
        assert all(np.isfinite(leaf).all() for leaf in posterior.data.values())
        assert jax.eval_shape(posterior.logdensity, posterior.init, posterior.data).shape == ()


def test_the_exact_references_are_the_moments_of_their_densities():
    gaussian = sources.load("ill_conditioned", None)
    covariance = np.linalg.inv(gaussian.data["whitener"].T @ gaussian.data["whitener"])
    assert np.linalg.cond(covariance) == pytest.approx(1e4)
    sds = [moments["sd"] for moments in gaussian.reference.values()]
    np.testing.assert_allclose(sds, np.sqrt(np.diag(covariance)))
    variance = stats.norm.expect(np.exp, lb=-12, ub=12)
    assert sources.load("funnel", None).reference["x[9]"]["sd"] == pytest.approx(variance**0.5)


def test_a_posteriordb_clone_is_read(tmp_path):
    def store(folder, stem, content):
        path = tmp_path / "posterior_database" / folder / f"{stem}.json.zip"
        path.parent.mkdir(parents=True)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(f"{stem}.json", json.dumps(content))
        return path

    store("data/data", "garch", {"T": 3, "y": [1, 2, 4], "sigma1": 0.5})
    draws = store(
        "reference_posteriors/draws/draws", "garch-garch11", [{"mu": [1, 1]}, {"mu": [5, 5]}]
    )
    posterior = sources.load("garch", tmp_path)
    assert posterior.data["y"].tolist() == [1, 2, 4]
    assert posterior.reference == {"mu": {"mean": 3, "sd": 2}}
    draws.write_bytes(draws.read_bytes()[:20])
    with pytest.raises(ValueError, match="Fetch posteriordb again"):
        sources.load("garch", tmp_path)


@pytest.mark.parametrize("name", ["funnel_10", "seeds", "random_walk"])
def test_a_peers_form_of_a_hierarchy_is_the_same_posterior(name):
    """The two densities differ by the log Jacobian of the map between the forms."""
    ours, theirs = (sources.load(name, None, library) for library in ("jaxbayes", "numpyro"))
    effect, scale, sd = {
        "funnel_10": ("x", "v", lambda v: np.exp(v / 2)),
        "seeds": ("b", "tau", lambda tau: tau**-0.5),
        "random_walk": ("path", "step", lambda step: step),
    }[name]
    rng, differences = np.random.default_rng(0), []
    for value in 0.1, 0.2:
        z = rng.normal(size=len(ours.init[effect]))
        x, count = sd(value) * z, len(z)
        if name == "random_walk":
            x, count = np.append(z[0], x[1:]).cumsum(), count - 1
        one, other = (
            posterior.logdensity(posterior.init | {scale: value, effect: e}, posterior.data)
            for posterior, e in ((ours, x), (theirs, z))
        )
        differences.append(float(one - other) + count * np.log(sd(value)))
    np.testing.assert_allclose(differences, 0, atol=0.05)
