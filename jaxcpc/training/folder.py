"""A run's folder: what was trained (run.json), how it went (log.csv), and its checkpoints."""

import contextlib
import csv
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from flax import nnx

from jaxcpc.data.source import printable
from jaxcpc.models.audio import AudioCPC
from jaxcpc.models.cpc import CPC
from jaxcpc.models.image import ImageCPC
from jaxcpc.models.sequence import SequenceCPC
from jaxcpc.models.text import TextCPC
from jaxcpc.training import checkpoints, identity
from jaxcpc.training.devices import is_first_host, on_any_host

FORMAT, VERSION = "jaxcpc run", 2
_SIZES = ("features", "stride", "width", "steps", "vocabulary_size")
_MODELS: dict[str, Any] = {m.__name__: m for m in (AudioCPC, ImageCPC, SequenceCPC, TextCPC)}


class RunFolder:
    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self.checkpoints, self.name = self.path / "checkpoints", printable(path)

    def record(self) -> dict[str, Any]:
        file = self.path / "run.json"
        if not file.is_file():
            raise FileNotFoundError(f"{self.name} is not a jaxcpc run: it has no run.json.")
        try:
            record = json.loads(file.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.name}/run.json is damaged: {error}.") from error
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise ValueError(f"{self.name}/run.json was not written by jaxcpc.")
        if record.get("version") not in (1, VERSION):
            raise ValueError(
                f"{self.name} has format version {record.get('version')!r}, and this jaxcpc "
                f"reads versions up to {VERSION}. Upgrade jaxcpc."
            )
        if not all(isinstance(record.get(part), dict) for part in ("model", "settings")):
            raise ValueError(f"{self.name}/run.json is damaged: it lacks its model or settings.")
        if not _is_model(record["model"]) or not _is_summary(record.get("initial_weights", {})):
            raise ValueError(f"{self.name}/run.json is damaged: its model is malformed.")
        return record

    @contextlib.contextmanager
    def claimed(self, model: CPC, settings: dict[str, Any]) -> Iterator[None]:
        """Hold the folder for this run, which must be new to it or the one that it holds."""
        record = {"format": FORMAT, "version": VERSION, "settings": settings}
        record |= {"model": describe(model), "initial_weights": _weights(model)}
        record = json.loads(json.dumps(record))
        if settings["steps"] in checkpoints.saved_steps(self.checkpoints):
            self._check_same(record, model)
            yield  # A finished run is only read, so its folder may be read-only.
            return
        self.path.mkdir(parents=True, exist_ok=True)
        with self._locked():
            resuming = (self.path / "run.json").exists()
            if resuming:
                self._check_same(record, model)
            elif any(not path.name.startswith(".") for path in self.path.iterdir()):
                raise FileExistsError(f"{self.name} holds other files. Train in a new folder.")
            on_any_host(False)  # Every host has looked before the first one writes.
            if not resuming:
                self._write("run.json", json.dumps(record, indent=1))
            checkpoints.clear_unfinished(self.checkpoints)
            on_any_host(False)
            yield

    def write_log(self, rows: list[dict[str, Any]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        self._write("log.csv", text.getvalue())

    def read_log(self, last_step: int) -> list[dict[str, Any]]:
        """The rows up to a step. Later ones were logged after the last checkpoint."""
        file = self.path / "log.csv"
        if not file.exists():
            return []
        types: dict[str, Any] = {"step": int, "split": str}
        try:
            table = csv.DictReader(io.StringIO(file.read_text("utf-8-sig")))
            rows = [{n: types.get(n, float)(cell) for n, cell in row.items()} for row in table]
            return [row for row in rows if row["step"] <= last_step]
        except (ValueError, TypeError, KeyError, csv.Error) as error:
            raise ValueError(f"{self.name}/log.csv is damaged. Move it away to go on.") from error

    def _write(self, name: str, text: str) -> None:
        if is_first_host():
            with atomic(self.path / name) as file:
                file.write(text.encode())

    def _check_same(self, given: dict[str, Any], model: CPC) -> None:
        stored = self.record()
        changes = _changes(stored["settings"], given["settings"])
        changes += _changes(stored["model"], given["model"])
        if changes:
            raise ValueError(
                f"{self.name} holds a run with other settings: {'; '.join(changes)}. "
                "Resume it with its own settings, or train in a new folder."
            )
        weights = given["initial_weights"]
        others = identity.other_weights(weights, stored.get("initial_weights", weights))
        if checkpoints.saved_steps(self.checkpoints):
            trained = nnx.clone(model)
            fingerprint = checkpoints.restore_model(self.checkpoints, trained)
            if not identity.computes_the_same(trained, fingerprint, training=True):
                raise _computes_something_else(self)
            # `train` works in place, so a repeated call may bring the run's latest weights.
            if not identity.other_weights(weights, _weights(trained)):
                return
        if others:
            raise ValueError(
                f"{self.name} holds a run that began with other weights, such as {others[0]}. "
                "Build the model with the run's own seed, or train in a new folder."
            )

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """The system drops the lock when its process ends, however it ends."""
        with contextlib.ExitStack() as held:
            try:
                if is_first_host():
                    held.enter_context(filelock.FileLock(self.path / ".lock", blocking=False))
            except filelock.Timeout:
                raise FileExistsError(f"Another process is training in {self.name}.") from None
            except (NotImplementedError, OSError):
                pass  # Some network file systems have no locks.
            yield


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Any]:
    """A binary file that takes the place of `path` only once it is complete."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(
            error.errno, f"Could not write {printable(path)}: {error.strerror}"
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def describe(model: CPC) -> dict[str, Any]:
    parts = [type(part).__name__ for part in (model.encoder, model.context, model.predictor)]
    names = {"class": type(model).__name__, "parts": parts}
    return names | {"arguments": model.arguments(), "weights": checkpoints.shapes(model)}


def _weights(model: CPC) -> dict[str, list[float]]:
    return identity.summarise(nnx.state(model, nnx.Not(nnx.RngState)))


def _is_summary(stored: Any) -> bool:
    return isinstance(stored, dict) and all(_is_list(each, float) for each in stored.values())


def _is_list(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)


def _is_model(stored: dict[str, Any]) -> bool:
    """Whether this has the form that `describe` gives."""
    arguments, weights = stored.get("arguments", "missing"), stored.get("weights")
    arguments = {} if arguments is None else arguments
    return (
        isinstance(arguments, dict)
        and _is_list(arguments.get("words") or [], str)
        and isinstance(weights, dict)
        and all(_is_list(shape, int) for shape in weights.values())
    )


def _changes(stored: dict[str, Any], given: dict[str, Any]) -> list[str]:
    changes = []
    for name in {**stored, **given}:
        old, new = stored.get(name), given.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            changes += _changes(old, new)[:3]
        elif old != new:
            brief = len(f"{old}{new}") < 120
            changes.append(f"{name} was {old!r} and is now {new!r}" if brief else f"{name} differ")
    return changes


def untrained(folder: RunFolder) -> CPC:
    """The run's model with fresh weights."""
    stored = folder.record()["model"]
    if str(stored.get("class")) not in _MODELS:
        raise _only_the_user_can_build(folder)
    # Each size is at most some weight's length, unless the user replaced the part that has it.
    longest = max((size for shape in stored["weights"].values() for size in shape), default=0)
    for name in _SIZES:
        if (
            isinstance(size := (stored["arguments"] or {}).get(name), int | float)
            and size > longest
        ):
            raise ValueError(
                f"{folder.name}/run.json gives {name} as {size}, more than its weights allow. "
                "It is damaged, or the model has parts of your own: then build that model again "
                "and call jaxcpc.load(path, model)."
            )
    try:
        model = _MODELS[stored["class"]](**stored["arguments"], rngs=nnx.Rngs(0))
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{folder.name}/run.json is damaged: {error!s:.200}") from error
    built = describe(model)
    if any(built[part] != stored.get(part) for part in ("parts", "weights")):
        raise _only_the_user_can_build(folder)
    return model


def _only_the_user_can_build(folder: RunFolder) -> ValueError:
    return ValueError(
        f"{folder.name} holds a model with parts of your own, and a run stores no code. "
        "Build that model again and call jaxcpc.load(path, model)."
    )


def _computes_something_else(folder: RunFolder) -> ValueError:
    return ValueError(
        f"{folder.name} holds another model: with its weights, this one computes something else. "
        "Build it as it was trained, with the same activations, padding and skip."
    )


def load(path: str | os.PathLike, model: CPC | None = None) -> CPC:
    """The model of a run's newest checkpoint, as an NNX module. No code is loaded.

    A model with parts of your own must be built again and passed as `model`, which is filled in.
    It is refused if it computes something else than the model that was trained.
    """
    folder = RunFolder(path)
    stored = folder.record()["model"]
    if not checkpoints.saved_steps(folder.checkpoints):
        raise ValueError(f"{folder.name} has no checkpoint yet. Train it again to go on.")
    # Work on a copy, so that a model that is refused stays as it was.
    loaded = untrained(folder) if model is None else nnx.clone(model)
    _adopt(loaded, stored)
    if changes := _changes(stored, describe(loaded)):
        raise ValueError(f"{folder.name} holds another model: {'; '.join(changes)}.")
    fingerprint = checkpoints.restore_model(folder.checkpoints, loaded)
    if not identity.computes_the_same(loaded, fingerprint, training=False):
        raise (_only_the_user_can_build if model is None else _computes_something_else)(folder)
    if model is None:
        return loaded
    _adopt(model, stored)
    nnx.update(model, nnx.state(loaded))
    return model


def _adopt(model: CPC, stored: dict[str, Any]) -> None:
    words = (stored.get("arguments") or {}).get("words")
    if isinstance(model, TextCPC) and model.words is None and words:
        model._set_words(words)
