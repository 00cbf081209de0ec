import gzip
import textwrap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcpc.data.source import DataWarning, Reading, read_lines
from jaxcpc.data.text import TextFiles, Texts, split_sentences, tokenise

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
    assert list(TextFiles(tmp_path).sentences(0)) == [*map(tokenise, sentences * 5)]


def test_marks_stay_in_their_words_and_invisible_characters_go():
    assert tokenise("हिन्दी भाषा, مُحَمَّد") == ["हिन्दी", "भाषा", ",", "مُحَمَّد"]
    assert tokenise("\x1b[32mThe\x1b[0m hy\xadphen\u200f\u200bends") == ["the", "hyphen", "ends"]


@pytest.mark.parametrize("sentence", ["यह वाक्य है।", "이것은 문장이다.", "هل هذه جملة؟"])
def test_prose_without_capitals_is_split(sentence):
    assert split_sentences(f"{sentence} {sentence}") == [sentence] * 2


def test_rare_words_share_one_id():
    source = Texts([["b a b", "b " * 40]])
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
        ("a.txt", "café\n".encode() + b"caf\xe9\n", "line 2 is not utf-8"),
        ("a.pdf", b"%PDF", "not supported"),
    ],
)
def test_what_is_not_text_is_named(tmp_path, name, data, reason):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name}: .*{reason}"):
        TextFiles(tmp_path)


WORDS = [f"w{n}" for n in range(1000)]
LOWER_CASE = " ".join(f"so mr. {word} came and went." for word in WORDS[:20])


@pytest.mark.parametrize("route", ["file", "string", "sentences"])
@pytest.mark.parametrize(
    ("text", "rows"), [(" ".join(WORDS), 25), (LOWER_CASE, 20)], ids=["no stops", "lower case"]
)
def test_no_word_of_a_long_line_is_lost(tmp_path, route, text, rows):
    (tmp_path / "a.txt").write_text(text)
    documents = [text if route == "string" else [text]]
    source = TextFiles(tmp_path) if route == "file" else Texts(documents)
    source.number(words := source.vocabulary(2000))
    ids = source.read(0, 0, 100)
    assert len(ids) == rows
    assert [words[n - 2] for n in ids[ids > 0]] == text.replace(".", " .").split()


def test_an_old_run_still_cuts_sentences_and_says_how_much(tmp_path):
    (tmp_path / "a.txt").write_text(" ".join(WORDS))
    source = TextFiles(tmp_path, Reading(version=1))
    assert (source.sizes.tolist(), list(source.counts)) == ([1], WORDS[:40])
    with pytest.warns(DataWarning, match=r"a\.txt: 960 of 1,000 words are lost"):
        source.warn_of_damage()


def test_text_in_another_language_than_the_vocabulary_is_reported():
    source = Texts(["the sea " * 99, "море шумит " * 30, "ahoy"])
    source.number(["the", "sea"])
    with pytest.warns(DataWarning, match=r"(?s)vocabulary.*1 of 3:\n  1: 60 of 60 words$"):
        source.warn_of_damage()


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("кот спит", "cp1251"), ("今日は晴れ。", "shift_jis"), ("é", "utf-16-le")],
)
def test_text_that_is_not_utf_8_is_never_read_in_silence(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    (tmp_path / "b.txt").write_bytes("b\n".encode(encoding.replace("utf-16-le", "utf-16")))
    with pytest.warns(DataWarning, match=r"(?s)encoding=.*a\.txt|a\.txt.*encoding="):
        TextFiles(tmp_path).warn_of_damage()
    source = TextFiles(tmp_path / "a.txt", Reading(encoding))
    source.warn_of_damage()
    assert source.counts == Texts([text]).counts


def test_a_character_across_the_end_of_the_examined_bytes_is_no_sign_of_windows(tmp_path):
    (tmp_path / "a.txt").write_text(("a" * 1023 + "\n") * (2**14 - 1) + "a" * 1023 + "é", "utf-8")
    *_, last = read_lines(tmp_path / "a.txt", None, pytest.fail)
    assert last.endswith("aé")
