"""A run's checkpoint: a folder of draws, written once each, and the two latest states.

Files are written atomically and draws before the state that counts them, so after a kill or a full
disk the folder holds a state whose draws are all there. If a file is damaged later, the run goes
back to the newest state that is whole, and recomputes the rest.
"""

import contextlib
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxbayes.core import storage
from jaxbayes.results import problems
from jaxbayes.run import identity

_VERSION, _DRAWS_VERSION = 3, 1
_OURS = re.compile(r"(state-\d+|draws-\d+-\d+)\.jb|\..*")


def settings_of(path: storage.PathLike) -> dict[str, Any]:
    """What the run in a folder was started with. Empty if no state there can be read."""
    for file in Path(path).expanduser().glob("state-*.jb"):
        with contextlib.suppress(storage.DamagedFileError, FileNotFoundError):
            return storage.read(file, "checkpoint state", _VERSION)[1]["settings"]
    return {}


class Checkpoint:
    """Saves and restores plain trees. As a context, it lets go of the folder at the end."""

    def __init__(
        self,
        path: storage.PathLike,
        settings: dict[str, Any],
        state: Callable[[], Any],
        writes: bool,
    ) -> None:
        """`state()` is what a save holds. Of the hosts that share a run, one `writes`."""
        from filelock import FileLock

        self._folder, self._settings = storage.local_path(path), settings
        self._state, self._writes = state, writes
        remedy = "Repeat the original call, or name a new checkpoint folder."
        self.subject = f"The checkpoint {self._folder}", remedy
        self._pieces: list[list[int]] = []
        self._last: Path | None = None
        self._began = self._due = time.monotonic()
        folder = self._folder
        if folder.is_file() or (
            folder.is_dir() and not all(_OURS.fullmatch(file.name) for file in folder.iterdir())
        ):
            raise ValueError(
                f"{folder} exists and is not a checkpoint. Name a new or an empty folder."
            )
        self._found, self._lock = self._states(), FileLock(folder / ".lock", blocking=False)

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def claim(self) -> None:
        """Become the folder's only writer. A finished run never does, so it may be read-only."""
        if not self._writes or self._lock.is_locked:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(TimeoutError):
            self._lock.acquire()
        if not self._lock.is_locked or self._states() != self._found:
            raise RuntimeError(
                f"The checkpoint {self._folder} is in use by another run. Wait for that to end, "
                "or name another folder. Nothing was changed."
            )

    def _states(self) -> list[Path]:
        return sorted(self._folder.glob("state-*.jb"), key=lambda file: -int(file.stem[6:]))

    def _piece(self, first: int, end: int) -> Path:
        return self._folder / f"draws-{first:09d}-{end:09d}.jb"

    def restore(self, take_draws: Callable[[int, int, Any], None]) -> Any:
        """The newest whole state, or None for a new run. Its draws go to `take_draws`."""
        damage: list[Exception] = []
        for file in self._found:
            try:
                saved = storage.read(file, "checkpoint state", _VERSION)[1]
                identity.require_same(saved["settings"], self._settings, *self.subject)
                for first, end in saved["pieces"]:
                    piece = storage.read(
                        self._piece(first, end), "checkpoint draws", _DRAWS_VERSION
                    )[1]
                    take_draws(first, end, piece)
            except (storage.DamagedFileError, FileNotFoundError) as error:
                damage.append(error)
                continue
            if damage:
                problems.warn([f"{damage[0]} Resuming from the save before, with the same result."])
            self._pieces, self._last = saved["pieces"], file
            return saved["state"]
        if damage:
            raise storage.DamagedFileError(
                f"The checkpoint cannot resume: {damage[0]} Nothing was changed. To start again, "
                "name a new checkpoint folder."
            )
        return None

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due

    def save(self, step: int, rows: int, draws: Callable[[int, int], Any]) -> None:
        """Store the state at `step`, and those of the first `rows` draws not yet stored."""
        started, pieces, state = time.monotonic(), self._pieces, self._state()
        if not self._writes:
            return
        pieces = pieces if rows else []  # Warm-up may have been reopened.
        if (first := pieces[-1][1] if pieces else 0) < rows:
            storage.write(
                self._piece(first, rows), "checkpoint draws", _DRAWS_VERSION, draws(first, rows)
            )
            pieces = [*pieces, [first, rows]]
        file = self._folder / f"state-{step:012d}.jb"
        saved = {"settings": identity.stored(self._settings), "pieces": pieces, "state": state}
        storage.write(file, "checkpoint state", _VERSION, saved)
        if file != self._last:
            used = {file, self._last, *(self._piece(*piece) for piece in pieces + self._pieces)}
            for old in [*self._folder.glob("*.jb"), *self._folder.glob(".*.partial")]:
                if old not in used:
                    old.unlink(missing_ok=True)
        self._pieces, self._last, now = pieces, file, time.monotonic()
        # Saving takes at most a twentieth of the time, and a kill loses at most a minute or so.
        self._due = now + max(20 * (now - started), min(60.0, 0.2 + (now - self._began) / 20))
