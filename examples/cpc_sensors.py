"""CPC on plain arrays: tell four states of a simulated machine apart from a few labels.

Each state shakes three noisy sensors at its own pair of frequencies, with a random phase and
strength, so no linear function of the readings reveals it.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import jaxcpc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out"), help="where the plot goes")
parser.add_argument("--quick", action="store_true", help="train briefly")
options = parser.parse_args()

generator = np.random.default_rng(0)
states = np.arange(800) % 4
frequencies = np.array([[0.3, 0.9], [0.3, 1.2], [0.5, 0.9], [0.5, 1.2]])[states]
phases = generator.uniform(0, 2 * np.pi, (800, 1, 2))
modes = np.sin(np.arange(128)[None, :, None] * frequencies[:, None, :] + phases)
strengths = generator.uniform(0.5, 1.5, (800, 1, 2))
readings = (strengths * modes) @ generator.normal(size=(2, 3)) + generator.normal(
    size=(800, 128, 3)
)

model = jaxcpc.SequenceCPC(3, "base", stride=4, width=32, rngs=nnx.Rngs(0))
features = {
    "readings": readings.reshape(800, -1),
    "untrained network": jaxcpc.embed(model, readings).features,
}
print(jaxcpc.train(jax.random.key(0), model, readings[:400], steps=100 if options.quick else 500))
embeddings = jaxcpc.embed(model, readings)
features["CPC"] = embeddings.features

for name, rows in features.items():
    score = jaxcpc.probe(rows[:20], states[:20], rows[400:], states[400:])
    print(f"{name:<18} {score.accuracy:6.1%} from five labels a state")

options.out.mkdir(parents=True, exist_ok=True)
embeddings.plot(states).savefig(options.out / "cpc_sensors.png")
