"""Files with sound checksums and unsound content, as an editor or another program leaves them."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes.core import storage

FORMATS = Path(__file__).parents[2] / "formats"
JUNK = [None, -1, 10**9, "x", [], [10**9], {"array": 0}, {"array": 1}, {"dict": []}]


def members(kind):
    with zipfile.ZipFile(FORMATS / f"{kind}-1.jaxbayes") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def pack(path, content, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in content.items():
            archive.writestr(name, data)
    return path


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.parametrize("kind", ["bpmf", "fit", "lda", "mmsb", "nn"])
def test_an_edited_header_opens_or_is_refused_by_name(kind, tmp_path):
    content, generator, refusals = members(kind), np.random.default_rng(0), []
    for _ in range(25):
        header = json.loads(content["header.json"])
        choices = list(places(header["tree"]))
        node, key = choices[generator.integers(len(choices))]
        node[key] = JUNK[generator.integers(len(JUNK))]
        try:
            repr(jb.load(pack(tmp_path / "edited", content | {"header.json": json.dumps(header)})))
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > 5
    assert all(str(tmp_path) in message for message in refusals)


def test_a_repacked_file_opens_unless_an_arrays_header_is_broken(tmp_path):
    content = members("lda")
    assert jb.load(pack(tmp_path / "packed", content, zipfile.ZIP_DEFLATED)).top_words(1)
    for old, new, cause in [(b"{'d", b"{{d", "damaged"), (b"'shape': (", b"'shape':(9", "length")]:
        broken = content | {"0.npy": content["0.npy"].replace(old, new)}
        with pytest.raises(storage.DamagedFileError, match=cause):
            jb.load(pack(tmp_path / "broken", broken))


def test_ids_must_match_their_rows(tmp_path):
    tree = storage.read(FORMATS / "bpmf-1.jaxbayes", "bpmf", 1)[1]
    storage.write(tmp_path / "short", "bpmf", 1, tree | {"users": tree["users"][1:]})
    with pytest.raises(storage.DamagedFileError, match="ids of shape"):
        jb.load(tmp_path / "short")
