import errno
import gc
import json
import os
import shutil
import signal
from pathlib import Path

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxcpc
from jaxcpc.training import checkpoints
from jaxcpc.training.folder import RunFolder, describe
from jaxcpc.training.loading import untrained

STORED = Path(__file__).parents[2] / "formats" / "cpc_run_v1"
_generator = np.random.default_rng(0)
_angles = np.arange(24) * _generator.uniform(0.1, 1, (60, 1)) + _generator.uniform(0, 7, (60, 1))
CIRCLES = 100 + 30 * np.stack([np.sin(_angles), np.cos(_angles)], -1)
pytestmark = [pytest.mark.long, pytest.mark.usefixtures("quick_compiles")]


def fresh(width=8):
    return jaxcpc.SequenceCPC(2, width=width, steps=2, rngs=nnx.Rngs(0))


def train(model=None, data=CIRCLES, seed=0, **options):
    defaults = {"steps": 60, "batch_size": 6, "learning_rate": 0.02, "devices": jax.devices()[:1]}
    return jaxcpc.train(jax.random.key(seed), model or fresh(), data, **defaults | options)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "a [b]run é"
    return folder, train(checkpoint=folder, checkpoint_every=25)


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


def test_training_learns_and_logs_each_step_ahead_for_both_splits(finished):
    folder, run = finished
    log = pd.read_csv(folder / "log.csv")
    pd.testing.assert_frame_equal(log, pd.DataFrame(run.history))
    assert list(log)[5:] == ["loss_3", "loss_4", "accuracy_3", "accuracy_4"]
    assert (log.groupby("split").bound.last() > 0.5).tolist() == [True, True]
    assert run.problems == []
    np.testing.assert_allclose(run.model.mean[...], CIRCLES.mean((0, 1)), rtol=1e-6)
    assert len(run.plot().axes[0].lines) == 3


def test_a_run_loads_in_one_line(finished):
    chex.assert_trees_all_equal(nnx.state(jaxcpc.load(finished[0])), nnx.state(finished[1].model))


@pytest.fixture
def keyboard():
    """A shell starts background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("keyboard")
def test_ctrl_c_and_a_full_disk_lose_nothing_and_resume_exactly(finished, tmp_path, monkeypatch):
    write_log = RunFolder.write_log

    def interrupt(folder, rows):
        write_log(folder, rows)
        if rows[-1]["step"] == 10:
            os.kill(os.getpid(), signal.SIGINT)
        if rows[-1]["step"] == 20:
            monkeypatch.setattr(checkpoints, "_checkpointer", fill_up)

    def fill_up():
        (tmp_path / "checkpoints" / "25.new.orbax-checkpoint-tmp").mkdir()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(RunFolder, "write_log", interrupt)
    model = fresh()
    with pytest.raises(KeyboardInterrupt):
        train(model, checkpoint=tmp_path, checkpoint_every=25)
    chex.assert_trees_all_equal(nnx.state(model), nnx.state(jaxcpc.load(tmp_path)))
    assert os.listdir(tmp_path / "checkpoints") == ["10"]
    with pytest.raises(OSError, match=r"No space left.*Earlier checkpoints are intact"):
        train(checkpoint=tmp_path, checkpoint_every=25)
    assert os.listdir(tmp_path / "checkpoints") == ["10"]
    monkeypatch.undo()
    run = train(checkpoint=tmp_path, checkpoint_every=25)
    chex.assert_trees_all_equal(nnx.state(run.model), nnx.state(finished[1].model))
    steps = [row["step"] for row in run.history if row["split"] == "train"]
    assert steps == [10, 20, 25, 30, 40, 50, 60]


def test_training_a_finished_run_again_changes_nothing(finished, copy):
    assert train(checkpoint=copy).history == finished[1].history
    assert checkpoints.saved_steps(copy / "checkpoints") == [50, 60]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rate": 0.01}, "learning_rate was 0.02 and is now 0.01"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"data": CIRCLES[::-1]}, "data was '60 examples"),
        ({"model": fresh(width=4)}, "width was 8 and is now 4"),
    ],
)
def test_other_settings_on_resume_are_refused_by_name(finished, change, message):
    with pytest.raises(ValueError, match=message):
        train(checkpoint=finished[0], **change)


def test_a_folder_in_use_or_of_other_files_is_refused(finished, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(FileExistsError, match="holds other files"):
        train(checkpoint=tmp_path)
    with RunFolder(finished[0])._locked(), pytest.raises(FileExistsError, match="Another process"):
        train(checkpoint=finished[0], steps=70)


@pytest.mark.parametrize("option", ["checkpoint", "tensorboard"])
@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run")])
def test_a_bucket_is_not_taken_for_a_local_folder(tmp_path, monkeypatch, option, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        train(**{option: url})
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("four_devices")
def test_the_default_device_is_obeyed():
    with jax.default_device(chosen := jax.devices()[2]):
        run = train(devices=None)
    assert all(leaf.devices() == {chosen} for leaf in jax.tree.leaves(nnx.state(run.model)))


@pytest.mark.usefixtures("four_devices")
def test_a_batch_that_four_devices_cannot_share_evenly_trains_the_same(finished):
    run = train(devices=None)
    losses = [[row["loss"] for row in each.history[:4]] for each in (run, finished[1])]
    np.testing.assert_allclose(*losses, rtol=1e-3)


def test_a_users_own_parts_train_save_and_load(tmp_path):
    def build():
        rngs = nnx.Rngs(0)
        encoder = nnx.Sequential(
            nnx.Linear(2, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        )
        predictor = jaxcpc.Predictor(8, 8, steps=1, rngs=rngs)
        return jaxcpc.CPC(encoder, nnx.Linear(8, 8, rngs=rngs), predictor)

    ragged = [circle[: 10 + n % 9] for n, circle in enumerate(CIRCLES)]
    model = build()
    with pytest.warns(jaxcpc.TrainingWarning, match="A context sees"):
        train(model, ragged, validation=None, checkpoint=tmp_path, devices=jax.devices()[:2])
    assert model.encoder.layers[2].rngs.count[...] == 60
    assert abs(model.encoder.layers[1].mean[...]).max() > 1
    with pytest.raises(ValueError, match=r"jaxcpc.load\(path, model\)"):
        jaxcpc.load(tmp_path)
    features = [jaxcpc.embed(m, CIRCLES).features for m in (model, jaxcpc.load(tmp_path, build()))]
    np.testing.assert_array_equal(*features)


@pytest.mark.parametrize(
    ("preset", "data", "steps"),
    [
        ("base", np.ones((3, 64)), 1000),
        ("base", np.ones((400, 64)), 2000),  # 30 epochs of 50 batches
        ("base", np.ones((1, 99_999)), 3000),
        ("base", iter([np.ones((3, 64))]), 3000),
        ("small", np.ones((1, 99_999)), 1000),
    ],
)
def test_a_small_data_set_gets_fewer_steps(preset, data, steps, monkeypatch):
    def stop(*arguments):
        raise InterruptedError(arguments[-1].steps)

    monkeypatch.setattr("jaxcpc.training.train.split_batches", stop)
    model = jaxcpc.SequenceCPC(1, preset, stride=1, width=2, rngs=nnx.Rngs(0))
    monkeypatch.setattr(type(model), "_is_fresh", lambda _: False)
    with pytest.raises(InterruptedError, match=f"^{steps}$"):
        jaxcpc.train(jax.random.key(0), model, data)


def test_a_loss_stuck_at_log_n_is_reported():
    with (
        pytest.warns(jaxcpc.TrainingWarning, match=r"stuck at chance.*log N = 4\.970"),
        pytest.warns(jaxcpc.DataWarning, match="blank"),
    ):
        run = train(data=np.zeros((8, 24, 2)), steps=10)
    assert len(run.problems) == 1


def test_nan_is_reported_and_never_saved(tmp_path):
    model = fresh()
    with pytest.raises(FloatingPointError, match="NaN or infinite at step"):
        train(model, learning_rate=1e30, validation=None, checkpoint=tmp_path)
    chex.assert_tree_all_finite(nnx.state(model))
    with pytest.raises(ValueError, match="no checkpoint yet"):
        jaxcpc.load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be a whole number"),
        ({"learning_rate": np.nan}, "learning_rate must be a positive"),
        ({"validation": 1}, "validation must be a share"),
        ({"negatives": "same_group"}, "go together"),
        ({"negatives": "same_group", "groups": [1, 2]}, "each of 60 examples"),
        ({"negatives": "other_examples", "batch_size": 1}, "two examples"),
        ({"data": CIRCLES[0]}, r"pass data\[None\]"),
        ({"data": CIRCLES[:, :3]}, "3 latent"),
        ({"data": []}, "no examples"),
        ({"data": [CIRCLES[0], CIRCLES[1] * np.nan]}, "Example 1 holds NaN"),
    ],
)
def test_bad_input_is_refused_before_a_folder_is_made(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(checkpoint=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_checkpoints_use_none_of_orbaxs_deprecated_calls(tmp_path):
    params, buffers = nnx.state(fresh(), nnx.Param, ...)
    state, events = jaxcpc.TrainState(params, buffers, (), np.zeros(2, np.uint32), np.int32(3)), []

    def listen(event, **_):  # Orbax counts such calls, and gives no warning.
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        checkpoints.save(tmp_path, state)
        assert checkpoints.restore(tmp_path, state).step == 3
    finally:
        jax.monitoring.unregister_event_listener(listen)
    assert any("orbax" in event for event in events)
    assert not [event for event in events if event.endswith("legacy_args")]


def test_the_stored_version_1_run_opens():
    features = jaxcpc.embed(jaxcpc.load(STORED), CIRCLES[:1]).features
    np.testing.assert_allclose(features[0, :3], [-0.19744, -0.02069, -0.14454], atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:100], "run.json is damaged"),
        (lambda text: text.replace('"width": ', '"width": 99999'), "more than its weights allow"),
        (lambda text: text.replace('"stride": ', '"stride": -'), "run.json is damaged"),
        (lambda text: text.replace('"arguments"', '"other"'), "run.json is damaged"),
        (lambda text: "[1]", "not written by jaxcpc"),
        (lambda text: json.dumps(json.loads(text) | {"version": 3}), "version 3.*Upgrade"),
    ],
)
def test_a_cut_foreign_or_newer_record_is_refused(copy, change, message):
    (copy / "run.json").write_text(change((copy / "run.json").read_text()))
    with pytest.raises(ValueError, match=message):
        jaxcpc.load(copy)


def test_a_record_with_random_edits_is_refused_or_builds_the_same_model(tmp_path):
    generator, text = np.random.default_rng(0), (STORED / "run.json").read_text()
    model = json.loads(text)["model"]

    def build(record):
        (tmp_path / "run.json").write_text(record)
        return describe(untrained(RunFolder(tmp_path)))

    assert build(text) == model
    built = refused = 0
    for place in generator.integers(text.index('"model"'), text.index('"weights"') + 80, size=60):
        edit = generator.choice(["", "0", "99999", "-", "[", '"', ".5", "null"])
        try:
            rebuilt = build(text[:place] + edit + text[place + 1 :])
        except ValueError as error:
            assert tmp_path.name in str(error)  # Our own refusal, which names the run.
            refused += 1
        else:
            assert rebuilt == model
            built += 1
    assert built and refused


def test_a_cut_checkpoint_is_refused_and_the_one_before_it_works(copy):
    file = copy / "checkpoints" / "60" / "model.context.recurrent" / "c" / "0" / "0"
    file.write_bytes(file.read_bytes()[:50])
    with pytest.raises(ValueError, match=r"60 is damaged.*Move it away"):
        jaxcpc.load(copy)
    shutil.rmtree(copy / "checkpoints" / "60")
    assert isinstance(jaxcpc.load(copy), jaxcpc.SequenceCPC)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxcpc.TrainingWarning")
def test_many_calls_keep_no_arrays_or_programs():
    def live():
        gc.collect()
        return len(jax.live_arrays()), len(jax.devices()[0].client.live_executables())

    counts = []
    for call in range(12):
        data = CIRCLES + call
        jaxcpc.embed(train(data=data, steps=2, validation=None).model, data)
        counts.append(live())
    assert counts[-1] == counts[3]
