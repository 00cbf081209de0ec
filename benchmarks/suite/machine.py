"""The hardware and the versions behind a result.

`python -m benchmarks.suite.machine` prints the devices. The suite asks it, and never starts a back
end itself, which would hold an accelerator that its jobs need.
"""

import json
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.suite.process import run_module

_PACKAGES = (
    "jaxbayes jax jaxlib numpy optax flax numpyro blackjax nutpie pymc numba cmdstanpy torch"
)


def hardware() -> dict[str, Any]:
    """The processor, and the devices that JAX finds."""
    printed: list[str] = []
    if failure := run_module(__name__, [], 300, printed):
        raise RuntimeError(f"JAX could not start: {failure}")
    return processor() | json.loads(printed[0].splitlines()[-1])


def processor() -> dict[str, Any]:
    """Its name, and the cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    name = _search(Path("/proc/cpuinfo"), r"model name\s*: (.+)") or platform.machine()
    return {"processor": name, "cores": cores}


def devices() -> dict[str, Any]:
    """What JAX finds. This starts its back end."""
    import jax

    kind, count = jax.devices()[0].device_kind, jax.device_count()
    return {"backend": jax.default_backend(), "device": kind, "devices": count}


def versions() -> dict[str, str]:
    """Of Python, of ours and of the peers that are installed."""
    found = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    if stan := _search(
        Path(os.environ.get("CMDSTAN", ".")) / "makefile", r"CMDSTAN_VERSION := (\S+)"
    ):
        found["cmdstan"] = stan
    return found


def _search(path: Path, pattern: str) -> str | None:
    found = path.is_file() and re.search(pattern, path.read_text())
    return found[1] if found else None


if __name__ == "__main__":
    print(json.dumps(devices()))
