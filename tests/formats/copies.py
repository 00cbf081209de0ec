"""Copies of the stored samples, which tests must never change."""

import io
import shutil
import zipfile
from pathlib import Path

import numpy as np

RELEASE = Path(__file__).parent / "0.1.0"


def checkpoint(name, folder):
    return shutil.copytree(RELEASE / "checkpoints" / name, folder)


def recorded(sample):
    """The arrays that the release returned when it wrote a sample, if it returned any."""
    file = RELEASE / f"{sample}.npz"
    if not file.exists():
        return {}
    with np.load(file) as arrays:
        return dict(arrays)


def rewrite(folder, change):
    """Replace each array of a version 1 checkpoint with `change(number, array)`.

    A run that started again could end just as a resumed one does. But it would not notice this.
    """
    for file in folder.glob("*.jb"):
        with zipfile.ZipFile(file) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("header.json", members.pop("header.json"))
            for name, content in members.items():
                with archive.open(name, "w") as member:
                    np.save(member, change(int(Path(name).stem), np.load(io.BytesIO(content))))
    return folder


def reverse_chains(folder):
    """The same states and draws, with the chains in the opposite order."""
    return rewrite(folder, lambda _, array: array[::-1])
