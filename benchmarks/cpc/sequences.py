"""How good the sequence features are: on phone sensors, and on sets of the UCR and UEA archives.

python -m benchmarks run cpc_sequences --data DATA [--only {activities,contexts,archive}]

The archive's sets and MiniRocket come from aeon.
"""

import importlib.util
from collections.abc import Callable
from pathlib import Path

import numpy as np
from flax import nnx
from sklearn.linear_model import RidgeClassifierCV
from sklearn.metrics import f1_score
from sklearn.preprocessing import StandardScaler

import jaxcpc
from benchmarks.cpc import common

TEST_PEOPLE = 2, 4, 9, 10, 12, 13, 18, 20, 24
ARCHIVE = "ItalyPowerDemand", "OSULeaf", "JapaneseVowels"


def activities(file: Path) -> tuple[list[np.ndarray], common.Part, common.Part]:
    """The training people's recordings, and the windows that lie within one of six activities."""
    with np.load(file) as stored:
        readings = np.float32(stored["counts"] * stored["unit"])
        starts, people, labels = stored["starts"], stored["person"], stored["activity"]
    recordings, windows = [], ([], [])
    for first, end, person in zip(starts[:-1], starts[1:], people, strict=True):
        if person not in TEST_PEOPLE:
            recordings.append(readings[first:end])
        for start in range(first, end - 127, 64):
            if 1 <= labels[start] <= 6 and (labels[start : start + 128] == labels[start]).all():
                windows[int(person in TEST_PEOPLE)].append(start)
    train, test = (
        common.Part(readings[np.add.outer(each, np.arange(128))], labels[each]) for each in windows
    )
    return recordings, train, test


def ridge(train: common.Part, test: common.Part) -> Callable[..., np.ndarray]:
    """Gives the test predictions of a ridge classifier that is fitted to some training rows."""
    scaler = StandardScaler().fit(train.examples)
    known, unknown = (scaler.transform(np.float64(part.examples)) for part in (train, test))

    def predict(rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        classifier = RidgeClassifierCV(np.logspace(-2, 4, 13))
        return classifier.fit(known[rows], train.labels[rows]).predict(unknown)

    return predict


def activity_scores(train: common.Part, test: common.Part) -> list[float]:
    """Macro F1 with 2 and 10 labels a class, over ten draws, and with all labels."""
    predict = ridge(train, test)
    budgets = [[common.choose(train.labels, each, n) for n in range(10)] for each in (2, 10)]
    return [
        np.mean([f1_score(test.labels, predict(rows), average="macro") for rows in draws])
        for draws in (*budgets, [slice(None)])
    ]


def on_activities(file: Path, context: str, seeds: int, steps: int | None) -> None:
    recordings, *parts = activities(file)

    def score(seed: int, steps: int | None) -> list[float]:
        rngs = nnx.Rngs(seed)
        model = jaxcpc.SequenceCPC(6, "base", rngs=rngs)
        if context == "MinGRU":
            model.context = jaxcpc.MinGRU(64, 128, rngs=rngs)
        common.train(seed, model, recordings, steps=steps)
        return activity_scores(*common.embedded(model, *parts))

    common.header("activities, macro F1 in %", "2 labels a class", "10", "all")
    found = []
    for seed in range(seeds):
        found.append(score(seed, steps))
        common.row(f"{context}, seed {seed}", *(common.percent([each]) for each in found[-1]))
    common.row(f"{context}, mean", *map(common.percent, np.transpose(found)))
    if context == "GRU":
        common.row("after one step", *(common.percent([each]) for each in score(0, 1)))


def on_archive(steps: int | None) -> None:
    """The defaults, unchanged. CPC sees the training split alone, without its labels."""
    from aeon.datasets import load_classification
    from aeon.transformations.collection.convolution_based import MiniRocket

    common.header("accuracy, %", "stride", "CPC", "MiniRocket")
    for name in ARCHIVE:
        splits = [load_classification(name, split=split) for split in ("train", "test")]
        parts = [common.Part([each.T for each in series], labels) for series, labels in splits]
        model = jaxcpc.SequenceCPC(parts[0].examples[0].shape[1], "base", rngs=nnx.Rngs(0))
        common.train(0, model, parts[0].examples, steps=steps)
        longest = max(len(each) for part in parts for each in part.examples)
        padded = [
            np.array([np.pad(each, ((0, longest - len(each)), (0, 0))).T for each in part.examples])
            for part in parts
        ]
        rocket = MiniRocket(random_state=0).fit(padded[0])
        peer = [
            p._replace(examples=rocket.transform(x)) for p, x in zip(parts, padded, strict=True)
        ]
        hits = (
            ridge(*each)() == parts[1].labels for each in (common.embedded(model, *parts), peer)
        )
        common.row(name, str(model.encoder.stride), *(common.percent([h.mean()]) for h in hits))


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--only", choices=["activities", "contexts", "archive"])
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    seeds, steps = (1, 50) if given.quick else (given.seeds, None)
    for part, context in (("activities", "GRU"), ("contexts", "MinGRU")):
        if given.only in (None, part) and (file := common.found(given.data, "activities/hapt.npz")):
            on_activities(file, context, seeds, steps)
    if given.only in (None, "archive"):
        if importlib.util.find_spec("aeon") is None:
            print("Skipped: aeon is missing. Install it with `pip install aeon`.")
        else:
            on_archive(steps)
