"""Where should negatives come from? Short runs that differ in nothing else, over three seeds.

python -m benchmarks run cpc_negatives --data DATA [--fashion FOLDER] [--only {audio,image}]
"""

from pathlib import Path

import numpy as np
from flax import nnx

import jaxcpc
from benchmarks.cpc import common

RULES = ["batch", "other_examples", "same_example", 16]


def audio(archive: Path, steps: int, seeds: int) -> None:
    parts = common.fsdd(archive)
    labelled = common.Part(*(column[::5] for column in parts[0]))
    common.header("FSDD, %", "digit, five labels each", "speaker, five labels each")
    for rule in ["untrained", *RULES, "same_group"]:
        digits, speakers = [], []
        for seed in range(seeds):
            model = jaxcpc.AudioCPC(sample_rate=8000, rngs=nnx.Rngs(seed))
            if rule != "untrained":
                groups = parts[0].speakers if rule == "same_group" else None
                options = {"steps": steps, "negatives": rule, "groups": groups, "validation": None}
                common.train(seed, model, parts[0].examples, **options)
            features = common.embedded(model, labelled, parts[1])
            voices = [part._replace(labels=part.speakers) for part in features]
            digits.append(np.mean(common.few_label_scores(*features, each=5, draws=5)))
            speakers.append(np.mean(common.few_label_scores(*voices, each=5, draws=5)))
        common.row(str(rule), common.percent(digits), common.percent(speakers))


def image(folder: Path, steps: int, seeds: int) -> None:
    everything, test = common.fashion(folder)
    labelled = common.Part(everything.examples[:2000], everything.labels[:2000])
    test = common.Part(test.examples[:3000], test.labels[:3000])
    common.header("Fashion-MNIST, %", "600 labels")
    for rule in ["untrained", *RULES]:
        scores = []
        for seed in range(seeds):
            model = jaxcpc.ImageCPC(image_shape=(28, 28), rngs=nnx.Rngs(seed))
            if rule != "untrained":
                options = {"steps": steps, "negatives": rule, "validation": None}
                common.train(seed, model, everything.examples[:20_000], **options)
            features = common.embedded(model, labelled, test)
            scores.append(np.mean(common.few_label_scores(*features, each=60, draws=2)))
        common.row(str(rule), common.percent(scores))


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--only", choices=["audio", "image"])
    parser.add_argument("--steps", type=int, default=300)
    given = parser.parse_args()
    size = (20, 1) if given.quick else (given.steps, 3)
    if given.only != "image" and (path := common.found(given.data, "fsdd/fsdd.tar")):
        audio(path, *size)
    if given.only != "audio" and common.found(given.fashion, "train-images-idx3-ubyte.gz"):
        image(given.fashion, *size)
