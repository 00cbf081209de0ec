"""A run's folder: what was trained (run.json), how it went (log.csv), and its checkpoints."""

import contextlib
import csv
import io
import json
import os
import warnings
from collections.abc import Iterator
from typing import Any

import filelock
from flax import nnx

from jaxcpc.data.source import DataWarning, Reading, printable
from jaxcpc.models.cpc import CPC
from jaxcpc.training import checkpoints, identity
from jaxcpc.training.devices import is_first_host, on_any_host
from jaxcpc.training.files import atomic, local_path

FORMAT, VERSION = "jaxcpc run", 2


class RunFolder:
    def __init__(self, path: str | os.PathLike) -> None:
        self.path = local_path(path).absolute()
        self.checkpoints, self.name = self.path / "checkpoints", printable(path)
        self.best = self.path / "best"

    def reading(self, encoding: str | None) -> Reading:
        """A run of version 1 goes on with its data prepared as they were."""
        if (self.path / "run.json").exists() and self.record()["version"] == 1:
            return Reading(encoding, version=1)
        return Reading(encoding)

    def preset(self) -> str | None:
        """That of the run which the folder holds, if it holds one."""
        if not (self.path / "run.json").exists():
            return None
        return str((self.record()["model"]["arguments"] or {}).get("preset", "small"))

    def is_finished(self, steps: Any) -> bool:
        return steps in checkpoints.saved_steps(self.checkpoints)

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
    def claimed(self, model: CPC, settings: dict[str, Any], *, exact: bool) -> Iterator[bool]:
        """Hold the folder for this run, which must be new to it or the one that it holds.

        It gives whether the data have the run's checksum. They must, if they are `exact`: that
        is, not made on demand and perhaps at random.
        """
        record = {"format": FORMAT, "version": VERSION, "settings": settings}
        record |= {"model": describe(model), "initial_weights": _weights(model, exact)}
        record = json.loads(json.dumps(record))
        if self.is_finished(settings["steps"]):
            # A finished run is only read, so its folder may be read-only.
            yield self._check_same(self.record(), record, model, exact)
            return
        self.path.mkdir(parents=True, exist_ok=True)
        with self._locked():
            stored, same_data = None, True
            if (self.path / "run.json").exists():
                stored = self.record()
                same_data = self._check_same(stored, record, model, exact)
                record = stored | {"settings": stored["settings"] | {"steps": settings["steps"]}}
            elif any(not path.name.startswith(".") for path in self.path.iterdir()):
                raise FileExistsError(f"{self.name} holds other files. Train in a new folder.")
            on_any_host(False)  # Every host has looked before the first one writes.
            if record != stored:
                self._write("run.json", json.dumps(record, indent=1))
            checkpoints.clear_unfinished(self.checkpoints)
            checkpoints.clear_unfinished(self.best)
            on_any_host(False)
            yield same_data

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

    def _check_same(
        self, stored: dict[str, Any], given: dict[str, Any], model: CPC, exact: bool
    ) -> bool:
        old, new = dict(stored["settings"]), given["settings"]
        steps = old.get("steps")
        if self.is_finished(steps) and steps < new["steps"]:
            old["steps"] = new["steps"]
        same_data = old.get("data") == new["data"]
        if not exact and str(old.get("data")).split()[:1] == new["data"].split()[:1]:
            old["data"] = new["data"]  # As many examples, or a stream again.
        if changes := differences(old, new) + differences(stored["model"], given["model"]):
            raise ValueError(
                f"{self.name} holds a run with other settings: {'; '.join(changes)}. Resume it "
                "with its own settings, or train in a new folder. A finished run takes more steps."
            )
        self._check_model(stored, given, model, exact)
        if not same_data:
            warnings.warn(
                f"{self.name} goes on with data whose first examples are not those it began with. "
                "That is right for data that are shuffled or augmented at random, or for an "
                "iterator that has moved on. For other data, train in a new folder.",
                DataWarning,
                stacklevel=5,
            )
        return same_data

    def _check_model(
        self, stored: dict[str, Any], given: dict[str, Any], model: CPC, exact: bool
    ) -> None:
        weights = given["initial_weights"]
        others = identity.other_weights(weights, stored.get("initial_weights", weights))
        if checkpoints.saved_steps(self.checkpoints):
            trained = nnx.clone(model)
            fingerprint = checkpoints.restore_model(self.checkpoints, trained)
            if not identity.computes_the_same(trained, fingerprint, training=True):
                raise computes_something_else(self)
            # `train` works in place, so a repeated call may bring the run's latest weights.
            if not identity.other_weights(weights, _weights(trained, exact)):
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


def describe(model: CPC) -> dict[str, Any]:
    parts = [type(part).__name__ for part in (model.encoder, model.context, model.predictor)]
    names = {"class": type(model).__name__, "parts": parts}
    return names | {"arguments": model.arguments(), "weights": checkpoints.shapes(model)}


def _weights(model: CPC, exact: bool) -> dict[str, list[float]]:
    """Scales that were taken from random data differ from call to call, so they do not count."""
    return identity.summarise(nnx.state(model, nnx.Not(nnx.RngState) if exact else nnx.Param))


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
        and _is_list(arguments.get("columns") or [], str)
        and isinstance(weights, dict)
        and all(_is_list(shape, int) for shape in weights.values())
    )


def differences(stored: dict[str, Any], given: dict[str, Any]) -> list[str]:
    changes = []
    for name in {**stored, **given}:
        old, new = stored.get(name), given.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            changes += differences(old, new)[:3]
        elif old != new:
            brief = len(f"{old}{new}") < 120
            changes.append(f"{name} was {old!r} and is now {new!r}" if brief else f"{name} differ")
    return changes


def computes_something_else(folder: RunFolder) -> ValueError:
    return ValueError(
        f"{folder.name} holds another model: with its weights, this one computes something else. "
        "Build it as it was trained, with the same activations, padding and skip."
    )
