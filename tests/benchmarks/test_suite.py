import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.__main__ import main
from benchmarks.bayes.sampling import report, schedule
from benchmarks.bayes.sampling.accuracy import summarise
from benchmarks.suite import machine, results, slices
from benchmarks.suite.files import read_json, write_json
from benchmarks.suite.process import run_module

STORED = Path(__file__).parents[1] / "formats" / "benchmark_record_v1.json"


def store(out, posterior, library, metric, seconds, shift=0.0):
    draws = np.random.default_rng(0).normal(size=(4, 500)) + shift
    record = {"posterior": posterior, "library": library, "metric": metric, "seed": 0}
    record |= {"first_seconds": seconds + 1, "compiled_seconds": seconds, "gradients": 9000}
    record |= {"divergences": 0, "peak_mb": 300.0} | summarise(
        {"v": draws}, {"v": {"mean": 0, "sd": 1}}
    )
    write_json(out / "sampling" / f"{posterior}.{library}.{metric}.0.json", record)


@pytest.fixture
def jobs(monkeypatch):
    """The jobs that the suite starts, each replaced by a stored record."""
    started = []

    def run_job(options, name, posterior, library, metrics, seed):
        started.append((name, library, *metrics))
        store(options.out, name, library, metrics[0], 1.0)

    monkeypatch.setattr(schedule, "_run_job", run_job)
    monkeypatch.setattr(machine, "hardware", lambda: {"backend": "cpu"})
    monkeypatch.setattr(report, "plot", lambda rows, path: None)
    return started


def test_ours_is_held_to_the_best_peer_that_is_right(tmp_path):
    results.open_folder(tmp_path, {}, {})
    for posterior, peer_seconds in ("funnel", 2.0), ("garch", 8.0):
        store(tmp_path, posterior, "jaxbayes", "default", 1.0)
        store(tmp_path, posterior, "numpyro", "dense", peer_seconds)
        store(tmp_path, posterior, "numpyro", "diagonal", 50.0)
        store(tmp_path, posterior, "blackjax", "dense", 0.01, shift=1)
    found = report.ratios(
        report.collect(tmp_path), "compiled_seconds", report.RIVALS["best JAX peer"]
    )
    assert found == pytest.approx({"funnel": 2, "garch": 8})
    text, sound = results.write_report(tmp_path, {})
    assert sound
    assert "4.00" in [line for line in text.splitlines() if "geometric mean" in line][1]
    assert (tmp_path / "sampling.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_run_of_ours_scores_nothing_and_fails_the_suite(tmp_path, jobs):
    store(tmp_path, "eight_schools", "jaxbayes", "default", 0.01, shift=1)
    assert main(["--smoke", "--out", str(tmp_path)]) == 1
    assert report.ratios(report.collect(tmp_path), "gradients", ("numpyro",)) == {
        "eight_schools": 0
    }


def test_a_run_resumes_and_one_library_can_run_again(tmp_path, jobs):
    arguments = ["--smoke", "--out", str(tmp_path)]
    for more, started in (["--stop-after", "0"], 0), ([], 2), ([], 2), (["--again", "jaxbayes"], 3):
        assert main(arguments + more) == 0
        assert len(jobs) == started
    assert jobs[-1] == ("eight_schools", "jaxbayes", "default")


def test_a_peers_metric_that_lost_by_far_gets_no_second_seed(tmp_path, jobs):
    results.open_folder(tmp_path, {}, {})
    for metric, seconds in ("diagonal", 9.0), ("dense", 1.0), ("low_rank", 1.1):
        store(tmp_path, "funnel", "blackjax", metric, seconds)
    for path in (tmp_path / "sampling").iterdir():
        record = read_json(path)
        write_json(path, record | {"gradients": 1000 * record["compiled_seconds"]})
    options = SimpleNamespace(
        out=tmp_path, every_metric=False, metrics=schedule.METRICS["blackjax"]
    )
    pending = schedule._pending(options, "funnel", ["blackjax"], 1)
    assert [metrics for _, metrics in pending] == [["dense"], ["low_rank"]]


def test_a_missing_peer_is_named_and_skipped(tmp_path, jobs, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name != "numpyro")
    assert main(["--smoke", "--out", str(tmp_path)]) == 0
    assert [job[1] for job in jobs] == ["jaxbayes"]
    assert "Skipped numpyro, which is missing: pip install" in (tmp_path / "results.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--draws", "500"], "holds results with draws 1000, not 500"),
        (["nuts"], "there is no slice 'nuts'"),
        (["--data", str(STORED.parent)], "not a clone of posteriordb"),
    ],
)
def test_a_bad_request_is_refused_and_loses_nothing(arguments, message, tmp_path, jobs, capsys):
    main(["--smoke", "--out", str(tmp_path)])
    with pytest.raises(SystemExit):
        main([*arguments, "--smoke", "--out", str(tmp_path), "--again", "numpyro"])
    assert message in capsys.readouterr().err
    assert len(report.collect(tmp_path)) == 2


def test_a_slice_runs_alone_and_its_failure_fails_the_suite(tmp_path, jobs, monkeypatch):
    def run_module(module, arguments, limit, output):
        output.append(f"{module} {arguments}")
        return "exit status 1: wrong"

    monkeypatch.setattr(slices, "run_module", run_module)
    assert main(["info_nce", "--quick", "--out", str(tmp_path)]) == 1
    text = (tmp_path / "results.md").read_text()
    assert "benchmarks.cpc.loss.info_nce ['--quick']" in text
    assert "Failed: exit status 1: wrong" in text
    assert not jobs


def test_a_job_that_hangs_or_fails_is_reported():
    assert run_module("timeit", ["-n1", "-r1", "import time; time.sleep(60)"], 0.3).startswith(
        "stopped"
    )
    assert "No module named" in run_module("benchmarks.absent", [], 60)


def test_the_stored_format_opens_and_a_damaged_or_newer_one_is_refused(tmp_path):
    (tmp_path / "sampling").mkdir()
    path = Path(shutil.copy(STORED, tmp_path / "sampling"))
    assert report.collect(tmp_path)[0]["scores"]["first_seconds"] == 500
    for text, message in [
        (STORED.read_text()[:40], "damaged"),
        ("[1]", "not a benchmark result"),
        (json.dumps({"benchmark_format": 2}), "format 2"),
    ]:
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            read_json(path)


@pytest.mark.slow
def test_the_smallest_slice_runs_in_fresh_processes_and_both_samplers_agree(tmp_path):
    assert main(["--smoke", "--out", str(tmp_path)]) == 0
    rows = read_json(tmp_path / "results.json")["sampling"]
    assert [row["library"] for row in rows] == ["jaxbayes", "numpyro"]
    assert all(row["checked"] and not row["objections"] for row in rows)


@pytest.mark.parametrize(
    "command", ["benchmarks run lda", "benchmarks.lda", "benchmarks.sampling.tick"]
)
def test_a_benchmark_runs_under_its_short_name(command):
    printed = []
    module, *arguments = command.split()
    assert not run_module(module, [*arguments, "--help"], 60, printed)
    assert ("--parts" in "".join(printed)) == command.endswith("lda")
