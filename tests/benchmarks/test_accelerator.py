import math

import jax
import pytest

import jaxcpc
from benchmarks.__main__ import main
from benchmarks.accelerator import bayes, command, cpc, info_nce
from benchmarks.accelerator.parts import Part, Scope
from benchmarks.bayes import exact
from benchmarks.suite.files import read_json

SMOKE = Scope("smoke", math.inf)


def troubled(function, *arguments, seconds=60):
    return Part(f"tests.benchmarks.troubled_parts:{function}", seconds, arguments)


def test_no_kind_of_failure_stops_the_rest_or_loses_a_result(tmp_path):
    ways = ["raise", "abort", "wrong", "right"]
    parts = {how: troubled("behave", how) for how in ways}
    parts["hang"] = troubled("behave", "hang", seconds=2)
    parts["absent"] = Part("benchmarks.absent:check", 60)
    parts["unchecked"] = troubled("only_time")
    parts["early"] = troubled("find_own_result", str(tmp_path / "results.json"))
    assert not command.run(parts, tmp_path, smoke=True)

    stored = read_json(tmp_path / "results.json")["parts"]
    assert {name: part["outcome"] for name, part in stored.items()} == {
        "raise": "failed: RuntimeError: out of memory",
        "abort": "failed: its process died with exit status -6",
        "wrong": "wrong in 1 of 1",
        "right": "passed",
        "hang": "failed: stopped after 2 s",
        "absent": "failed: ModuleNotFoundError: No module named 'benchmarks.absent'",
        "unchecked": "failed: it checked nothing",
        "early": "passed",
    }
    processes = [stored[how]["results"][0]["process"] for how in [*ways, "hang"]]
    assert len(set(processes)) == 3  # A process is replaced after a failure, and only then.
    assert "NaN" not in (tmp_path / "results.json").read_text()
    assert "## abort" in (tmp_path / "results.md").read_text()


def test_the_whole_run_has_a_limit_too(tmp_path, monkeypatch):
    monkeypatch.setattr(command.Worker, "run", lambda self, part, size, seconds: run(seconds))
    clock, limits = [0.0], []
    monkeypatch.setattr(command, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))

    def run(seconds):
        limits.append(seconds)
        clock[0] += seconds
        yield {"backend": "gpu", "passed": True}

    assert not command.run(command.PARTS, tmp_path, smoke=False)
    assert sum(limits) == command.SECONDS < 8 * 60
    stored = read_json(tmp_path / "results.json")
    assert stored["facts"]["size"] == "full"
    assert list(stored["parts"].values())[-1]["outcome"] == "not run"


def test_a_back_end_that_cannot_start_is_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JAX_PLATFORMS", "absent")
    assert main(["accelerator", "--out", str(tmp_path)]) == 1
    assert "JAX could not start" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["accelerator", "nut"], "there is no part 'nut'"),
        (["accelerator"], "already holds results"),
        (["--smoke", "accelerator"], "its options must follow it"),
    ],
)
def test_a_bad_request_is_refused_and_loses_nothing(arguments, message, tmp_path, capsys):
    (tmp_path / "results.json").write_text("from the last visit")
    with pytest.raises(SystemExit):
        main([*arguments, "--out", str(tmp_path)])
    assert message in capsys.readouterr().err
    assert (tmp_path / "results.json").read_text() == "from the last visit"


def tf32(x):
    """The value rounded as a tensor core rounds it, with the gradient left alone."""
    return x + jax.lax.stop_gradient(jax.lax.reduce_precision(x, 8, 10) - x)


@pytest.mark.filterwarnings("ignore::jaxbayes.SamplingWarning")
@pytest.mark.parametrize("check", [bayes.check_nuts, bayes.check_loo, bayes.check_evidence])
def test_the_bayesian_checks_catch_rounded_products(check, monkeypatch):
    right = exact._log_likelihood

    def rounded(p, data):
        return right(p | {"beta": tf32(p["beta"])}, data | {"x": tf32(data["x"])})

    monkeypatch.setattr(exact, "_log_likelihood", rounded)
    assert not next(check(SMOKE))["passed"]


@pytest.mark.parametrize("part", [info_nce.check, info_nce.measure])
def test_the_info_nce_parts_catch_a_lost_gradient(part, monkeypatch):
    right = jaxcpc.info_nce
    monkeypatch.setattr(
        jaxcpc, "info_nce", lambda q, k, **options: right(q, jax.lax.stop_gradient(k), **options)
    )
    assert not next(part(SMOKE, "xla"))["passed"]


@pytest.mark.slow
@pytest.mark.parametrize("part", [info_nce.check_forms, info_nce.measure_forms])
def test_the_checks_of_the_forms_catch_an_ignored_option(part, monkeypatch):
    right = jaxcpc.info_nce
    monkeypatch.setattr(jaxcpc, "info_nce", lambda q, k, **_: right(q, k, temperature=0.1))
    assert not next(part(SMOKE))["passed"]


@pytest.mark.slow
def test_the_cpc_check_catches_a_gradient_of_the_wrong_size(monkeypatch):
    right = cpc.optax.sgd
    monkeypatch.setattr(cpc.optax, "sgd", lambda rate: right(rate / 2))
    assert not next(cpc.check_step(SMOKE))["passed"]
