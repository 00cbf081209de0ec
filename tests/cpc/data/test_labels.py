import contextlib
import csv
import gzip
import io
import time
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcpc.data.labels import read_labels
from jaxcpc.data.source import DataWarning

NAMES = ["0.wav", "1.wav", "cats/é, a.wav", "cats/x.wav", "dogs/x.wav"]


def read(tmp_path, text, **options):
    (tmp_path / "labels.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_labels(tmp_path / "labels.csv", NAMES, **options)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    labels=st.lists(
        st.sampled_from(["0", "1", "a b", "=ß", 'x;"y', "[/b],"]), min_size=5, max_size=5
    ),
    separator=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    top=st.sampled_from([[], [["File", "Label"]], [["My table"], ["", ""], ["clip", "animal"]]]),
    spelling=st.sampled_from([str, str.upper, "C:\\data\\{}".format, "./{}".format]),
    swapped=st.booleans(),
)
def test_a_table_however_saved_gives_its_labels(
    tmp_path_factory, labels, separator, encoding, top, spelling, swapped
):
    rows = [
        *top,
        *reversed([[spelling(n), x] for n, x in zip(NAMES, labels, strict=True)]),
        ["", ""],
    ]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(row[:: -1 if swapped else 1] for row in rows)
    warning = pytest.warns(DataWarning, match="read as Windows-1252")
    with warning if encoding == "cp1252" else contextlib.nullcontext():
        table = read(tmp_path_factory.mktemp("labels"), text.getvalue().encode(encoding))
    assert table == ([0, 1, 2, 3, 4], labels, None)


def test_stems_splits_and_a_chosen_column(tmp_path):
    stem = unicodedata.normalize("NFD", "é, a")
    text = f',id,size,kind,Split\n0,"{stem}",3.0,a,Test\n1,cats/x,4,b,train\n2,dogs/x,4,b,train\n'
    assert read(tmp_path, text, column="size") == ([2, 3, 4], ["3", "4", "4"], [True, False, False])


def test_rows_that_cannot_be_used_are_counted(tmp_path):
    with pytest.warns(DataWarning) as caught:
        table = read(tmp_path, "file,label\ngone.wav,a\n0.wav,\n1.wav,b\n")
    assert table.rows == [1]
    assert ["gone.wav" in str(caught[0].message), "0.wav" in str(caught[1].message)] == [True, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x.wav,a\n", "line 1: 'x.wav' fits 2 files"),
        ("0.wav,a\n0.wav,b\n", "line 2.*appears again"),
        ("file,age,sex\n0.wav,3,f\n", "Cannot tell which column"),
        ("file,label,split\n0.wav,a,dev\n", "train or test, not 'dev'"),
        ("file,label\n0.wav,a,b\n", "more cells than titles"),
        ('file,label\n0.wav,"a\n1.wav,b\n', "never closed"),
        ("other.wav,a\n", "No row"),
        ("", "No row"),
        (b"PK\3\4\0\0", "Save it as CSV"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("data", [b"0.wav,a\n", gzip.compress(b"0.wav,a\n", mtime=0)[:-6]])
def test_a_broken_gzip_file_is_named(tmp_path, data):
    (tmp_path / "labels.csv.gz").write_bytes(data)
    with pytest.raises(ValueError, match=r"labels\.csv\.gz is damaged"):
        read_labels(tmp_path / "labels.csv.gz", NAMES)


def test_one_deep_path_or_one_wide_row_does_not_slow_the_rest(tmp_path):
    start = time.process_time()
    text = "/" * 60_000 + "1.wav,b" + "," * 900 + "\n" + "0.wav,a\n" * 3000
    assert read(tmp_path, text) == ([0, 1], ["a", "b"], None)
    assert time.process_time() - start < 3  # Quadratic parsing takes ten times this.


def test_na_is_no_label_and_sodium_is_one(tmp_path):
    with pytest.warns(DataWarning, match=r"2 row\(s\).*have no label"):
        table = read(tmp_path, '"file","label"\n"0.wav","Na"\n"1.wav",NA\ncats/x.wav,#REF!\n')
    assert table == ([0], ["Na"], None)


@pytest.mark.parametrize(
    "text",
    [
        ",file,label\n0,1.wav,b\n1,0.wav,a\n",
        ",id,label\n0,1,b\n1,0,a\n",
        '"file" "label"\n"0" "1.wav" "b"\n"1" "0.wav" "a"\n',
        "label,file\nb,1.wav,\na,0.wav,\n",
        "\ufefffile,label\n1.wav,b\n\ufefffile,label\n0.wav,a\n",
        "\ufeff1.wav,b\n\ufeff0.wav,a\n",
    ],
    ids=[
        "pandas",
        "pandas with stems",
        "R",
        "trailing separators",
        "joined",
        "joined without titles",
    ],
)
def test_row_names_and_repeated_titles_are_not_data(tmp_path, text):
    assert read(tmp_path, text) == ([0, 1], ["a", "b"], None)


def test_a_table_that_is_not_unicode_asks_for_its_encoding(tmp_path):
    text = "0.wav,кот\n1.wav,пёс\n".encode("cp1251")
    with pytest.warns(DataWarning, match=r"Windows-1252.*encoding=.*labels\.csv"):
        read(tmp_path, text)
    assert read(tmp_path, text, encoding="cp1251").labels == ["кот", "пёс"]
    with pytest.raises(ValueError, match="'cyrilic' is not a text encoding"):
        read(tmp_path, text, encoding="cyrilic")
