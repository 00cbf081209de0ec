"""laplace-torch on the weights and data that `nn_laplace` leaves in a folder, in its own Python.

It gets Kronecker factors from one sampled label a row, as we do on large data, and its probit
predictive on the last layer. Over all weights that predictive needs every row's whole Jacobian.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from laplace import Laplace
from torch.utils.data import DataLoader, TensorDataset


def network(weights: dict[str, np.ndarray]) -> torch.nn.Module:
    layers: list[torch.nn.Module] = []

    def add(layer: torch.nn.Module, name: str, kernel: np.ndarray) -> None:
        layer.weight.data = torch.tensor(np.ascontiguousarray(kernel))
        layer.bias.data = torch.tensor(weights[f"{name}.bias"])
        layers.extend([layer, torch.nn.ReLU()])

    channels = 1
    for name in ("first", "second") if "first.bias" in weights else ():
        kernel = weights[f"{name}.kernel"].transpose(3, 2, 0, 1)
        add(torch.nn.Conv2d(channels, len(kernel), 3, padding=1), name, kernel)
        layers.append(torch.nn.AvgPool2d(2))
        channels = len(kernel)
    layers.append(torch.nn.Flatten())
    for name in ("net.layers.0", "net.layers.1", "net.head"):
        if (kernel := weights.get(f"{name}.kernel")) is not None:
            # Flax flattens an image with its channels last, and PyTorch with them first.
            kernel = (
                kernel.reshape(-1, channels, kernel.shape[1]).swapaxes(0, 1).reshape(kernel.shape)
            )
            add(torch.nn.Linear(*kernel.shape), name, kernel.T)
            channels = 1
    return torch.nn.Sequential(*layers[:-1]).eval()


def main(folder: Path) -> None:
    torch.set_num_threads(1)  # Idle threads would spin, and count as CPU time.
    weights = dict(np.load(folder / "weights.npz"))
    arrays = [torch.tensor(array) for array in np.load(folder / "data.npz").values()]
    x, y, *held_out, new = (a.permute(0, 3, 1, 2) if a.ndim > 1 else a.long() for a in arrays)

    def loader(*arrays: torch.Tensor) -> DataLoader:
        batches = torch.arange(len(arrays[0])).split(512)
        return DataLoader(TensorDataset(*arrays), batch_size=None, sampler=batches)

    results = {}
    for subset in ("last_layer", "all"):
        options = {"backend_kwargs": {"stochastic": len(y) > 10**4}}
        laplace = Laplace(network(weights), "classification", subset, "kron", **options)
        start = time.process_time()
        laplace.fit(loader(x, y))
        fitted = time.process_time() - start
        for method in ("marglik", "gridsearch") if subset == "last_layer" else ("marglik",):
            start = time.process_time()
            laplace.optimize_prior_precision(
                "glm", method, prior_structure="scalar", val_loader=loader(*held_out), grid_size=17
            )
            tuned = time.process_time()
            probabilities = torch.cat([laplace(part).detach() for part in new.split(32)])
            tuning = "evidence" if method == "marglik" else "validation rows"
            label = f"{'all weights' if subset == 'all' else 'last layer'}, {tuning}"
            results[label] = {
                "probabilities": probabilities.tolist(),
                "seconds": fitted + tuned - start,
                "predicting": time.process_time() - tuned,
            }
    (folder / "results.json").write_text(json.dumps(results))


if sys.argv[1:]:
    main(Path(sys.argv[1]))
