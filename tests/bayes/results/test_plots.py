import sys

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.text import Text

import jaxbayes as jb

matplotlib.use("Agg")
AWKWARD = r"=$\frac{$ <b>"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def fit():
    rng = np.random.default_rng(0)
    draws = {
        AWKWARD: rng.normal(size=(2, 100)),
        "beta": rng.normal(size=(2, 100, 2, 40)),
        "count": rng.integers(3, size=(2, 100)),
        "fixed": np.full((2, 100), 0.3),
    }
    return jb.Fit(draws, stats={"diverging": draws[AWKWARD] < -1.5})


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


@pytest.mark.parametrize("kind", ["trace", "rank", "pairs", "forest"])
def test_awkward_names_and_values_are_drawn(fit, kind):
    figure = getattr(fit, f"plot_{kind}")([AWKWARD, "count", "fixed"])
    figure.canvas.draw()
    assert {AWKWARD, "count", "fixed"} <= set(texts(figure))


def test_pairs_mark_exactly_the_divergent_draws(fit):
    figure, diverging = fit.plot_pairs([AWKWARD, "beta[1,3]"]), fit.stats["diverging"]
    [marks] = [
        line for axes in figure.axes for line in axes.lines if line.get_label() == "divergent"
    ]
    np.testing.assert_array_equal(marks.get_xdata(), fit.draws[AWKWARD][diverging])
    np.testing.assert_array_equal(marks.get_ydata(), fit.draws["beta"][diverging][:, 1, 3])


def test_the_forest_uses_the_weights():
    values = np.random.default_rng(0).normal(size=(1, 20_000))
    [medians] = jb.Fit(values, log_weights=values).plot_forest().axes[0].lines
    assert medians.get_xdata()[0] == pytest.approx(1, abs=0.06)


def test_values_left_out_are_noted_and_unknown_names_refused(fit):
    assert any("The first 50 values" in text for text in texts(fit.plot_forest()))
    with pytest.raises(ValueError, match='no parameter "bet"'):
        fit.plot_trace("bet")


def test_a_predictive_check_shows_a_misfit():
    replicas = np.random.default_rng(0).normal(size=(2, 50, 30))
    assert "0.0% of replicas ≥ the observed" in texts(
        jb.plot_predictive(3 * replicas[0, 0], replicas)
    )
    with pytest.raises(ValueError, match="leading axes"):
        jb.plot_predictive(np.zeros(31), replicas)


def test_a_missing_matplotlib_names_its_install_command(fit, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[plot\]"'):
        fit.plot_rank()
