"""How good the image features are, on Fashion-MNIST with 600 and with 10,000 labels.

python -m benchmarks run cpc_images [--fashion FOLDER]
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

import jaxcpc
from benchmarks.cpc import common


def main(folder: Path, quick: bool) -> None:
    everything, test = common.fashion(folder)
    labelled = common.Part(everything.examples[:10_000], everything.labels[:10_000])

    def probes(title: str, train: common.Part, test: common.Part) -> None:
        few = common.percent(common.few_label_scores(train, test, each=60, draws=1 if quick else 5))
        many = "" if quick else common.percent([jaxcpc.probe(*train[:2], *test[:2]).accuracy])
        common.row(f"{title}, linear probe", few, many)

    def deep(title: str, **options: Any) -> None:
        if quick:
            return
        scores = []
        for draw in range(3):
            rows = common.choose(labelled.labels, 60, draw)
            images, labels = labelled.examples[rows], labelled.labels[rows]
            classifier = jaxcpc.fine_tune(jax.random.key(draw), model, images, labels, **options)
            scores.append(np.mean(classifier.predict(test.examples) == test.labels))
        common.row(title, common.percent(scores), "")

    common.header("Fashion-MNIST, %", "600 labels", "10,000 labels")
    probes("pixels", *(p._replace(examples=p.examples.reshape(-1, 784)) for p in (labelled, test)))
    model = jaxcpc.ImageCPC(image_shape=(28, 28), rngs=nnx.Rngs(0))
    probes("untrained", *common.embedded(model, labelled, test))
    deep("untrained, fine-tuned")
    common.train(0, model, everything.examples, steps=100 if quick else None)
    probes("trained", *common.embedded(model, labelled, test))
    deep("trained, deep classifier on the frozen grid", steps=0)
    deep("trained, fine-tuned")


if __name__ == "__main__":
    given = common.parser(__doc__).parse_args()
    if common.found(given.fashion, "train-images-idx3-ubyte.gz"):
        main(given.fashion, given.quick)
