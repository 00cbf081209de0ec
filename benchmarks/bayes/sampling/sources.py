"""Find a posterior's data: in a folder that the user names, or by simulation."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bayes import posteriors
from benchmarks.bayes.posteriors import Posterior
from benchmarks.bayes.sampling import harder, hierarchies

POSTERIORDB_NAMES = {
    "eight_schools": "eight_schools-eight_schools_noncentered",
    "autoregression": "arK-arK",
    "diamonds": "diamonds-diamonds",
    "kid_scores": "kidiq-kidscore_interaction",
    "earnings": "earnings-earn_height",
    "mixture": "low_dim_gauss_mix-low_dim_gauss_mix",
    "garch": "garch-garch11",
    "gp_regression": "gp_pois_regr-gp_regr",
}
NAMES = (*posteriors.BUILDERS, *harder.BUILDERS, *hierarchies.BUILDERS)


def load(name: str, folder: Path | None, library: str = "jaxbayes") -> Posterior:
    """The posterior `name`. The harder targets are always simulated; the rest, with no folder.

    We get a hierarchy as a textbook writes it, and any other `library` gets it non-centred by hand.
    """
    if name in hierarchies.BUILDERS:
        return hierarchies.load(name, folder, centred=library == "jaxbayes")
    rng = np.random.default_rng(0)
    if name in harder.BUILDERS:
        return harder.BUILDERS[name](rng)
    if folder is None:
        from benchmarks.bayes.sampling.simulated import SIMULATORS

        return _build(name, SIMULATORS[name](rng))
    for place in folder, folder / "posteriors":
        if (place / f"{name}.json.gz").is_file():
            return posteriors.load(name, place)
    for place in folder, folder / "posterior_database":
        if (place / "reference_posteriors").is_dir():
            return _from_posteriordb(name, place)
    raise FileNotFoundError(
        f"{folder} is not a clone of posteriordb, and holds no {name}.json.gz, directly or under "
        "posteriors/. Name such a folder, or none to use simulated data."
    )


def _build(name: str, data: dict[str, Any]) -> Posterior:
    return posteriors.BUILDERS[name]({key: np.asarray(value, float) for key, value in data.items()})


def _from_posteriordb(name: str, database: Path) -> Posterior:
    full_name = POSTERIORDB_NAMES[name]
    data = _zipped_json(database / "data" / "data", full_name.partition("-")[0])
    chains = _zipped_json(database / "reference_posteriors" / "draws" / "draws", full_name)
    draws = {key: np.concatenate([chain[key] for chain in chains]) for key in chains[0]}
    reference = {key: {"mean": value.mean(), "sd": value.std()} for key, value in draws.items()}
    return _build(name, data)._replace(reference=reference)


def _zipped_json(folder: Path, stem: str) -> Any:
    path = folder / f"{stem}.json.zip"
    try:
        with zipfile.ZipFile(path) as archive:
            member = next(name for name in archive.namelist() if Path(name).name == f"{stem}.json")
            return json.loads(archive.read(member))
    except (zipfile.BadZipFile, StopIteration, ValueError) as error:
        raise ValueError(f"{path} is not a zipped {stem}.json. Fetch posteriordb again.") from error
