import collections
import dataclasses
import errno
import os
import pickle
import warnings
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes.core import storage
from jaxbayes.core.extras import require
from jaxbayes.montecarlo.calibration import Calibration
from jaxbayes.results import problems
from jaxbayes.results.problems import Problem

Pair = collections.namedtuple("Pair", "weights bias")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    scale: np.ndarray
    bias: np.ndarray


@pytest.fixture
def fit():
    values = np.random.default_rng(0).normal(size=(4, 500, 3)).astype("f4")
    draws = {"beta": values, "pair": Pair(values[..., 0], [np.exp(values[..., 1])])}
    stats = {"diverging": values[..., 0] > 3, "gradients": np.ones((4, 500), "i4")}
    supports = {"pair": {"bias": jb.positive}}
    return jb.Fit(draws, stats, [Problem("rhat", "Run <longer>.")], supports, warmup_gradients=7)


def test_summary_has_a_row_for_each_scalar(fit):
    summary, values = fit.summary(), fit.draws["beta"][..., 2]
    assert list(summary) == ["beta[0]", "beta[1]", "beta[2]", "pair.weights", "pair.bias.0"]
    assert summary["beta[2]"]["mean"] == pytest.approx(values.mean(), abs=1e-6)
    assert summary["beta[2]"]["q95"] == pytest.approx(np.quantile(values, 0.95))
    assert summary["beta[2]"]["mcse"] == pytest.approx(2000**-0.5, rel=0.15)
    assert summary.to_pandas().loc["beta[2]", "sd"] == summary["beta[2]"]["sd"]


def test_weights_are_honoured():
    values = np.random.default_rng(0).normal(0, 2, (1, 40_000))
    fit = jb.Fit({"x": values}, log_weights=values**2 / 8 - (values - 1) ** 2 / 2)
    row = fit.summary()["x"]
    assert (row["mean"], row["sd"], row["median"]) == pytest.approx((1, 1, 1), abs=0.03)
    with warnings.catch_warnings(action="ignore"):
        assert float(fit.to_arviz().posterior["x"].mean()) == pytest.approx(1, abs=0.03)


def test_names_stay_text(fit):
    fit.draws = {"<b>[red]=1\x1b[2J": fit.draws["beta"][..., 0]}
    assert "<b>[red]=1\\x1b[2J" in repr(fit)
    assert "&lt;b&gt;[red]=1" in fit._repr_html_()
    assert "Run &lt;longer&gt;." in fit._repr_html_()


def test_arviz_gets_chains_draws_and_its_own_names(fit):
    with warnings.catch_warnings(action="ignore"):  # ArviZ 0.23 announces 1.0 when imported.
        converted = fit.to_arviz()
    np.testing.assert_array_equal(converted.posterior["beta"], fit.draws["beta"])
    assert converted.posterior["beta"].dims[:2] == ("chain", "draw")
    assert converted.sample_stats["n_steps"].shape == (4, 500)


def test_arviz_takes_slashes_and_many_short_chains_whatever_its_settings():
    with warnings.catch_warnings(action="ignore"):
        import arviz
    settings = {"data.sample_dims": ["sample"]} if "data.sample_dims" in arviz.rcParams else {}
    draws = {"mlp/w": np.ones((8, 3)), "mlp.w": np.zeros((8, 3))}
    with arviz.rc_context(settings):
        posterior = jb.Fit(draws).to_arviz().posterior
    assert dict(posterior.sizes) == {"chain": 8, "draw": 3}
    assert (posterior["mlp.w"].sum(), posterior["mlp.w'"].sum()) == (0, 24)


def test_a_fit_comes_back_whole(fit, tmp_path):
    fit.save(tmp_path / "new" / "fit.jb")
    loaded = jb.load(tmp_path / "new" / "fit.jb")
    assert repr(loaded) == repr(fit)
    assert loaded.draws["pair"].bias[0].dtype == np.float32
    assert loaded.supports["pair"].bias == [jb.positive]
    assert (loaded.problems[0].kind, loaded.warmup_gradients) == ("rhat", 7)
    np.testing.assert_array_equal(loaded.stats["diverging"], fit.stats["diverging"])
    assert pickle.loads(pickle.dumps(fit)).problems[0].kind == "rhat"


def test_a_users_class_is_restored_on_request(tmp_path):
    draws = Layer(np.ones((2, 5)), np.zeros((2, 5, 3)))
    jb.Fit(draws, supports={"scale": jb.positive}).save(tmp_path / "fit")
    assert jb.load(tmp_path / "fit").supports["scale"] == jb.positive
    assert jb.load(tmp_path / "fit", like=Layer(0, 0)).draws.bias.shape == (2, 5, 3)
    with pytest.raises(ValueError, match="like has"):
        jb.load(tmp_path / "fit", like={"other": 0})


def test_unusual_values_survive(tmp_path):
    tree = {1: None, "b": (np.float32(2), float("inf")), "c": np.array([1, "x"], object)}
    storage.write(tmp_path / "file", "test", 1, tree | {"d": jnp.ones(2, jnp.bfloat16)})
    read = storage.read(tmp_path / "file", "test", 1)[1]
    assert (read[1], read["b"], list(read["c"])) == (None, tree["b"], [1, "x"])
    assert read["d"].dtype == jnp.bfloat16


def test_a_damaged_file_is_refused_or_reads_the_same(fit, tmp_path):
    path, generator = tmp_path / "fit", np.random.default_rng(0)
    fit = jb.Fit(jax.tree.map(lambda leaf: leaf[:1, :4], fit.draws))
    fit.save(path)
    whole, refused = path.read_bytes(), 0
    for place in generator.integers(len(whole), size=300):
        flipped = whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :]
        path.write_bytes(whole[:place] if place % 3 == 0 else flipped)
        try:
            assert repr(jb.load(path)) == repr(fit)
        except storage.DamagedFileError:
            refused += 1
    assert refused > 200


def test_foreign_newer_and_pickled_files_are_refused(tmp_path):
    np.savez(tmp_path / "foreign.npz", a=1)
    with pytest.raises(ValueError, match="not a jaxbayes file"):
        jb.load(tmp_path / "foreign.npz")
    storage.write(tmp_path / "newer", "fit", 99, {})
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        jb.load(tmp_path / "newer")
    with zipfile.ZipFile(tmp_path / "pickled", "w") as archive:
        header = '{"format": "jaxbayes", "kind": "fit", "version": 1, "tree": {"array": 0}}'
        archive.writestr("header.json", header)
        with archive.open("0.npy", "w") as member:
            np.save(member, np.array([{}]), allow_pickle=True)
    with pytest.raises(ValueError, match="allow_pickle"):
        jb.load(tmp_path / "pickled")


def test_a_full_disk_leaves_the_earlier_file(fit, tmp_path, monkeypatch):
    fit.save(tmp_path / "fit")

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        jb.Fit({"x": np.ones((1, 4))}).save(tmp_path / "fit")
    assert os.listdir(tmp_path) == ["fit"]
    assert repr(jb.load(tmp_path / "fit")) == repr(fit)


def test_a_missing_extra_names_its_install_command():
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[plot\]"'):
        require("not_installed_anywhere.pyplot", extra="plot")


def test_a_name_in_a_problem_cannot_steer_the_terminal():
    name = "<b>\x1b[2J"
    fit = jb.Fit({name: np.zeros((2, 8))})
    fit.problems = list(
        problems.draw_problems(
            {name: np.full((2, 8), np.inf)}, fit._convergence, sampled=True, nested=False
        )
    )
    assert "<b>\\x1b[2J" in fit.problems[0]
    assert "\x1b" not in repr(fit) + repr(Calibration(False, 0.0, {name: 9.0}, [name]))
    assert "<b>" not in fit._repr_html_()
