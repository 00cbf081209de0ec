"""How good the audio features are: spoken digits, and speakers frame by frame.

python -m benchmarks run cpc_audio --data DATA [--only {digits,speakers}]
"""

from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import scipy.fft
import soundfile
from flax import nnx

import jaxcpc
from benchmarks.cpc import common
from jaxcpc.data.audio import standardise
from jaxcpc.models.audio import log_mel


def framewise(function: Callable, waves: list[np.ndarray], hop: int) -> list[np.ndarray]:
    """A causal function's frames of each wave."""
    compiled, frames = jax.jit(function), []
    for wave in waves:
        padded = np.pad(standardise(wave), (0, -len(wave) % (400 * hop)))
        frames.append(np.asarray(compiled(padded[None]))[0, : len(wave) // hop])
    return frames


def mfcc(waves: list[np.ndarray], rate: int) -> list[np.ndarray]:
    mels = framewise(lambda wave: log_mel(wave, rate), waves, rate // 100)
    return [scipy.fft.dct(frames, norm="ortho")[:, :20] for frames in mels]


def digits(path: Path, quick: bool) -> None:
    parts = common.fsdd(path)

    def report(title: str, train: common.Part, test: common.Part) -> None:
        full = jaxcpc.probe(*train[:2], *test[:2]).accuracy
        few = common.few_label_scores(train, test, each=5, draws=2 if quick else 20)
        common.row(title, common.percent([full]), common.percent(few))

    def pooled(part: common.Part) -> common.Part:
        rows = [np.r_[frames.mean(0), frames.std(0)] for frames in mfcc(part.examples, 8000)]
        return part._replace(examples=np.array(rows))

    common.header("FSDD digits, %", "2,700 labels", "five labels a digit")
    report("MFCC mean and deviation", *map(pooled, parts))
    for seed in range(1 if quick else 3):
        model = jaxcpc.AudioCPC("base", sample_rate=8000, rngs=nnx.Rngs(seed))
        if seed == 0:
            report("untrained", *common.embedded(model, *parts))
        common.train(seed, model, parts[0].examples, steps=100 if quick else None)
        report(f"trained, seed {seed}", *common.embedded(model, *parts))


def speakers(path: Path, steps: int | None, every: int) -> None:
    """Each utterance's first 70% trains both the network and the probe; its last 30% tests."""
    waves = [soundfile.read(file, dtype="float32")[0] for file in sorted(path.glob("*.flac"))]
    starts = [wave[: int(0.7 * len(wave))] for wave in waves]
    ends = [wave[int(0.7 * len(wave)) :] for wave in waves]

    def report(title: str, frames: Callable) -> None:
        arrays = []
        for part in (starts, ends):
            chosen = [each[::every] for each in frames(part)]
            arrays += [np.vstack(chosen), np.repeat(np.arange(len(part)), list(map(len, chosen)))]
        common.row(title, common.percent([jaxcpc.probe(*arrays).accuracy]))

    def contexts(model: jaxcpc.CPC) -> Callable:
        return lambda part: framewise(lambda wave: model.encode(wave)[1], part, 160)

    trained, untrained = (jaxcpc.AudioCPC(rngs=nnx.Rngs(0)) for _ in range(2))
    common.train(0, trained, starts, steps=steps, validation=None)
    common.header("LibriSpeech speakers, %", f"one frame in {every}")
    report("trained", contexts(trained))
    report("MFCC", lambda part: mfcc(part, 16_000))
    report("untrained", contexts(untrained))


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--only", choices=["digits", "speakers"])
    parser.add_argument("--steps", type=int, help="for speakers (default: the preset's)")
    parser.add_argument("--every", type=int, default=5, help="probe one frame in this many")
    given = parser.parse_args()
    if given.only != "speakers" and (archive := common.found(given.data, "fsdd/fsdd.tar")):
        digits(archive, given.quick)
    wanted = given.only == "speakers" or not (given.only or given.quick)
    if wanted and (folder := common.found(given.data, "librispeech/train-clean-100")):
        speakers(folder, given.steps, given.every)
