"""Predict simulated film ratings with intervals, and recommend films to someone new."""

import argparse
from pathlib import Path

import jax
import numpy as np

from jaxbayes.models import bpmf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out"), help="where the plot goes")
parser.add_argument("--quick", action="store_true", help="simulate fewer ratings")
options = parser.parse_args()
size = 20_000 if options.quick else 200_000

# Each viewer has a taste for each genre, and each film has a genre and a quality.
generator, genres = np.random.default_rng(0), ["comedy", "drama", "horror", "western"]
titles = np.array([f"{genres[film % 4]} {film}" for film in range(400)])
tastes, quality = generator.normal(0, 0.7, (size // 40, 4)), generator.normal(0, 0.3, 400)
users, films = generator.integers(size // 40, size=size), generator.integers(400, size=size)
ratings = generator.normal(3 + tastes[users, films % 4] + quality[films], 0.5)
train, test = slice(size // 5, None), slice(size // 5)

key = jax.random.key(0)
fit = bpmf.fit(key, users[train], titles[films[train]], ratings[train], rank=5)
prediction = fit.predict(users[test], titles[films[test]])
low, high = prediction.interval(0.9)
error = np.sqrt(np.mean((prediction.mean - ratings[test]) ** 2))
print(fit)
print(f"Test RMSE {error:.3f}; the noise alone gives 0.5, and the mean {ratings.std():.3f}.")
print(f"90% intervals cover {((low < ratings[test]) & (ratings[test] < high)).mean():.1%}.")

seen = {"horror 2": 5, "horror 6": 4.5, "comedy 0": 2, "drama 1": 3, "western 3": 2.5}
wider = fit.fold_in(key, ["newcomer"] * len(seen), list(seen), list(seen.values()))
print(f"For someone who rated {seen}:")
for title, mean, std in zip(*wider.recommend("newcomer", 5), strict=True):
    print(f"  {title:12} {mean:.1f} ± {std:.1f}")

options.out.mkdir(parents=True, exist_ok=True)
figure = fit.plot(users[test], titles[films[test]], ratings[test])
figure.savefig(options.out / "bpmf_calibration.png")
