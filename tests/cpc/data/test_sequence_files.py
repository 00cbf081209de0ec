import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxcpc
from jaxcpc.data import statistics
from jaxcpc.data.source import Reading
from jaxcpc.training.inputs import model_for_files, open_data

VALUES = np.random.default_rng(0).normal(size=(12, 2)).round(2).astype(np.float32)
VALUES[4, 1] = np.nan
FRAME = pd.DataFrame(VALUES, columns=["x", "Größe"])
TIMES = pd.date_range("2024-03-01", periods=12, freq="20ms")
FULL = FRAME.assign(time=TIMES, note="a, b", label=np.arange(12) // 6)[
    ["time", "x", "note", "Größe", "label"]
]
CLEAN = FRAME.to_csv(index=False)


def read(folder, text, reading=None, **options):
    (folder / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    model, source = model_for_files(
        "sequence",
        folder,
        "small" if options.pop("small", 0) else None,
        0,
        reading or Reading(),
        **options,
    )
    source.warn_of_damage()
    return model.columns, source.read(0, 0, 99)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        FULL.to_csv(index=False),
        FRAME.to_csv(),
        FRAME.to_csv(index_label=False, na_rep="NA"),
        FULL.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n").encode("utf-8-sig"),
        FULL.to_csv(index=False, sep="\t").encode("utf-16"),
        FRAME.to_csv(index=False, sep=" ", na_rep="nan").replace(" ", "   "),
        FRAME.set_axis(1.7e9 + np.arange(12) / 50).to_csv(index_label="Zeit"),
        "Logger 7, firmware 2.1, 50 Hz, run 3\n\n" + CLEAN.replace("\n", "\nm/s,cm\n", 1),
        "sep=,\nBench,\n" + CLEAN + ",\n,\n",
        "# " + CLEAN + "# end\n",
        CLEAN.replace("\n", ",\n"),
        FRAME.assign(date=[*range(20231226, 20231232), *range(20240101, 20240107)]).to_csv(
            index=False
        ),
        FRAME.set_axis(np.arange(12) // 2).to_csv(index_label=False),
        FRAME.assign(is_anomaly=np.arange(12) % 2).to_csv(index=False),
        FRAME.set_axis(["#ff00aa"] * 12).to_csv(index_label="colour"),
    ],
    ids=range(16),
)
def test_a_table_as_people_save_it_gives_its_signals(tmp_path, text):
    columns, values = read(tmp_path, text)
    assert columns == ("x", "Größe")
    np.testing.assert_array_equal(values, VALUES)


@pytest.mark.parametrize("top", ["", "0,1\n", "Bench test,\n,\n"])
def test_a_table_without_names_loses_and_gains_no_row(tmp_path, top):
    columns, values = read(tmp_path, top + FRAME.to_csv(index=False, header=False))
    assert columns == (("0", "1") if top == "0,1\n" else ("1", "2"))
    np.testing.assert_array_equal(values, VALUES)


@pytest.mark.parametrize("dtype", [">f8", "<f2", ">i2", "u1"])
@pytest.mark.parametrize("order", "CF")
def test_an_array_of_any_type_and_order_gives_its_values(tmp_path, dtype, order):
    counts = np.random.default_rng(0).integers(200, size=(12, 3))
    np.save(tmp_path / "a.npy", counts.astype(dtype, order))
    _, source = model_for_files("sequence", tmp_path, None, 0)
    np.testing.assert_array_equal(source.read(0, 0, 99), counts)


def test_a_row_without_values_keeps_its_place_in_time(tmp_path):
    _, values = read(tmp_path, "x,y\n1.5,2\n,\n3,4\n")
    np.testing.assert_array_equal(values, [[1.5, 2], [np.nan, np.nan], [3, 4]])


def test_columns_can_be_named_or_ignored_and_an_encoding_given(tmp_path):
    text = FULL.rename(columns={"x": "Ток", "Größe": "y"}).to_csv(index=False).encode("cp1251")
    assert read(tmp_path, text, Reading("cp1251"), ignore=["y"])[0] == ("Ток",)
    _, values = read(tmp_path, text, Reading("cp1251"), columns=["label", "Ток"])
    np.testing.assert_array_equal(values, FULL[["label", "x"]])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,y\n1,2\n3,oops\n5,6\n7,8\n", {}, "'oops' in line 3, column 'y'"),
        ("x,y\nabout 1,2\n3,4\n5,6\n7,8\n", {}, "'about 1' in line 2"),
        ("about 1,2\n3,4\n5,6\n7,8\n", {}, "'about 1' in line 1"),
        ("inf,2\n3,4\n5,6\n", {}, "'1' holds infinity"),
        ("x,y\n1,2\n3,4,5\n5,6\n", {}, "line 3 has 3 cells"),
        ("x;y\n1,200;2\n950;4\n", {}, "'1,200' in line 2.*thousands"),
        ("x,y\n1.5,2 kg\n3,4 kg\n", {}, "'2 kg' in line 2"),
        ("x,y\n1,inf\n3,4\n", {}, "'y' holds infinity"),
        ("x,x\n1.5,2\n3,4\n", {}, "two of its columns"),
        ("time,note\n1,a\n2,b\n", {}, "No column is a signal"),
        ("just words\n", {}, "no column of plain numbers"),
        (CLEAN, {"columns": ["z"]}, "No file has a column 'z'"),
        (CLEAN, {"small": True}, "'Größe' has missing values"),
    ],
)
def test_a_doubtful_table_is_refused_by_line_or_column(tmp_path, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text, **options)


@pytest.mark.parametrize(("last", "message"), [(0, "goes backwards"), (99, "jumps")])
def test_broken_time_is_reported(tmp_path, last, message):
    with pytest.warns(jaxcpc.DataWarning, match=f"(?s){message}.*a.csv: 'time' after 11 rows"):
        read(tmp_path, FRAME.assign(time=[*range(11), last]).to_csv(index=False))


def test_a_row_of_totals_is_reported(tmp_path):
    with pytest.warns(jaxcpc.DataWarning, match="'Total' in line 14"):
        read(tmp_path, FULL.to_csv(index=False) + "Total,1,,2,\n")


def test_the_title_that_pandas_gives_a_series_is_no_reading(tmp_path):
    counts = [269, 321, 585, 871, 475, 21, 928, 43, 950]
    assert read(tmp_path, pd.Series(counts).to_csv())[1].ravel().tolist() == counts


def test_titles_may_be_numbers(tmp_path):
    assert read(tmp_path, "time,400,410\n0,1.5,2\n1,3,4\n")[0] == ("400", "410")


def test_files_and_frames_are_matched_by_title_and_strays_are_named(tmp_path):
    FULL.to_csv(tmp_path / "a.csv", index=False)
    FULL.iloc[:, ::-1].to_csv(tmp_path / "b.csv.gz", index=False)
    np.save(tmp_path / "c.npy", VALUES)
    np.save(tmp_path / "d.npy", np.array([{}]), allow_pickle=True)
    np.save(tmp_path / "e.npy", np.ones((2, 900)))
    (tmp_path / "labels.csv").write_text("file,grade\na.csv,1\nb.csv.gz,2\n")
    model = jaxcpc.SequenceCPC(2, "base", width=2, rngs=nnx.Rngs(0))
    with pytest.warns(jaxcpc.DataWarning, match="3 files were unreadable"):
        files = open_data(model, tmp_path, adapt=True)
    assert model.columns == ("x", "Größe")
    assert "transpose" in files.damaged["e.npy"]
    np.testing.assert_allclose(model.mean[...], np.nanmean(VALUES, 0), rtol=1e-5)
    frames = open_data(model, [FULL.iloc[:, ::-1], FRAME.astype("Float32"), FRAME.astype(object)])
    for source in (files, frames):
        for index in range(3):
            np.testing.assert_array_equal(source.read(index, 2, 99), VALUES[2:])
    np.testing.assert_array_equal(open_data(model, FULL).read(0, 0, 99), VALUES)
    with pytest.raises(ValueError, match="frame 0 cannot be used: it has no column 'x'"):
        open_data(model, FULL.drop(columns="x"))


def test_a_frame_with_an_example_a_row_is_still_an_array_to_the_small_preset():
    model = jaxcpc.SequenceCPC(1, width=2, rngs=nnx.Rngs(0))
    assert open_data(model, pd.DataFrame(np.ones((3, 7)))).sizes.tolist() == [7, 7, 7]


@pytest.mark.parametrize(("period", "stride"), [(10, 2), (24, 4), (80, 16)])
def test_the_stride_follows_the_signals_time_scale(period, stride):
    """A sine's variogram is halfway up after a quarter of its period, with or without noise."""
    noise = np.random.default_rng(0).normal(0, 0.3, (8, 600))
    waves = np.sin(2 * np.pi * np.arange(600) / period) + noise
    model = jaxcpc.SequenceCPC(1, "base", width=2, rngs=nnx.Rngs(0))
    sample = statistics.sample(open_data(model, waves, adapt=True))
    assert statistics.time_scale(sample) == pytest.approx(period / 4, rel=0.1, abs=1)
    assert model.encoder.stride == model.arguments()["stride"] == stride
