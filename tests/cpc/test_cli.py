import subprocess
import sys
import tarfile

import jax
import numpy as np
import pytest
import soundfile
from PIL import Image
from typer.testing import CliRunner

import jaxcpc
from jaxcpc.cli import app

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("quick_compiles")]


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    devices = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: devices)


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def write_audio(path, kind, generator):
    rate = generator.choice([8000, 8000, 11_025])
    wave = np.sin(np.arange(generator.integers(900, 1500)) * (2000 + 9000 * kind) / rate)
    soundfile.write(path.with_suffix(".FLAC"), np.tile(wave[:, None] / 2, 1 + kind), rate)


def write_image(path, kind, generator):
    ramp = np.indices(generator.integers(20, 30, 2))[kind] * 8
    Image.fromarray(ramp.astype(np.uint8)).save(path.with_suffix(".png"))


def write_text(path, kind, generator):
    words = [["sea", "ship", "sail"], ["tea", "cake", "cup"]][kind]
    path.with_suffix(".txt").write_text("\n".join(map(" ".join, generator.choice(words, (7, 4)))))


def write_sequence(path, kind, generator):
    time = np.arange(generator.integers(20, 30))
    wave = np.sin(time * (0.3 + 2 * kind) + generator.random())
    rows = [f"{t / 50},ok,{'' if t == 7 else x}" for t, x in zip(time, wave, strict=True)]
    path.with_suffix(".csv").write_text("\n".join(["time,state,x", *rows]))


@pytest.mark.parametrize(
    ("kind", "write", "ending"),
    [
        pytest.param("audio", write_audio, "wav", marks=pytest.mark.slow),
        pytest.param("image", write_image, "jpg", marks=pytest.mark.slow),
        pytest.param("text", write_text, "txt", marks=pytest.mark.slow),
        ("sequence", write_sequence, "npy"),
    ],
)
def test_train_embed_and_probe(tmp_path, kind, write, ending):
    data, folder, generator = tmp_path / "data", tmp_path / "run", np.random.default_rng(0)
    for index in range(12):
        (group := data / ["[red]=a", "b é"][index % 2]).mkdir(parents=True, exist_ok=True)
        write(group / f"file {index}", index % 2, generator)
    names = sorted(path.relative_to(data).as_posix() for path in data.glob("*/*"))
    (data / f"[bold]bad.{ending}").write_bytes(b"\0" * 99)
    negatives = "same-group" if kind in ("text", "sequence") else "batch"

    output = run("train", kind, data, "--out", folder, "--steps", 3, "--negatives", negatives)
    assert f"[bold]bad.{ending}: " in output
    assert "1 unreadable file(s) left out" in output
    assert (folder / "curves.png").exists()

    run("embed", folder, data, "--out", tmp_path / "new" / "all.npz")
    stored = dict(np.load(tmp_path / "new" / "all.npz"))
    assert stored["names"].tolist() == names
    assert stored["damaged"].tolist() == [f"[bold]bad.{ending}"]
    alone = jaxcpc.embed(jaxcpc.load(folder), data / names[3]).features
    np.testing.assert_allclose(alone[0], stored["features"][3], atol=1e-6)

    if kind == "sequence":
        run("embed", folder, data, "--out", tmp_path / "frames.npz", "--frames")
        stored = dict(np.load(tmp_path / "frames.npz"))
        rows = [len((data / name).read_text().splitlines()) - 1 for name in names]
        assert np.diff(stored["starts"]).tolist() == rows
        frames = np.split(stored["frames"], stored["starts"][1:-1])[3]
        present = np.delete(frames, 7, axis=0)  # The pooled features leave out a missing row.
        np.testing.assert_allclose(present.mean(0), alone[0, :128], atol=1e-5)

    table = tmp_path / "labels.csv"
    rows = (f"{name};{name[0]};{'test' if n % 3 else 'train'}" for n, name in enumerate(names))
    table.write_text("file;label;split\n" + "\n".join(rows), "utf-8-sig")
    output = run("probe", folder, data, "--labels", table, "--plot", tmp_path / "plot.svg")
    assert "\ntrained          100.0%" in output
    assert "commonest class   50.0%" in output


@pytest.mark.slow
def test_every_command_takes_an_encoding(tmp_path):
    data, folder, table = tmp_path / "data", tmp_path / "run", tmp_path / "labels.csv"
    data.mkdir()
    kinds = ["море", "кот"] * 5
    for index, kind in enumerate(kinds):
        (data / f"{index}.txt").write_text(f"{kind} спит\n" * 5, "cp1251")
    table.write_text("".join(f"{n}.txt,{kind}\n" for n, kind in enumerate(kinds)), "cp1251")
    train = "train", "text", data, "--out", folder, "--steps", 1, "--validation", data
    commands = [
        (*train, "--negatives", "same-group", "--groups", table),
        ("embed", folder, data, "--out", tmp_path / "a.npz"),
        ("probe", folder, data, "--labels", table),
    ]
    for command in commands:
        assert "Windows-1252" not in run(*command, "--encoding", "cp1251")
    assert jaxcpc.load(folder).words == ["спит", "кот", "море"]
    assert "read as Windows-1252" in run(*commands[1])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train audio {0}/typo --out {0}/run", "typo does not exist"),
        ("train audio {0} --out {0}/run --preset v2", "no audio preset 'v2'"),
        ("train text {0} --out {0}/run --negatives all", "negatives must be one of"),
        ("train text {0} --out {0}/run --encoding latin99", "not a text encoding"),
        ("train text {0} --out {0}/run --stride 2", "--stride does not apply to text"),
        ("export {0} --out {0}/model", "is not a jaxcpc run"),
        ("embed {0} {0} --out {0}/a.npz", "is not a jaxcpc run"),
        ("embed {0} {0} --out {0}/labels.csv", "ending in .npz"),
        ("embed {0} {0} --out {0}/a/a.npz --frames --plot {0}/a.png", "Leave out --frames"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing_behind(tmp_path, command, message):
    output = run(*(word.format(tmp_path) for word in command.split()), status=1)
    assert output.startswith("Error: ")
    assert message in output
    assert not list(tmp_path.iterdir())


def test_help_loads_neither_jax_nor_numpy():
    code = "import sys, jaxcpc.cli; jaxcpc.cli.app(['--help'], standalone_mode=False); "
    code += "assert not {'jax', 'numpy'} & set(sys.modules)"
    assert b"probe" in subprocess.check_output([sys.executable, "-c", code])


def test_every_public_name_resolves():
    assert [getattr(jaxcpc, name).__name__ for name in jaxcpc.__all__] == jaxcpc.__all__
    with pytest.raises(AttributeError, match="no attribute 'fit'"):
        _ = jaxcpc.fit


@pytest.mark.slow
def test_spoken_digits_are_learned_from_five_labels_each(shared, tmp_path):
    with tarfile.open(shared / "fsdd" / "fsdd.tar") as archive:
        for member in archive:
            part = "test" if int(member.name[:-5].split("_")[2]) < 5 else "train"
            archive.extract(member, tmp_path / part, filter="data")
    run("train", "audio", tmp_path / "train", "--out", tmp_path / "run")
    model = jaxcpc.load(tmp_path / "run")
    train, test = (jaxcpc.embed(model, tmp_path / part) for part in ("train", "test"))
    labels, truth = (np.array([name[0] for name in part.names]) for part in (train, test))
    assert jaxcpc.probe(train.features, labels, test.features, truth).accuracy >= 0.96
    few = [slice(start, None, 54) for start in range(0, 54, 6)]
    scores = [
        jaxcpc.probe(train.features[s], labels[s], test.features, truth).accuracy for s in few
    ]
    assert np.mean(scores) >= 0.8
