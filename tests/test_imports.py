"""Which folder may import which, and what importing costs."""

import ast
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
# A folder imports only from those before it.
ORDER = {
    "jaxbayes": "core target interop adaptation kernels results run montecarlo "
    "estimation models nn loading",
    "jaxcpc": "versions loss information models data training evaluation cli __main__",
}


def imported(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("package", ORDER)
def test_folders_import_only_from_those_before_them(package):
    order, (other,) = ORDER[package].split(), set(ORDER) - {package}
    faults = []
    for file in (ROOT / package).rglob("*.py"):
        folder = file.relative_to(ROOT / package).parts[0].removesuffix(".py")
        allowed = order if folder == "__init__" else order[: order.index(folder) + 1]
        banned = {other, "benchmarks", "tests", "pickle"}
        banned |= {"flax"} if package == "jaxbayes" and folder != "nn" else set()
        banned |= {"jax", "flax"} if (package, folder) == ("jaxcpc", "data") else set()
        faults += [
            f"{file.relative_to(ROOT)} imports {'.'.join(name)}"
            for name in imported(file)
            if name[0] in banned or (name[0] == package and name[1:] and name[1] not in allowed)
        ]
    assert not faults


def python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)


def test_importing_starts_no_back_end_changes_no_setting_and_loads_nothing_heavy():
    code = """
import sys, jax, flax.nnx
before, loaded = dict(jax.config.values), set(sys.modules)
import jaxbayes, jaxbayes.models, jaxbayes.nn, jaxcpc
[getattr(jaxcpc, name) for name in jaxcpc.__all__]
assert {name: jax.config.values[name] for name in before} == before
heavy = "arviz arviz_stats av blackjax matplotlib numpyro optax orbax pandas sklearn".split()
heavy += ["charset_normalizer", "scipy.io"]
heavy += ["scipy.linalg", "scipy.sparse", "scipy.special", "scipy.stats"]
print([name for name in heavy if name in sys.modules and name not in loaded])
jax.config.update("jax_num_cpu_devices", 3)  # This fails once a back end has started.
print(jax.device_count("cpu"))
"""
    assert python(code).stdout.split() == ["[]", "3"]


def test_the_command_line_does_not_wait_for_jax():
    assert python("import sys, jaxcpc.cli; print('jax' in sys.modules)").stdout.strip() == "False"


@pytest.mark.parametrize("use", ["import jaxbayes.nn", "from jaxcpc import train"])
def test_a_flax_that_clashes_with_jax_is_named_with_a_pair_that_works(use):
    with pytest.raises(subprocess.CalledProcessError) as failed:
        python(f"import sys; sys.modules['flax.nnx'] = None; {use}")
    message = failed.value.stderr.splitlines()[-1]
    assert f"Flax {version('flax')} does not work with JAX {version('jax')}" in message
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    allowed = [
        need for need in map(Requirement, needs) if not need.marker or need.marker.evaluate()
    ]
    pair = dict(pin.split("==") for pin in message.split()[-2:])
    assert [pair[need.name] in need.specifier for need in allowed if need.name in pair] == [
        True
    ] * 2
