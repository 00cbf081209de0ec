"""The peak memory of minibatch fits to 175 MB of uint8 images, beyond a fit to 256 of them.

python -m benchmarks run nn_memory
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

ROWS, WIDTH = 223_000, 784
CASES = {
    "small": 5,
    "memmap": 5,
    "memmap, one epoch": ROWS // 128,
    "iterable, one epoch": ROWS // 128,
}


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def measure(case: str, file: Path) -> None:
    import jax
    from flax import nnx

    from jaxbayes import nn

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        with open(file, "rb") as stream:
            while len(pixels := np.fromfile(stream, np.uint8, 256 * WIDTH).reshape(-1, WIDTH)):
                yield pixels, pixels[:, 0] % 10

    x, y = np.memmap(file, np.uint8, "r").reshape(ROWS, WIDTH), np.arange(ROWS) % 10
    data = {"x": np.array(x[:256]), "y": y[:256]} if case == "small" else {"x": x, "y": y}
    data = {"x": batches, "rows": ROWS} if case.startswith("iterable") else data
    module, method = nn.MLP(WIDTH, [32], 10, rngs=nnx.Rngs(0)), nn.MAP(steps=CASES[case])
    before = peak_megabytes()
    nn.fit(
        jax.random.key(0), module, likelihood="categorical", method=method, progress=False, **data
    )
    print(before, peak_megabytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help=argparse.SUPPRESS)
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    if options.case:
        return measure(options.case[0], Path(options.case[1]))
    if options.quick:
        return print("Skipped: this takes a minute.")
    print("| data | MB beyond the built module | MB beyond the small fit |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        with open(file := Path(folder, "pixels"), "wb") as stream:
            for seed in range(ROWS // 1000):
                stream.write(np.random.default_rng(seed).bytes(1000 * WIDTH))
        peaks = {}
        for case in CASES:
            command = [sys.executable, "-m", "benchmarks.bayes.nn.memory", "--case", case, file]
            before, peaks[case] = map(float, subprocess.check_output(command).split())
            print(f"| {case} | {peaks[case] - before:.0f} | {peaks[case] - peaks['small']:.0f} |")
    sys.exit(max(peaks.values()) - peaks["small"] > 300)


if __name__ == "__main__":
    main()
