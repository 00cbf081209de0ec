"""Fresh processes, and what they use."""

import contextlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "JAX_TRACEBACK_FILTERING": "off",  # Or a failure's last line would not be the error.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def run_module(
    module: str, arguments: list[str], limit: float, output: list[str] | None = None
) -> str | None:
    """Run `python -m module` with no compilation cache, and return why it failed, if it did.

    What it prints is appended to `output`.
    """
    with subprocess.Popen(
        [sys.executable, "-m", module, *arguments],
        cwd=ROOT,
        env=os.environ | ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        process_group=0,
    ) as child:
        try:
            printed, errors = child.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            return f"stopped after {limit:.0f} s"
        finally:
            if child.returncode is None:  # Its group holds Stan's chains too.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
    if output is not None:
        output.append(printed)
    if child.returncode == 0:
        return None
    print(errors[-2000:], file=sys.stderr)
    return f"exit status {child.returncode}: {errors.strip().rpartition(chr(10))[2][:200]}"


def in_fresh_process(module: str, option: str, job: dict[str, Any]) -> dict[str, float]:
    """The JSON that `module` prints when `option` gives it `job`. A failure ends this process."""
    printed: list[str] = []
    if failure := run_module(module, [option, json.dumps(job)], 900, printed):
        sys.exit(f"{job}: {failure}")
    return json.loads(printed[0])


def peak_memory() -> dict[str, float]:
    """This process's peak in MB, and its accelerator's if it used one."""
    status = Path("/proc/self/status")
    # On Linux, getrusage would start from the peak of the parent.
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        peaks = {"peak_mb": int(found[1]) / 2**10}
    else:
        unit = 2**20 if sys.platform == "darwin" else 2**10
        peaks = {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit}
    if "jax" in sys.modules and (device := sys.modules["jax"].devices()[0].memory_stats()):
        peaks["device_peak_mb"] = device.get("peak_bytes_in_use", 0) / 2**20
    return peaks
