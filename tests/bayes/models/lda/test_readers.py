import gzip

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import sparse
from scipy.io import mmwrite

from jaxbayes.models import lda
from jaxbayes.models.lda.corpus import as_counts


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    counts=arrays(int, array_shapes(min_dims=2, max_dims=2), elements=st.integers(0, 3)),
    ending=st.sampled_from(["\n", "\r\n", " \n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_generated_files_read_back(tmp_path_factory, counts, ending, encoding, pack):
    path = tmp_path_factory.getbasetemp() / "corpus"
    lines = [[f"{w}:{n}" for w, n in enumerate(row) if n] for row in counts]
    path.write_bytes(pack(ending.join(" ".join([str(len(x)), *x]) for x in lines).encode(encoding)))
    np.testing.assert_array_equal(lda.read_ldac(path, num_words=counts.shape[1]).toarray(), counts)
    entries = [f"{d + 1} {w + 1} {n}" for (d, w), n in np.ndenumerate(counts) if n]
    text = ending.join(map(str, [*counts.shape, len(entries), *entries]))
    path.write_bytes(pack(text.encode(encoding)))
    np.testing.assert_array_equal(lda.read_uci(path).toarray(), counts)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    words=st.lists(st.text('aé#%"=$, 1', min_size=1).map(str.strip).filter(bool), min_size=1),
    ending=st.sampled_from(["\n", "\r\n", "\r", " \n"]),
    last=st.sampled_from(["", "\n\n", "\n\x1a"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_generated_vocabularies_read_back(tmp_path_factory, words, ending, last, encoding, pack):
    path = tmp_path_factory.getbasetemp() / "vocabulary"
    path.write_bytes(pack((ending.join(words) + last).encode(encoding)))
    assert lda.read_vocabulary(path, encoding="cp1252" if encoding == "cp1252" else None) == words


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        (lda.read_ldac, "1 0:1\n3 0:1 1:2", "line 2: it starts with '3' and has 2"),
        (lda.read_ldac, "1 0:1.5", "line 1: '0:1.5' is not id:count"),
        (lda.read_ldac, "1 0:-1", "line 1"),
        (lda.read_ldac, "", "no documents"),
        (lda.read_uci, "1\n2\n2\n1 1 1", "announces 2 entries but holds 1"),
        (lda.read_uci, "1\n2\n1\n1 0 1", "line 4"),
        (lda.read_uci, "1 1 1", "line 1: a UCI file gives the number of documents"),
        (lda.read_uci, "999999999\n2\n1\n1 1 1", "would be empty"),
        (lda.read_vocabulary, "\n", "no words"),
        (lda.read_vocabulary, "a\n\nb", "line 2 is blank"),
    ],
)
def test_broken_files_name_the_line(tmp_path, reader, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ValueError, match=message):
        reader(tmp_path / "file")


def test_the_associated_press_corpus(shared):
    counts = lda.read_ldac(shared / "corpora" / "ap.ldac.gz")
    assert (counts.shape, counts.sum()) == ((2246, 10473), 435_838)
    assert len(lda.read_vocabulary(shared / "corpora" / "ap.vocab.gz")) == 10473


@pytest.mark.parametrize("reader", [lda.read_ldac, lda.read_uci])
@pytest.mark.parametrize("form", [np.array, sparse.coo_array])
@pytest.mark.parametrize("counts", [[[1, 0, 2], [0, 0, 3]], [[1, 2], [2, 0]]])
def test_counts_come_from_matrix_market_too(tmp_path, reader, form, counts):
    mmwrite(tmp_path / "a.mtx", form(counts))
    assert reader(tmp_path / "a.mtx").toarray().tolist() == counts


def test_a_vocabulary_that_lacks_most_tokens_is_reported():
    with pytest.warns(UserWarning, match="3 of 4 tokens, such as 'Cat'"):
        as_counts([["Cat", "dog"], ["Dog", "Cat"]], ["cat", "dog"])


def test_masked_counts_are_refused_like_nan():
    with pytest.raises(ValueError, match=r"counts\[0, 1\] is nan"):
        as_counts(np.ma.masked_equal([[1, 99]], 99))
