"""Matrix factorisation at rank 10 against myfm and SMURFF, and growth.

Each run is a fresh process, timed from the training arrays to the test predictions, compilation
included. Every library discards the first fifth of its sweeps. SMURFF has no biases, so it gets
centred ratings and one more factor. It uses every core; myfm's sampler has no threads.
"""

import csv
import os
import sys
from pathlib import Path

import jax
import numpy as np
from scipy import sparse

from benchmarks.bayes.models import common
from benchmarks.suite.tables import table
from jaxbayes.models import bpmf

RANK = 10
Columns = tuple[np.ndarray, ...]


def simulate(size: int) -> Columns:
    """As skewed as real ratings: the busiest user and item have hundreds of times the median."""
    generator, shape = np.random.default_rng(0), (max(50, size // 150), max(2000, size // 100))
    ids = [(count * generator.random(size) ** 3).astype(np.int32) for count in shape]
    ratings = generator.normal(3.5, 0.7, size)
    for factor in range(6):
        left, right = (
            generator.normal(0, 0.45, n)[rows] for n, rows in zip(shape, ids, strict=True)
        )
        ratings += left * right if factor else left + right
    return *ids, ratings


def split(root: Path | None, size: int) -> tuple[Columns, Columns]:
    if root is None:
        columns, test = simulate(size), np.arange(size) % 10 == 0
    else:
        columns = bpmf.read_ratings(path := root / "ratings" / "ratings.csv")
        with open(path, encoding="utf-8") as file:
            test = np.array([row["split"] == "test" for row in csv.DictReader(file)])
    return tuple(x[~test] for x in columns), tuple(x[test] for x in columns)


def jaxbayes(train: Columns, test: Columns, sweeps: int, seed: int) -> dict:
    def run(clock: common.Clock) -> bpmf.Prediction:
        with clock.running():
            fit = bpmf.fit(jax.random.key(seed), *train, RANK, sweeps, progress=False)
            return fit.predict(*test[:2])

    run(first := common.Clock())
    prediction = run(second := common.Clock())
    low, high = prediction.interval(0.9)
    covered = ((low <= test[2]) & (test[2] <= high)).mean()
    return first.read() | {"mean": prediction.mean, "again": second.seconds, "covered": covered}


def _shape(train: Columns, test: Columns) -> tuple[int, ...]:
    return tuple(int(max(a.max(), b.max())) + 1 for a, b in zip(train[:2], test[:2], strict=True))


def myfm(train: Columns, test: Columns, sweeps: int, seed: int) -> dict:
    os.environ["TQDM_DISABLE"] = "1"
    from myfm import MyFMRegressor

    shape = _shape(train, test)

    def features(columns: Columns) -> sparse.csr_matrix:
        parts = [sparse.eye(n, format="csr")[ids] for n, ids in zip(shape, columns, strict=False)]
        return sparse.hstack(parts, format="csr")

    with (clock := common.Clock()).running():
        model = MyFMRegressor(rank=RANK, random_seed=seed).fit(
            features(train),
            train[2],
            n_iter=sweeps,
            n_kept_samples=sweeps - sweeps // 5,
            group_shapes=list(shape),
            callback=lambda *_: (False, None),
        )
        mean = model.predict(features(test), n_workers=common.CORES)
    return clock.read() | {"mean": mean}


def smurff(train: Columns, test: Columns, sweeps: int, seed: int) -> dict:
    import smurff

    shape, offset = _shape(train, test), train[2].mean()
    with (clock := common.Clock()).running():
        session = smurff.TrainSession(
            ["normal", "normal"],
            num_latent=RANK + 1,
            num_threads=common.CORES,
            burnin=sweeps // 5,
            nsamples=sweeps - sweeps // 5,
            seed=seed,
            verbose=0,
        )
        matrices = [sparse.coo_matrix((x[2] - offset, x[:2]), shape) for x in (train, test)]
        session.addTrainAndTest(*matrices, smurff.AdaptiveNoise())
        session.init()
        while session.step():
            pass
        found = {tuple(x.coords): x.pred_avg for x in session.getTestPredictions()}
    return clock.read() | {
        "mean": offset + np.array([found[p] for p in zip(*test[:2], strict=True)])
    }


def growth(size: int) -> dict:
    columns = simulate(size)
    return common.sweep_cost(lambda n: bpmf.fit(jax.random.key(0), *columns, RANK, n, draws=1))


def main() -> int:
    parser = common.parser(__doc__, ["peers", "growth"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sweeps", type=int, default=200)
    options = parser.parse_args()
    if options.quick:
        options.data, options.seeds, options.parts = None, 1, ["peers"]
    sound = True
    if "peers" in options.parts:
        train, test = split(options.data, 20_000 if options.quick else 100_000)
        if options.data is None:  # SMURFF would add up the ratings of a repeated pair.
            train = tuple(x[np.unique(train[:2], axis=1, return_index=True)[1]] for x in train)
        results = {job: [] for job in (jaxbayes, myfm, smurff) if common.installed(job.__name__)}
        for seed in range(options.seeds):
            for job, runs in results.items():
                runs.append(common.fresh(job, train, test, options.sweeps, seed))
                runs[-1]["error"] = np.sqrt(np.mean((runs[-1].pop("mean") - test[2]) ** 2))
        medians = {
            job.__name__: {name: np.median([run[name] for run in runs]) for name in runs[0]}
            for job, runs in results.items()
        }
        own = medians["jaxbayes"]
        rows = [
            [name, f"{x['error']:.4f}", x["seconds"], x["seconds"] / own["seconds"], x["memory"]]
            for name, x in medians.items()
        ]
        print(table(["library", "test RMSE", "s", "× ours", "peak MB"], rows))
        print(
            f"\nOurs, compiled: {own['again']:.2f} s. 90% intervals cover {own['covered']:.1%}.\n"
        )
        best = min(x["error"] for x in medians.values())
        sound = own["error"] <= 1.01 * best and 0.87 <= own["covered"] <= 0.93
    if "growth" in options.parts:
        common.print_growth("ratings, rank 10", growth, 10_000_000)
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
