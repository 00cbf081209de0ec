import csv
import gzip
import io
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxbayes.models.bpmf import read_ratings
from jaxbayes.models.mmsb import read_edges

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
        ("Friends\nsource;target\nZoë;=1+1\n".encode("cp1252"), [["Zoë", "=1+1"]]),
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
    found = read_ratings(file((above.format(separator) + text.getvalue()).encode(encoding)))
    assert list(zip(*(column.tolist() for column in found), strict=True)) == rows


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
