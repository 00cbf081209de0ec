"""The default method on the 20 standard splits of four UCI sets, one hidden layer of 50.

python -m benchmarks run nn_uci --data ../shared/data
"""

import argparse
import sys
import time
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from jaxbayes import nn

# Test RMSE and log-likelihood of MC dropout with tuned settings, as Yarin Gal published them.
DROPOUT = {
    "concrete": (4.82, -2.93),
    "energy": (0.54, -1.21),
    "yacht": (0.67, -1.25),
    "wine-quality-red": (0.62, -0.93),
}


def run_split(table: dict[str, np.ndarray], split: int, method: str | None) -> list[float]:
    x, y = table["X"], table["y"]
    train, test = table["train_idx"][split], table["test_idx"][split]
    wall, cpu = time.perf_counter(), time.process_time()
    module = nn.MLP(x.shape[1], [50], 1, rngs=nnx.Rngs(split))
    key = jax.random.key(split)
    posterior = nn.fit(key, module, x[train], y[train], method=method, progress=False)
    score = posterior.evaluate(x[test], y[test])
    seconds = time.process_time() - cpu, time.perf_counter() - wall
    print(f"split {split}: {score}, {seconds[0]:.1f} CPU s", file=sys.stderr)
    return [score["rmse"], -score["nll"], score["coverage"], *seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--sets", nargs="+", default=list(DROPOUT))
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--method")
    parser.add_argument("--quick", action="store_true", help="two splits of yacht")
    options = parser.parse_args()
    if options.data is None:
        print("Skipped: this needs --data.")
        return
    names, splits = (["yacht"], 2) if options.quick else (options.sets, options.splits)
    print(
        "| data | RMSE | dropout's | log-likelihood | dropout's | 90% coverage "
        "| CPU s a split | slowest split, s |\n" + "|---" * 8 + "|"
    )
    failed = False
    for name in names:
        table = dict(np.load(options.data / "uci" / f"{name}.npz"))
        rows = np.array([run_split(table, split, options.method) for split in range(splits)])
        mean, error = rows.mean(0), rows.std(0, ddof=min(1, splits - 1)) / np.sqrt(splits)
        rmse, log_likelihood = DROPOUT[name]
        print(
            f"| {name} | {mean[0]:.3f} ± {error[0]:.3f} | {rmse} | {mean[1]:.3f} ± {error[1]:.3f} "
            f"| {log_likelihood} | {mean[2]:.3f} | {mean[3]:.0f} | {rows[:, 4].max():.0f} |",
            flush=True,
        )
        # The published figures have two decimals, and are means over all the splits.
        worse = round(mean[0], 2) > rmse or round(mean[1], 2) < log_likelihood
        failed |= worse and splits == 20 and options.method is None
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
