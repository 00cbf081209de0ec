import gzip
import textwrap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcpc.data.text import TextFiles, Texts, read_sentences, split_sentences, tokenise

SENTENCES = st.lists(st.sampled_from(["café", "the", "sea", "Ship", "7"]), min_size=1, max_size=6)
DOCUMENTS = st.lists(
    st.lists(SENTENCES.map(" ".join), min_size=1, max_size=4), min_size=1, max_size=3
)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(
    DOCUMENTS,
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r", " \n"]),
    st.booleans(),
)
def test_a_file_however_saved_equals_its_text(tmp_path_factory, documents, encoding, end, zipped):
    data = (3 * end).join(end.join(document) for document in documents).encode(encoding)
    file = tmp_path_factory.mktemp("text") / ("a.txt.gz" if zipped else "a.TXT")
    file.write_bytes(gzip.compress(data) if zipped else data)
    source, expected = TextFiles(file.parent), Texts(documents)
    assert source.counts == expected.counts
    assert source.sizes.tolist() == [len(document) for document in documents]
    for each in (source, expected):
        each.number(expected.vocabulary(5))
    for index in range(len(documents)):
        np.testing.assert_array_equal(source.read(index, 0, 9), expected.read(index, 0, 9))


def test_wrapped_prose_is_split_at_its_stops(tmp_path):
    sentences = ["Mr. Bennet had not heard of it.", "“Is it let?” she cried.", "It is, by J. Doe!"]
    assert split_sentences(" ".join(sentences)) == sentences
    (tmp_path / "a.txt").write_text(textwrap.fill(" ".join(sentences * 5), 50), "utf-8")
    assert list(filter(None, read_sentences(tmp_path / "a.txt"))) == [*map(tokenise, sentences * 5)]


def test_marks_stay_in_their_words_and_invisible_characters_go():
    assert tokenise("हिन्दी भाषा, مُحَمَّد") == ["हिन्दी", "भाषा", ",", "مُحَمَّد"]
    assert tokenise("\x1b[32mThe\x1b[0m hy\xadphen\u200f\u200bends") == ["the", "hyphen", "ends"]


@pytest.mark.parametrize("sentence", ["यह वाक्य है।", "이것은 문장이다.", "هل هذه جملة؟"])
def test_prose_without_capitals_is_split(sentence):
    assert split_sentences(f"{sentence} {sentence}") == [sentence] * 2


def test_rare_words_share_one_id_and_long_sentences_are_cut():
    source = Texts([["b a b", "b " * 99]])
    source.number(source.vocabulary(3))
    rows = source.read(0, 0, 2)
    assert rows[0, :4].tolist() == [2, 1, 2, 0]
    assert rows[1].tolist() == [2] * 40


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("a.txt", b"\x89PNG\0\0", "not text"),
        ("a.txt", b" \n\n", "no words"),
        ("a.txt.gz", gzip.compress(b"words " * 99, mtime=0)[:20], "cannot be read"),
        ("a.pdf", b"%PDF", "not supported"),
    ],
)
def test_what_is_not_text_is_named(tmp_path, name, data, reason):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name}: .*{reason}"):
        TextFiles(tmp_path)
