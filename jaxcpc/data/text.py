"""Text as documents of sentences of word ids. The ids live in a temporary file, not in memory."""

import functools
import itertools
import os
import re
import tempfile
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxcpc.data.decoding import open_text
from jaxcpc.data.source import Damaged, FileSource, Source

SENTENCE_WORDS, MAX_LINE, MAX_BYTES = 40, 10_000_000, 2**32
PADDING, UNKNOWN = 0, 1
_INVISIBLE = re.compile(
    r"\x1b\[[0-9;]*[A-Za-z]"  # a terminal's colour code
    r"|[\x01-\x08\x0e-\x1b\x7f\xad\u200c-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]"
)
_STOP = re.compile(r"""[.!?।؟۔]["')\]”’]*(\s+)["'(\[“‘]*(\w)|[。！？]()(\w)""")
_ABBREVIATION = re.compile(r"\b(?:Mr|Mrs|Ms|Dr|Prof|St|Mt|vs|[A-Z])$")
_QUOTES = str.maketrans("‘’“”", "''\"\"")


@functools.cache
def _word() -> re.Pattern[str]:
    """To `re` a combining mark is no letter, which would break up words in Hindi or Arabic."""
    characters = map(chr, range(0x300, 0x10000))
    marks = "".join(c for c in characters if unicodedata.category(c)[0] == "M")
    letter = r"[^\W\u3040-\u9fff]"
    return re.compile(rf"[\u3040-\u9fff]|{letter}+(?:[{marks}]+{letter}*)*|[^\w\s\u200b]")


def tokenise(sentence: str) -> list[str]:
    """Lower-case words and punctuation marks, at most `SENTENCE_WORDS` of them."""
    text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", sentence)).translate(_QUOTES).lower()
    return [match[0] for match in itertools.islice(_word().finditer(text), SENTENCE_WORDS)]


def split_sentences(text: str) -> list[str]:
    """Split after a stop that is followed by a capital, unless it ends a title or an initial.

    In a script without capitals, any letter serves.
    """
    cuts, text = [0], _INVISIBLE.sub("", text)
    for stop in _STOP.finditer(text):
        before = text[max(stop.start() - 5, 0) : stop.start()]
        opens = stop[2] and stop[2].isalpha() and not stop[2].islower()
        if stop[4] or (opens and not _ABBREVIATION.search(before)):
            cuts.append(stop.start(3 if stop[4] else 1))
    pieces = (text[a:b].strip() for a, b in itertools.pairwise([*cuts, len(text)]))
    return [piece for piece in pieces if piece]


def read_sentences(file: Path) -> Iterator[list[str]]:
    """Each sentence's words, with an empty list between documents.

    A file with one sentence a line has blank lines between documents. Prose, which often ends
    a sentence inside a line, is one document.
    """
    opening = [line for line in itertools.islice(_lines(file), 500) if line]
    if sum(len(split_sentences(line)) - 1 for line in opening) <= 0.2 * len(opening):
        yield from map(tokenise, _lines(file))
        return
    pending = ""
    for line in itertools.chain(_lines(file), [""]):
        sentences = split_sentences(f"{pending} {line}")
        pending = sentences.pop() if line and sentences and len(sentences[-1]) < 10_000 else ""
        yield from filter(None, map(tokenise, sentences))


def _lines(file: Path) -> Iterator[str]:
    try:
        with open_text(file) as text:
            read = 0
            while line := text.readline(MAX_LINE + 1):
                read += len(line)
                if "\0" in line:
                    raise Damaged("it is not text, or is UTF-16 without a byte-order mark")
                if len(line) > MAX_LINE or read > MAX_BYTES:
                    raise Damaged(
                        f"it passes the limits of {MAX_LINE:,} characters a line and "
                        f"{MAX_BYTES:,} a file; split it"
                    )
                yield _INVISIBLE.sub("", line).strip()
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise Damaged(f"it cannot be read ({error})") from error


class Sentences(Source):
    """Documents whose words have been counted. Call `number` before reading."""

    frame, dtype = (SENTENCE_WORDS,), np.dtype(np.int32)
    counts: Counter[str]

    def sentences(self, owner: int) -> Iterable[list[str]]:
        raise NotImplementedError

    def vocabulary(self, size: int) -> tuple[str, ...]:
        """The commonest words, for ids from 2 to `size` − 1."""
        ranked = sorted(self.counts, key=lambda word: (-self.counts[word], word))
        return tuple(ranked[: size - 2])

    def number(self, words: Sequence[str]) -> None:
        ids = {word: index for index, word in enumerate(words, start=2)}
        with tempfile.TemporaryFile() as file:
            for owner in range(len(self.names)):
                for sentence in filter(None, self.sentences(owner)):
                    row = np.full(SENTENCE_WORDS, PADDING, np.int32)
                    row[: len(sentence)] = [ids.get(word, UNKNOWN) for word in sentence]
                    file.write(row.data)
            file.flush()
            self._rows = np.memmap(file, np.int32, "r").reshape(-1, SENTENCE_WORDS)
        self._starts = np.cumsum(self.sizes) - self.sizes

    def read(self, index: int, start: int, length: int) -> np.ndarray:
        first = self._starts[index]
        return np.array(self._rows[first : first + self.sizes[index]][start : start + length])


class TextFiles(FileSource, Sentences):
    what = "text"
    extensions = (".txt", ".txt.gz", ".text", ".md")
    unsupported = (".doc", ".docx", ".odt", ".rtf", ".pdf", ".epub")

    def __init__(self, path: str | os.PathLike) -> None:
        self.counts = Counter()
        super().__init__(path)

    def measure(self, file: Path) -> list[int]:
        if file.stat().st_size > MAX_BYTES:
            raise Damaged(f"it is larger than {MAX_BYTES:,} bytes; split it")
        sizes, counts = [0], Counter[str]()
        for sentence in read_sentences(file):
            counts.update(sentence)
            if sentence:
                sizes[-1] += 1
            elif sizes[-1]:
                sizes.append(0)
        if not counts:
            raise Damaged("it holds no words")
        self.counts.update(counts)
        return [size for size in sizes if size]

    def sentences(self, owner: int) -> Iterable[list[str]]:
        return read_sentences(self.paths[owner])


class Texts(Sentences):
    """Documents in memory: each a string of prose, or a list of sentences."""

    def __init__(self, documents: Sequence[str | Sequence[str]]) -> None:
        super().__init__()
        self._documents, self.counts = documents, Counter()
        self.names = [str(index) for index in range(len(documents))]
        self.owners = np.arange(len(documents))
        self.sizes = np.zeros_like(self.owners)
        for index in range(len(documents)):
            for sentence in filter(None, self.sentences(index)):
                self.counts.update(sentence)
                self.sizes[index] += 1
                self.fingerprint = zlib.crc32(ascii((index, sentence)).encode(), self.fingerprint)
            if not self.sizes[index]:
                raise ValueError(f"Document {index} holds no words. Remove it.")

    def sentences(self, owner: int) -> Iterable[list[str]]:
        document = self._documents[owner]
        return map(tokenise, split_sentences(document) if isinstance(document, str) else document)
