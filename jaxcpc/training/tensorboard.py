"""The rows of the log, for TensorBoard."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from jaxcpc.training.devices import is_first_host
from jaxcpc.training.files import local_path


def summary_writer() -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise ImportError(
            'TensorBoard logs need tensorboardX: pip install ".[tensorboard]" in a clone.'
        ) from error
    return SummaryWriter


@contextlib.contextmanager
def tensorboard_log(
    folder: str | os.PathLike | None, first_step: int
) -> Iterator[Callable[[list[dict[str, Any]]], None]]:
    """Gives `write(rows)`. What an interrupted run logged after its last checkpoint is hidden."""
    if folder is None or not is_first_host():
        yield lambda rows: None
        return

    def write(rows: list[dict[str, Any]]) -> None:
        for row in rows:
            for name in row.keys() - {"step", "split"}:
                if row[name] == row[name]:
                    writer.add_scalar(f"{name}/{row['split']}", row[name], row["step"])
        writer.flush()

    with summary_writer()(str(local_path(folder)), purge_step=first_step + 1) as writer:
        yield write
