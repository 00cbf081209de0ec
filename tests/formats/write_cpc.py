"""Write the samples of jaxcpc's formats with a release's code. See README.md beside this file."""

import contextlib
import hashlib
import json
import os
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import soundfile
from flax import nnx
from PIL import Image

import jaxcpc
from tests.formats.runs import KINDS, SETTINGS, STOPPED_AT, command

WORDS = ("cats", "dogs", "birds", "fish", "sleep", "eat", "run", "sing")
MODELS = {
    "audio": lambda rngs: jaxcpc.AudioCPC(sample_rate=8_000, rngs=rngs),
    "image": lambda rngs: jaxcpc.ImageCPC(image_shape=(28, 28, 1), rngs=rngs),
    "text": lambda rngs: jaxcpc.TextCPC(len(WORDS) + 3, rngs=rngs),
}


def write_data(root):
    """Chirps, stripes and short sentences. They are stored, since a run checks its files' sizes."""
    for kind in KINDS:
        (root / kind).mkdir(parents=True)
    time, (rows, columns) = np.arange(2_400) / 8_000, np.indices((28, 28))
    for n in range(8):
        chirp = 0.8 * np.sin(2 * np.pi * time * (200 + 300 * n + 1_500 * time))
        soundfile.write(root / "audio" / f"{n}.wav", chirp, 8_000, "PCM_U8")
        stripes = (rows * (n % 3) + columns * (1 + n // 3)) % 8 * 36
        Image.fromarray(stripes.astype(np.uint8)).save(root / "image" / f"{n}.png")
        sentences = [f"{WORDS[n % 4].title()} {WORDS[4 + (n // 4 + k) % 4]}." for k in range(6)]
        (root / "text" / f"{n}.txt").write_text(" ".join(sentences) + "\n")


def pruned(kind):
    """The "small" preset with all but one unit in 16 cut off.

    Those units' weights and Adam's moments for them stay zero, so megabytes compress to kilobytes.
    """

    def prune(weight):
        for axis, size in enumerate(weight.shape):
            if size >= 32:
                alive = np.arange(size) % 16 == 0
                weight = np.where(alive.reshape(-1, *[1] * (weight.ndim - axis - 1)), weight, 0)
        return jax.numpy.asarray(weight)

    model = MODELS[kind](nnx.Rngs(0))
    nnx.update(model, jax.tree.map(prune, nnx.state(model, nnx.Param)))
    return model


@contextlib.contextmanager
def interrupted(run):
    """Press Ctrl-C while the first rows of the log are being written."""
    fsync = os.fsync

    def press(descriptor):
        fsync(descriptor)
        if (run / "run.json").exists() and not (run / "log.csv").exists():
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch("os.fsync", press), contextlib.suppress(KeyboardInterrupt):
        yield


def drop_path(checkpoint):
    """Orbax's marker of success names the folder that it wrote to, on this machine alone."""
    marker, checksums = checkpoint / "commit_success.txt", checkpoint / "checksums.json"
    marker.write_text(marker.read_text().replace(f"{checkpoint.parents[1].absolute()}/", ""))
    digest = {marker.name: hashlib.sha256(marker.read_bytes()).hexdigest()}
    checksums.write_text(json.dumps(json.loads(checksums.read_text()) | digest, indent=1))


def write_run(root, kind):
    """Beside each run go its embeddings, and the losses and features of the whole run."""
    data, run, key = root / "data" / kind, root / "runs" / kind, jax.random.key(0)
    whole = jaxcpc.train(key, pruned(kind), data, **SETTINGS)
    with interrupted(run):
        jaxcpc.train(key, pruned(kind), data, checkpoint=run, **SETTINGS)
    (run / ".lock").unlink()
    drop_path(run / "checkpoints" / str(STOPPED_AT))
    losses = [row["loss"] for row in whole.history]
    features = jaxcpc.embed(whole.model, data).features
    np.savez_compressed(run.with_suffix(".npz"), losses=losses, features=features)
    (root / "embeddings").mkdir(exist_ok=True)
    command("embed", run, data, "--out", root / "embeddings" / f"{kind}.npz")


if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxcpc.TrainingWarning)
    write_data(Path(sys.argv[1], "data"))
    for kind in KINDS:
        write_run(Path(sys.argv[1]), kind)
