"""Derived quantities and labels, from `sample` to tables, plots, ArviZ and files."""

import warnings

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from matplotlib import pyplot
from scipy import stats

import jaxbayes as jb
from jaxbayes.results.fit import Restart

matplotlib.use("Agg")
KEY, TOWNS = jax.random.key(0), ["Aitkin", "St. Louis, East", "=1+1"]
DATA = {"town": np.arange(24) % 3, "y": np.sin(np.arange(24.0)) + np.arange(24) % 3}
INIT = {"a": np.zeros(3), "mu": 0.0}
MODEL = jb.Model(
    lambda p: norm.logpdf(p["mu"]) + norm.logpdf(p["a"], p["mu"]).sum(),
    lambda p, d: norm.logpdf(d["y"], p["a"][d["town"]]),
)
LABELS = {"dims": {"a": ["town"], "gap": "town"}, "coords": {"town": pd.Index(TOWNS)}}


def gaps(p, data):
    return {"gap": p["a"] - data["y"].mean(), "one": 1.0}


def sample(model=MODEL, **options):
    return jb.sample(KEY, model, INIT, data=DATA, **options)


@pytest.fixture(scope="module")
def fit():
    return sample(derived=gaps, **LABELS)


@pytest.fixture(scope="module")
def az():
    with warnings.catch_warnings(action="ignore"):  # ArviZ 0.23 announces 1.0 when imported.
        import arviz
    yield arviz
    pyplot.close("all")


def assert_gaps(fit, draws):
    np.testing.assert_allclose(fit.derived["gap"], draws["a"] - DATA["y"].mean(), atol=1e-5)


def test_derived_quantities_are_apart_from_the_draws_and_in_the_summary(fit):
    assert list(fit.draws) == ["a", "mu"]
    assert_gaps(fit, fit.draws)
    rows = [f"{name}[{town}]" for name in ("a", "gap") for town in TOWNS]
    assert list(fit.summary().to_pandas().index) == [*rows[:3], "mu", *rows[3:], "one"]


def test_summary_takes_names_and_an_interval(fit):
    table = fit.summary(["mu", "a[St. Louis, East]", "gap[0]", "mu"], interval=0.95)
    assert list(table) == ["mu", "a[St. Louis, East]", "gap[Aitkin]"]
    row = table["a[St. Louis, East]"]
    ends = np.quantile(fit.draws["a"][..., 1], [0.025, 0.975])
    assert [row["q2.5"], row["q97.5"]] == pytest.approx(ends)
    assert row["ess_tail"] == fit.summary()["a[St. Louis, East]"]["ess_tail"]
    with pytest.raises(ValueError, match=r'no parameter "a\[Anoka\]"'):
        fit.summary("a[Anoka]")
    with pytest.raises(ValueError, match="interval must be between 0 and 1"):
        fit.summary(interval=90)


def test_labels_may_be_numbers_or_dates_and_an_axis_may_repeat(az):
    values = np.random.default_rng(0).normal(size=(2, 50, 2, 2))
    coords = {"year": np.array([1, 2]), "day": np.array(["2020-01-01", "2020-01-02"], "M8[ns]")}
    dims = {"cov": ["year", "year"], "day": ["day", None]}
    fit = jb.Fit({"cov": values, "day": values}, dims=dims, coords=coords)
    assert list(fit.summary())[3:5] == ["cov[2, 2]", "day[2020-01-01, 0]"]
    assert fit.summary("cov[1,1]")["cov[1, 1]"]["mean"] == pytest.approx(values[..., 0, 0].mean())
    with pytest.raises(ValueError, match="no parameter"):
        fit.summary("cov[0, 0]")
    posterior = fit.to_arviz().posterior
    np.testing.assert_array_equal(posterior["cov"].sel(year=2, year_bis=1), values[..., 1, 0])


def test_labels_reach_plots_and_warnings(fit):
    ticks = fit.plot_forest(["gap", "a[Aitkin]"]).axes[0].get_yticklabels()
    assert [tick.get_text() for tick in ticks] == [*(f"gap[{t}]" for t in TOWNS), "a[Aitkin]"]
    pyplot.close("all")
    model = jb.Model(lambda p: -(p["a"][0] ** 2), lambda p, d: 0 * d["y"])
    with pytest.warns(jb.SamplingWarning) as caught:
        options = {"dims": {"a": "town"}, "coords": LABELS["coords"], "draws": 20, "warmup": 0}
        jb.sample(KEY, model, {"a": np.zeros(3)}, data=DATA, **options)
    assert any(f'"a[{town}]"' in str(w.message) for w in caught for town in TOWNS)


def test_all_of_it_is_saved_and_extended(fit, tmp_path):
    longer = jb.extend(fit, MODEL, data=DATA, draws=10)
    assert_gaps(longer, longer.draws)
    longer.restarts, longer.reparameterization = [Restart(50, 1, 3, 12.5)], "a is <non-centred>"
    longer.save(tmp_path / "fit")
    loaded = jb.load(tmp_path / "fit")
    assert repr(loaded) == repr(longer)
    assert (loaded.restarts, loaded.restarts[0].source) == (longer.restarts, 3)
    assert repr(loaded).splitlines()[1] == "a is <non-centred>"
    assert "a is &lt;non-centred&gt;" in loaded._repr_html_()
    with pytest.raises(ValueError, match="Pass derived= again"):
        jb.extend(loaded, MODEL, data=DATA, draws=10)
    again = jb.extend(loaded, MODEL, data=DATA, draws=10, derived=gaps)
    assert "gap[Aitkin]" in again.summary()
    assert again.derived["gap"].shape == (4, 1020, 3)


def test_what_derives_from_a_parameter_is_kept_without_it(fit):
    part = sample(derived=gaps, keep="mu", draws=990, **LABELS)
    part = jb.extend(part, MODEL, data=DATA, keep="mu", draws=10)
    assert list(part.draws) == ["mu"]
    assert_gaps(part, fit.draws)


def test_a_model_brings_defaults_that_the_arguments_add_to():
    model = jb.Model(MODEL.log_prior, MODEL.log_likelihood, None, gaps, LABELS["dims"])
    fit = sample(model, derived=lambda p, _: {"twice": 2 * p["mu"]}, coords=LABELS["coords"])
    assert {"gap[Aitkin]", "twice"} <= set(fit.summary())
    assert sample(model, keep="mu").derived == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"a": ["t"]}, "coords": {"t": TOWNS[:2]}}, '3 values in "a", but 2 labels'),
        ({"dims": {"b": ["t"]}}, 'dims names "b", which is no parameter'),
        ({"derived": lambda p, _: {"mu": p["mu"]}}, '"mu", which would hide the parameter'),
        ({"derived": lambda p, _: p["mu"]}, "must return a dict"),
        ({"dims": {"mu": ["t"]}}, r"has shape \(\)"),
        ({"dims": {"a": ["chain"]}}, 'other than "chain"'),
        ({"dims": {"a": ["t"]}, "coords": {"towns": TOWNS}}, 'coords has "towns"'),
        ({"dims": {"a": ["t"]}, "coords": {"t": ["x", "y", "x"]}}, '"x" 2 times'),
        ({"dims": {"a": ["t"]}, "coords": {"t": "abc"}}, "must be a list"),
    ],
)
def test_bad_labels_are_refused_before_anything_compiles(options, message, compilations):
    with pytest.raises((TypeError, ValueError), match=message):
        sample(**options)
    assert compilations() == 0


def test_arviz_gets_what_loo_and_predictive_checks_need(fit, az):
    def simulator(key, p, town):
        return p["a"][town] + jax.random.normal(key, town.shape)

    replicas = jb.simulate(KEY, simulator, fit, DATA["town"])
    tree = fit.to_arviz(model=MODEL, data=DATA, posterior_predictive=replicas, dims={"y": "row"})
    np.testing.assert_array_equal(
        tree.posterior["gap"].sel(town="=1+1"), fit.derived["gap"][..., 2]
    )
    expected = stats.norm.logpdf(DATA["y"], fit.draws["a"][..., DATA["town"]])
    np.testing.assert_allclose(tree.log_likelihood["y"], expected, rtol=1e-5)
    assert tree.observed_data["y"].dims == ("row",)
    assert list(tree.constant_data) == ["town"]
    with warnings.catch_warnings(action="ignore"):
        theirs, plain = az.loo(tree), fit.to_arviz(model=MODEL, data=DATA)
        assert len(az.compare({"one": tree, "two": plain})) == 2
        (az.plot_ppc_dist if hasattr(az, "plot_ppc_dist") else az.plot_ppc)(tree)
    elpd = theirs.elpd if hasattr(theirs, "elpd") else theirs.elpd_loo
    assert elpd == pytest.approx(jb.loo(MODEL, fit, data=DATA).elpd, abs=0.02)
    with pytest.raises(ValueError, match="from other data"):
        fit.to_arviz(model=MODEL, data=DATA | {"y": DATA["y"] + 1})
    with pytest.raises(ValueError, match="as simulate gives"):
        fit.to_arviz(data=DATA, posterior_predictive=replicas[0])


def test_a_large_fit_prints_its_small_parameters_and_its_worst_rows():
    rng = np.random.default_rng(0)
    effects, factor = rng.normal(size=(4, 200, 3000)), rng.normal(size=(4, 200, 2, 2))
    effects[0, :, 1234] += 1
    effects[1, :, 77] *= 3
    effects[..., :2000:3], factor[..., 0, :] = 0.1, [1, 0]
    fit = jb.Fit({"L": factor, "effects": effects, "tau": effects[..., 1]})
    for _ in "before", "after":  # the diagnostics of all of it are known
        text = repr(fit)
        shown = [line.split("  ")[0] for line in text.splitlines()[2:-2]]
        assert shown[:3] == ["L[1, 0]", "L[1, 1]", "tau"]
        assert {"effects[1234]", "effects[77]"} < set(shown)
        assert (len(shown), "nan" in text) == (8, False)
        assert "Constant, and not shown: L[0, 0], L[0, 1]." in text
        fit._screened()
    assert "nan" not in repr(fit.summary("L"))
    assert "only the first rows" in repr(jb.Fit(effects, log_weights=effects[..., 1]))


def test_no_row_is_lost_to_a_name_and_none_becomes_a_formula():
    values = np.random.default_rng(0).normal(size=(2, 50, 3))
    table = jb.Fit({"=cmd": values[..., 0], "b": values[..., :2], "b[0]": values[..., 2]}).summary()
    assert list(table) == ["=cmd", "b[0]", "b[1]", "b[0]'"]
    assert table["b[0]'"]["mean"] == pytest.approx(values[..., 2].mean())
    assert table.to_pandas().to_csv().splitlines()[1].startswith("'=cmd,")


def test_derived_takes_only_the_parameters_where_there_is_no_data():
    fit = jb.sample(KEY, lambda x: -(x**2), 0.0, derived=lambda x: {"size": jnp.abs(x)})
    np.testing.assert_array_equal(fit.derived["size"], abs(fit.draws))
