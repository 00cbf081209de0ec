"""Do a Bayesian LSTM's 90% intervals cover 90% of a real series' future?

python -m benchmarks run nn_forecast
"""

import argparse
import sys

import jax
import numpy as np
from flax import nnx
from numpy.lib.stride_tricks import sliding_window_view

from jaxbayes import nn

WINDOW = 12


def real_series() -> dict[str, np.ndarray]:
    from statsmodels import datasets

    ocean = datasets.elnino.load_pandas().data.drop(columns="YEAR").to_numpy().ravel()
    carbon = datasets.co2.load_pandas().data["co2"].resample("MS").mean().interpolate()
    return {
        "El Niño sea temperature, monthly": ocean,
        "Mauna Loa CO₂, monthly change": np.diff(carbon.to_numpy()),
        "sunspots, yearly": datasets.sunspots.load_pandas().data["SUNACTIVITY"].to_numpy(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="not used: statsmodels ships the series")
    parser.add_argument("--quick", action="store_true")
    if parser.parse_args().quick:
        print("Skipped: this takes minutes.")
        return
    print("| series | tests | method | 90% coverage | RMSE | NLL |\n" + "|---" * 6 + "|")
    covered = []
    for name, series in real_series().items():
        x, y = sliding_window_view(series[:-1], WINDOW)[..., None], series[WINDOW:]
        past = int(0.7 * len(y))
        for method in (nn.MCLMC(chains=2), nn.MAP()):
            module = nn.LSTM(1, [8], 1, rngs=nnx.Rngs(0))
            posterior = nn.fit(jax.random.key(0), module, x[:past], y[:past], method=method)
            score = posterior.evaluate(x[past:], y[past:])
            print(
                f"| {name} | {len(y) - past} | {posterior.method.partition('(')[0]} | "
                f"{score['coverage']:.3f} | {score['rmse']:.3f} | {score['nll']:.3f} |",
                flush=True,
            )
            covered += [score["coverage"]] * isinstance(method, nn.MCLMC)
    sys.exit(int(not 0.85 <= np.mean(covered) <= 0.95))


if __name__ == "__main__":
    main()
