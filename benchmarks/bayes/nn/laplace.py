"""Post-hoc Laplace on trained image classifiers, against the plain networks and laplace-torch.

python -m benchmarks run nn_laplace [--fashion FOLDER] [--peer PYTHON]

PYTHON is an interpreter that has laplace-torch. Times are CPU seconds. Ours is that of a second
call, which compiles nothing, and so is that of an epoch; the first call's is in brackets.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from scipy import special

from benchmarks.bayes.nn import trained
from benchmarks.cpc.common import FASHION
from jaxbayes import nn

FITS = {
    "last layer": (nn.Laplace(steps=0), False),
    "last layer, validation rows": (nn.Laplace(steps=0), True),
    "all weights": (nn.Laplace(steps=0, weights="all"), False),
    "all weights, validation rows": (nn.Laplace(steps=0, weights="all"), True),
    "all weights, evidence alone": (
        nn.Laplace(steps=0, weights="all", tune_prior="evidence"),
        False,
    ),
}


def scores(probabilities: np.ndarray, labels: np.ndarray, epistemic: Any) -> list[float]:
    """Accuracy and NLL of the test rows. Then how well the entropy, and its epistemic part, tell
    the later rows from them."""
    from sklearn.metrics import roc_auc_score

    known, unfamiliar = probabilities[: len(labels)], np.arange(len(probabilities)) >= len(labels)
    areas = [
        np.nan if doubt is None else roc_auc_score(unfamiliar, doubt)
        for doubt in (special.entr(probabilities).sum(1), epistemic)
    ]
    return [np.mean(known.argmax(1) == labels), nn.metrics.nll(known, labels), *areas]


def peer_results(python: str, module: nnx.Module, data: trained.Images, x: np.ndarray) -> Any:
    weights = {".".join(map(str, path)): v[...] for path, v in nnx.to_flat_state(nnx.state(module))}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/weights.npz", **weights)
        np.savez(f"{folder}/data.npz", *data.train, *data.validation, x)
        script = Path(__file__).with_name("laplace_peer.py")
        subprocess.run([python, "-P", script, folder], check=True)
        return json.loads(Path(folder, "results.json").read_text())


def compare(name: str, kind: Any, data: trained.Images, options: Any) -> bool:
    module = trained.trained(kind, data, options.weights / f"{name}-{kind.__name__}.npz")
    x, labels = np.concatenate([data.test[0], data.unfamiliar]), data.test[1]

    def show(method: str, probabilities: np.ndarray, cost: str, epistemic: Any = None) -> Any:
        found = scores(probabilities, labels, epistemic)
        cells = [f"{name}, {kind.__name__}", method, *(f"{value:.3f}" for value in found), cost]
        print("|", " | ".join(cells).replace("nan", ""), "|", flush=True)
        return found

    epoch = trained.train(nnx.clone(module), data.train, 1 if len(data.train[1]) > 10**4 else 9)
    probabilities = special.softmax(nnx.jit(kind.__call__)(module, x), axis=1)
    plain, passed = show("plain network; one epoch", probabilities, f"{epoch:.2f} |"), True
    for label, (method, validated) in FITS.items():
        seconds, validation = [], data.validation if validated else None
        for _ in range(2 if method.tune_prior is True else 1):
            start = time.process_time()
            with warnings.catch_warnings(action="ignore"):
                posterior = nn.fit(
                    jax.random.key(0),
                    module,
                    *data.train,
                    "categorical",
                    method,
                    validation=validation,
                )
            seconds.append(time.process_time() - start)
        cost = f"{seconds[-1]:.2f}" + f" ({seconds[0]:.1f})" * (len(seconds) > 1)
        flagged = "".join(f", `{problem.kind}`" for problem in posterior.problems)
        start = time.process_time()
        prediction = posterior.predict(x)
        cost += f" | {time.process_time() - start:.1f}"
        ours = show(label + flagged, prediction.probabilities, cost, prediction.epistemic)
        if method.tune_prior is True:
            passed &= abs(ours[0] - plain[0]) < 0.005 and ours[1] < 1.05 * plain[1]
        if label == "all weights":
            passed &= ours[2] > plain[2]
    for label, result in (
        peer_results(options.peer, module, data, x).items() if options.peer else ()
    ):
        cost = "{seconds:.2f} | {predicting:.1f}".format(**result)
        show(f"laplace-torch, {label}", np.array(result["probabilities"]), cost)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help=argparse.SUPPRESS)
    parser.add_argument("--fashion", type=Path, default=FASHION, help="Fashion-MNIST's four files")
    parser.add_argument("--weights", type=Path, default=Path("out/nn_laplace"), help="a cache")
    parser.add_argument("--peer", help="a Python with laplace-torch")
    parser.add_argument("--sets", nargs="+", default=["digits", "fashion"])
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    if options.quick or not options.fashion.is_dir():
        return print("Skipped: this needs Fashion-MNIST, and takes minutes.")
    print("| network | method | accuracy | NLL | AUROC | of `epistemic` | fit | predict |")
    print("|---" * 8 + "|")
    passed = True
    for name in options.sets:
        data = trained.images(name, options.fashion)
        for kind in (trained.MLP, trained.CNN):
            passed &= compare(name, kind, data, options)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
