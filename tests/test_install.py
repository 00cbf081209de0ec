"""Install into a fresh environment outside the checkout, and run both main jobs there.

These download packages, so they are slow tests. They use the interpreter that runs them, or the
one that INSTALL_PYTHON names.
"""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
INTERPRETER = os.environ.get("INSTALL_PYTHON", sys.executable)
BOTH_JOBS = """
import jax, numpy as np, soundfile, jaxbayes as jb, jaxcpc, os
fit = jb.sample(jax.random.key(0), lambda x: -((x - 3) ** 2) / 2, 0)
assert abs(fit.draws.mean() - 3) < 0.15 and "site-packages" in jb.__file__
try:
    fit.plot_trace()
except ModuleNotFoundError as error:
    print(error)
os.mkdir("sounds")
for number in range(16):
    soundfile.write(f"sounds/{number}.wav", np.sin(np.arange(8000) * (number + 1) / 20), 8000)
"""


def run(*command, folder):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def lowest_versions():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needs = [need for need in map(Requirement, needs) if not need.marker or need.marker.evaluate()]
    bounds = [(need.name, bound) for need in needs for bound in need.specifier]
    return [f"{name}=={bound.version}" for name, bound in bounds if bound.operator == ">="]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git", "lowest"])
def test_a_fresh_install_runs_both_jobs_and_the_command(source, tmp_path):
    if source == "lowest" and (sys.executable != INTERPRETER or sys.version_info >= (3, 13)):
        pytest.skip(
            "the oldest versions are tried from Python 3.11 or 3.12, which have their wheels"
        )
    run(INTERPRETER, "-m", "venv", "env", folder=tmp_path)
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/jaxcpc"
    wanted = [f"git+{ROOT.as_uri()}"]
    if source != "git":
        run(python, "-m", "pip", "wheel", "--no-deps", ROOT, folder=tmp_path)
        wanted = [*tmp_path.glob("*.whl"), *(lowest_versions() if source == "lowest" else [])]
    run(python, "-m", "pip", "install", "--no-compile", *wanted, folder=tmp_path)
    assert 'pip install ".[plot]"' in run(python, "-c", BOTH_JOBS, folder=tmp_path)
    run(command, "train", "audio", "sounds", "--out", "run", "--steps", "3", folder=tmp_path)
    run(command, "embed", "run", "sounds", "--out", "features.npz", folder=tmp_path)
    assert (tmp_path / "features.npz").exists()
