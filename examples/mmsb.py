"""Find groups in a network of handwritten digits, where each image links to its ten most alike.

The data are scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak).
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import normalized_mutual_info_score, roc_auc_score
from sklearn.neighbors import kneighbors_graph

from jaxbayes.models import mmsb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out"), help="where the plot goes")
parser.add_argument("--quick", action="store_true", help="use a third of the images")
options = parser.parse_args()

images, digits = (x[: 600 if options.quick else None] for x in load_digits(return_X_y=True))
neighbours = kneighbors_graph(images, 10)
edges = np.transpose(neighbours.nonzero())

# Hide a tenth of the links, and as many other pairs, to see how well links are predicted.
generator = np.random.default_rng(0)
others = generator.integers(len(images), size=(len(edges) // 10, 2))
hidden = np.concatenate([generator.permutation(edges)[: len(others)], others])

fit = mmsb.fit(jax.random.key(0), edges, num_groups=10, directed=True, held_out=hidden, sweeps=600)

linked = neighbours.toarray()[tuple(hidden.T)]
groups, digits = fit.memberships.argmax(1), digits[fit.nodes]
print(f"{fit}. Held-out AUC: {roc_auc_score(linked, fit.link_probability(hidden)):.3f}.")
print(f"NMI between main groups and digits: {normalized_mutual_info_score(digits, groups):.2f}.")
print("group  images  usual digit  chance of a link within")
for group in np.unique(groups):
    members = digits[groups == group]
    within = f"{fit.blocks[group, group]:.3f} ± {fit.blocks_std[group, group]:.3f}"
    print(f"{group:5}  {len(members):6}  {np.bincount(members).argmax():11}  {within}")

options.out.mkdir(parents=True, exist_ok=True)
fit.plot().savefig(options.out / "mmsb_adjacency.png")
