"""One way to open everything that jaxbayes saves."""

import importlib
from pathlib import Path
from typing import Any

from jaxbayes.core import storage

_READERS = {
    "fit": "jaxbayes.results.fit",
    "bpmf": "jaxbayes.models.bpmf",
    "lda": "jaxbayes.models.lda",
    "mmsb": "jaxbayes.models.mmsb",
    "nn": "jaxbayes.nn",
}


def load(path: storage.PathLike, **options: Any) -> Any:
    """Read what a `save` method wrote: a `Fit`, a model's fit or a network's posterior.

    No code in the file is run. `options` go to the reader of that kind: a `Fit` takes
    `like=init`, to put its draws back into containers of the user's own classes.
    """
    if Path(path).is_dir():
        raise IsADirectoryError(
            f"{path} is a folder. If it is a checkpoint, repeat the call that made it."
        )
    kind = storage.kind_of(path)
    if kind not in _READERS:
        raise ValueError(
            f'{path} holds a "{kind}", which load does not open. If it is part of a checkpoint, '
            "repeat the call that made it; otherwise upgrade jaxbayes."
        )
    return importlib.import_module(_READERS[kind]).load(path, **options)
