import csv
import gzip
import io
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxbayes.models.bpmf import read_ratings
from jaxbayes.models.bpmf.ratings import as_columns
from jaxbayes.models.mmsb import read_edges
from jaxbayes.models.mmsb.network import as_pairs

RATINGS = [[1, 2, 3], [10, 20, 10], [3.5, 4.0, 0.5]]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table"

    def write(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.mark.parametrize(
    "content",
    [
        "1::10::3.5::99\n2::20::4::99\n3::10::.5::99",
        "\ufeffuserId;movieId;rating\r\n1;10;3,5\r\n\r\n2;20;4\r\n;;\r\n3;10;0,5\r\n",
        "My film ratings of 2024\n\nwho what stars\n1  10 3,5\n2 20\t4\n3 10 0,5\n",
        'Export,,\nu,i,r\n1,10,"3,5"\n2,20,4\n3,10,"0,5"\n',
        "# a, b, c\n%d\n1\t10\t3.5\n#9\t9\t9\n2\t20\t4\n3\t10\t0.5\n",
        'rating,note,item,user\n3.5,"two\nlines",10,1\n4,,20,2\n0.5,5" disc,10,3\n',
        "1, 10, 3.5\n2, 20, 4\n3, 10, 0.5\n",
        ",a,b,c\n0,1,10,3.5\n1,2,20,4\n2,3,10,0.5\n",
        "sep=;\nuser;item;rating;;\n1.0;10;3.5;;\n2.0;20;4;;\n3.0;10;5e-1;;\n",
        "1,10,3.5\r2,20,4\r3,10,0.5\r".encode("utf-16"),
        gzip.compress(b"user,item,rating\n1,10,3.5\nuser,item,rating\n2,20,4\n3,10,0.5\n", mtime=0),
    ],
)
def test_ratings_as_people_save_them_read_like_a_clean_file(file, content):
    assert [column.tolist() for column in read_ratings(file(content))] == RATINGS


@pytest.mark.parametrize(
    ("content", "pairs"),
    [
        ("# Nodes: 3\n# FromNodeId\tToNodeId\n1\t2\n2\t3\n", [[1, 2], [2, 3]]),
        ("1 2 0,5\n2 3 1,5\n", [[1, 2], [2, 3]]),
        ("My network\n1 2\n", [[1, 2]]),
        ("\x0c\n1 2\n", [[1, 2]]),
        ("to,from\n2,1\n", [[1, 2]]),
        ("Ann Lee,Bo Li\nBo Li,Cy Ng\n", [["Ann Lee", "Bo Li"], ["Bo Li", "Cy Ng"]]),
        ("Friends\nsource;target\nZoë;=1+1\n", [["Zoë", "=1+1"]]),
        ("Lee, Ann\tLi, Bo\nLi, Bo\tNg, Cy\n", [["Lee, Ann", "Li, Bo"], ["Li, Bo", "Ng, Cy"]]),
        ("from;to;note\na,b;c;x\nc;d,e\nd,e;c;;\n", [["a,b", "c"], ["c", "d,e"], ["d,e", "c"]]),
        ('a,"b;c"\n"b;c",a\n', [["a", "b;c"], ["b;c", "a"]]),
        ("007,7\n7,8\n", [["007", "7"], ["7", "8"]]),
        ("ann,7\n7,8\n8,9\n", [["ann", "7"], ["7", "8"], ["8", "9"]]),
        ("ann,bo\n7,8\nbo,7\n8,9\n9,7\n7,1\n", None),
    ],
)
def test_edge_lists(file, content, pairs):
    found = read_edges(file(content)).tolist()
    assert found == (pairs or [line.split(",") for line in content.split()])


@pytest.mark.parametrize(
    ("reader", "content", "message"),
    [
        (read_ratings, "user,item,rating\n1,2,3,5\n", "line 2: it has 4 fields"),
        (read_ratings, "1,2,3\n1,3\n2,2,2\n", "line 2: it has 2 fields"),
        (read_ratings, "1,2\n1,3,4\n2,2,2\n", "line 1"),
        (read_ratings, "1,2,NA\n1,3,4\n2,2,2\n", "line 1: the rating 'NA' is not a number"),
        (read_ratings, "1,2,3\n,3,4\n", "line 2: the user '' is missing"),
        (read_ratings, "1;2;3\n1;3;1,234\n", "line 2: .* decimals or thousands"),
        (read_ratings, "1;2;3,5\n1;3;4.5\n", "line 2: .* decimals or thousands"),
        (read_ratings, "1,9.78E+12,3\n", "line 1: .* shortened by a spreadsheet"),
        (read_ratings, "id,a,b,c\n1,2,3,4\n", "line 1: which of"),
        (read_ratings, 'u,i,r\n1,"2,3\n', "line 2: a quote is never closed"),
        (read_ratings, "user,item,rating\n", "no rows"),
        (read_ratings, b"PK\x03\x04\x00\x00", "not a text file"),
        (read_ratings, gzip.compress(b"1,2,3\n" * 99, mtime=0)[:-9], "truncated"),
        (read_edges, "left,right\nann,bo\nbo,cy\n", "line 1: .* header=True or header=False"),
        (read_edges, "from,to\nann,bo\n#jax,ann\n", "line 3: .* a comment or a row"),
        (read_edges, "Lee, Ann;Li, Bo\nLi, Bo;Ng, Cy\n", "split at ';' or at ','"),
        (read_edges, "1\n2\n", "Pass separator="),
        (read_edges, "", "no rows"),
    ],
)
def test_ambiguous_and_broken_files_name_the_line_and_the_cause(file, reader, content, message):
    with pytest.raises(ValueError, match=message):
        reader(file(content))


def test_options_settle_what_the_file_cannot(file):
    assert read_edges(file("left,right\n#a,b\n"), header=True, comments="").tolist() == [
        ["#a", "b"]
    ]
    assert read_edges(file("My network\na b\n1 2\n2 3\n"), header=True).tolist() == [[1, 2], [2, 3]]
    assert read_ratings(file("1,2,964982703,4\n"), columns=(0, 1, 3))[2].tolist() == [4]
    assert read_ratings(file("1;2;1,234\n"), decimal=",")[2].tolist() == [1.234]
    assert read_ratings(file("1;2;1,234\n"), decimal=".")[2].tolist() == [1234]
    found = read_ratings(file("id,a,b,c\n1,2,3,4\n"), columns=("c", 1, "b"))
    assert [column.tolist() for column in found] == [[4], [2], [3]]


names = st.text('abé ,;"=$<', min_size=1, max_size=5).map(lambda text: f"x{text}x")


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    data=st.data(),
    ids=st.sampled_from([st.integers(0, 10**20), names]),
    separator=st.sampled_from(",;\t "),
    above=st.sampled_from(
        ["", "user{0}item{0}rating\n", "Ratings\n\n# note\nuser{0}item{0}rating\n"]
    ),
    decimal=st.sampled_from(".,"),
    ending=st.sampled_from(["\n", "\r\n", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_generated_files_read_back(file, data, ids, separator, above, decimal, ending, encoding):
    halves = st.integers(-9, 9).map(lambda value: value / 2)
    rows = data.draw(st.lists(st.tuples(ids, ids, halves), min_size=1, max_size=8))
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=ending).writerows(
        (user, item, str(rating).replace(".", decimal)) for user, item, rating in rows
    )
    path = file((above.format(separator) + text.getvalue()).encode(encoding))
    try:
        found = read_ratings(path)
    except ValueError as error:
        # Only decimal commas, with commas in every row's ids and no header, leave a doubt.
        assert not above and decimal == "," and all("," in f"{u}{i}" for u, i, _ in rows)
        assert f"separator={separator!r}" in str(error)
        found = read_ratings(path, separator=separator)
    assert list(zip(*(column.tolist() for column in found), strict=True)) == rows


@pytest.mark.parametrize(
    ("header", "row", "separator", "cells"),
    [
        ("user;item;rating", "x,x;x,x;0,0", ";", ["x,x", "x,x", 0]),
        ("user;item;rating", '"x;x";x,x;0,0', ";", ["x;x", "x,x", 0]),
        ("who;what;stars", "Lee, Ann;Heat;3,5", ";", ["Lee, Ann", "Heat", 3.5]),
        ("user|item|rating", "Lee, Ann|Heat|3,5", "|", ["Lee, Ann", "Heat", 3.5]),
        ("user item rating", "Lee,Ann Heat 3,5", " ", ["Lee,Ann", "Heat", 3.5]),
        ("user,item,rating", "Ann Lee,Rocky 2,4", ",", ["Ann Lee", "Rocky 2", 4]),
    ],
)
def test_a_header_settles_two_separators_and_without_it_both_are_named(
    file, header, row, separator, cells
):
    for copies in (1, 3):
        found = read_ratings(file("\n".join([header, *[row] * copies])))
        assert [column[-1] for column in found] == cells
    if '"' not in row:
        with pytest.raises(ValueError, match="line 1 could be split at") as error:
            read_ratings(file(row))
        assert f"separator={separator!r}" in str(error.value)
    assert [column[0] for column in read_ratings(file(row), separator=separator)] == cells


@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "n/a", "-", "1E+15"])
def test_a_damaged_id_is_neither_skipped_nor_made_a_node(file, cell):
    with pytest.raises(ValueError, match="line 3: the source"):
        read_edges(file(f"source,target\n1,2\n{cell},3\n2,4\n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('1,2,"' + "\n" * 60_000, "never closed"),
        ("1,2,3\n2,1," + "9" * 60_000 + "x\n", "not a number"),
        (("1," * 30_000 + "1\n") * 2 + "1\n", "line 3"),
    ],
    ids=["quote", "digits", "columns"],
)
def test_a_long_run_of_anything_is_refused_quickly(file, text, message):
    start = time.process_time()
    with pytest.raises(ValueError, match=message):
        read_ratings(file(text), header=False)
    assert time.process_time() - start < 3  # Quadratic parsing takes ten times this.


EDGES = [[5, 10], [6, 10], [6, 11]]


@pytest.mark.parametrize(
    "content",
    [
        '"V1" "V2"\n"1" 5 10\n"2" 6 10\n"3" 6 11\n',
        '"from"\t"to"\t"w"\n"7"\t5\t10\t1\n"9"\t6\t10\t\n"4"\t6\t11\t1\n',
        '"","V1","V2"\n"1",5,10\n"2",6,10\n"3",6,11\n',
        "V1 V2\n1 5 10\n2 6 10\n3 6 11\n",
        ",0,1\n4,5,10\n2,6,10\n9,6,11\n",
        "\ufeffa,b\n5,10\n\ufeffa,b\n6,10\n6,11\n",
        "\ufeff5,10\n\ufeff6,10\n6,11\n",
        "%MatrixMarket matrix coordinate pattern general \n% note\n11 11 3\n5 10\n6 10\n\n6 11",
        "%%MatrixMarket matrix coordinate integer symmetric\n11 11 3\n5 10 1\n6 10 2\n6 11 1\n",
    ],
    ids=[
        "R",
        "R's subset",
        "R's CSV",
        "R bare",
        "pandas",
        "joined",
        "joined bare",
        "one %",
        "symmetric",
    ],
)
def test_row_names_repeated_headers_and_sizes_are_not_edges(file, content):
    assert read_edges(file(content)).tolist() == EDGES


@pytest.mark.parametrize("above", ["", "source\ttarget\n"])
@pytest.mark.parametrize("form", ["Room {}", "{} High St"])
def test_tabs_keep_the_spaces_in_ids(file, above, form):
    pairs = [[form.format(node) for node in pair] for pair in EDGES]
    assert read_edges(file(above + "\n".join(map("\t".join, pairs)))).tolist() == pairs


@pytest.mark.parametrize(
    ("reader", "content", "message"),
    [
        (read_ratings, "user,item,timestamp,vote\n1,10,7,4\n2,10,8,3\n", "a time.*columns="),
        (read_ratings, "1,10,964982703,4\n2,10,964982999,3\n", "a time.*columns="),
        (
            read_ratings,
            "user,item,price,my_rating\n1,10,99,4\n1,11,15,3\n",
            "other than the rating",
        ),
        (
            read_ratings,
            "".join(f"{n},{n % 3},{n % 4 * 20},4\n" for n in range(9)),
            "number the rows",
        ),
        (read_ratings, "user,Heat,Up,Alien\nanna,4,3,5\nbob,2,,4\n", "a matrix"),
        (read_ratings, "user,Heat,Up\nanna,40,35\nbob,20,80\n", "a matrix"),
        (read_ratings, "5 3 0 1\n4 0 0 1\n1 1 0 5\n1 0 0 4\n0 1 5 4\n", "a matrix"),
        (read_edges, "0,1,1\n1,0,0\n1,0,0\n", "a matrix"),
        (read_edges, ",a,b,c\na,0,90,1\nb,2,0,0\nc,1,0,0\n", "a matrix"),
        (read_edges, "a b\n1 5 10\n2 6 10\n", "line 2: .*row names"),
        (read_ratings, "\t10\t4\n2\t10\t3\n1\t11\t2\n", "line 1: the user '' is missing"),
        (read_ratings, "ann,Heat,\nbo,Up,3\ncy,Up,2\n", "line 1: the rating '' is not a number"),
        (read_edges, ",bo\nann,cy\ncy,di\n", "line 1"),
        (read_ratings, "1;10;950\n2;10;1.200\n", "line 2: .*ambiguous.*decimal="),
        (read_ratings, "1;10;1.200\n2;10;2.500\n", "line 1: .*ambiguous.*decimal="),
        (read_edges, "from,to\n1,2\nto,from\n2,3\n", "line 3: .*another header"),
        (read_edges, "1,2\n2,3\nSource,Target\n3,1\n", "line 3: .*another header"),
        (read_edges, "a,b\nx,y\ny,z\na,b\nz,x\n", "header=True or header=False"),
        (read_edges, "from,to\nJosé,bo\n".encode() + b"Zo\xeb,bo\n", "line 3 is not utf-8"),
        (
            read_edges,
            "%MatrixMarket matrix coordinate pattern general\n3 3 9\n1 2\n",
            "announces 9",
        ),
        (
            read_ratings,
            "%MatrixMarket matrix coordinate pattern general\n1 1 0\n",
            "must be .* real",
        ),
        (read_ratings, "%MatrixMarket matrix coordinate real general\n2 2 1\n1 1 3,5", "line 3"),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused(file, reader, content, message):
    with pytest.raises(ValueError, match=message):
        reader(file(content))


@pytest.mark.parametrize(
    ("cells", "decimal", "values"),
    [
        ("1.200 950", ",", [1200, 950]),
        ("1.200 950", ".", [1.2, 950]),
        ("1.200 0.950", None, [1.2, 0.95]),
        ("3.500 4.000", None, [3.5, 4]),
        ("1.200,5 950", None, [1200.5, 950]),
        ("1,200,000 1,200", None, [1_200_000, 1200]),
        ("1'200 -2e1", None, [1200, -20]),
    ],
)
def test_thousands_marks_are_read_where_one_reading_fits(file, cells, decimal, values):
    content = "".join(f"1\t2\t{cell}\n" for cell in cells.split())
    assert read_ratings(file(content), decimal=decimal)[2].tolist() == values


def test_ratings_in_matrix_market_keep_its_ids(file):
    content = "%MatrixMarket matrix coordinate integer general\n3 20 3\n1 10 3.5\n2 20 4\n3 10 .5\n"
    assert [x.tolist() for x in read_ratings(file(gzip.compress(content.encode())))] == RATINGS


@pytest.mark.parametrize(
    ("name", "encoding"), [("Zoë", "cp1252"), ("Иван", "cp1251"), ("今日", "shift_jis")]
)
def test_a_file_that_is_not_unicode_is_never_read_in_silence(file, name, encoding):
    path = file(f"from,to\n{name},bo\n".encode(encoding))
    with pytest.raises((UserWarning, ValueError), match="encoding="):  # Warnings are errors here.
        read_edges(path)
    assert read_edges(path, encoding=encoding).tolist() == [[name, "bo"]]


def test_windows_text_reads_with_a_warning(file):
    with pytest.warns(UserWarning, match="read as Windows-1252"):
        assert read_edges(file("from,to\nà,Þór\n".encode("cp1252"))).tolist() == [["à", "Þór"]]


@pytest.mark.parametrize("cell", ["", "NA", "#N/A", "1E+15"])
def test_arrays_of_ids_get_the_checks_that_files_get(cell):
    column = ["1", "2", cell]
    with pytest.raises(ValueError, match="In items, the id"):
        as_columns([1, 2, 3], column, [1, 2, 3])
    with pytest.raises(ValueError, match="In edges, the id"):
        as_pairs(zip(column, "345", strict=True), "edges")
    with pytest.raises(ValueError, match="masked"):
        as_columns(np.ma.masked_equal([1, 2], 2), [1, 2], [1, 2])
