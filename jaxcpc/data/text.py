"""Text as documents of sentences of word ids. The ids live in a temporary file, not in memory.

That file takes 160 bytes for each sentence.
"""

import functools
import itertools
import os
import re
import tempfile
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxcpc.data.source import DEFAULT_READING, Damaged, FileSource, Reading, Source

SENTENCE_WORDS, MAX_BYTES = 40, 2**32
PADDING, UNKNOWN = 0, 1
_INVISIBLE = re.compile(
    r"\x1b\[[0-9;]*[A-Za-z]"  # a terminal's colour code
    r"|[\x01-\x08\x0e-\x1b\x7f\xad\u200c-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]"
)
_STOP = re.compile(r"""[.!?।؟۔]["')\]”’]*(\s+)["'(\[“‘]*(\w)|[。！？]()(\w)""")
_ABBREVIATION = re.compile(r"\b(?:Mr|Mrs|Ms|Dr|Prof|St|Mt|vs|[A-Z])$")
_ABBREVIATION_IN_ANY_CASE = re.compile(_ABBREVIATION.pattern, re.IGNORECASE)
_CUT = (
    f"This run began with a jaxcpc that cut sentences at {SENTENCE_WORDS} words, and goes on so. "
    "A new run keeps them whole."
)
_MOSTLY_UNKNOWN = (
    "Most words of some text are not in the model's vocabulary, and all such words look alike to "
    "it. Check the language and the encoding, or train on this text with a larger vocabulary."
)
_QUOTES = str.maketrans("‘’“”", "''\"\"")


@functools.cache
def _word() -> re.Pattern[str]:
    """To `re` a combining mark is no letter, which would break up words in Hindi or Arabic."""
    characters = map(chr, range(0x300, 0x10000))
    marks = "".join(c for c in characters if unicodedata.category(c)[0] == "M")
    letter = r"[^\W\u3040-\u9fff]"
    return re.compile(rf"[\u3040-\u9fff]|{letter}+(?:[{marks}]+{letter}*)*|[^\w\s\u200b]")


def tokenise(sentence: str) -> list[str]:
    """Lower-case words and punctuation marks."""
    text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", sentence)).translate(_QUOTES).lower()
    return _word().findall(text)


def split_sentences(text: str, *, any_case: bool = False) -> list[str]:
    """Split after a stop that is followed by a capital, unless it ends a title or an initial.

    In a script without capitals, or with `any_case`, any letter serves.
    """
    cuts, text = [0], _INVISIBLE.sub("", text)
    abbreviation = _ABBREVIATION_IN_ANY_CASE if any_case else _ABBREVIATION
    for stop in _STOP.finditer(text):
        before = text[max(stop.start() - 5, 0) : stop.start()]
        opens = stop[2] and stop[2].isalpha() and (any_case or not stop[2].islower())
        if stop[4] or (opens and not abbreviation.search(before)):
            cuts.append(stop.start(3 if stop[4] else 1))
    pieces = (text[a:b].strip() for a, b in itertools.pairwise([*cuts, len(text)]))
    return [piece for piece in pieces if piece]


def as_rows(sentence: str) -> Iterator[list[str]]:
    """All of a sentence's words, in rows of at most `SENTENCE_WORDS`.

    What is too long for a row is often lower-case prose, so it is first split at any stop.
    """
    if len(words := tokenise(sentence)) <= SENTENCE_WORDS:
        yield words
        return
    for words in map(tokenise, split_sentences(sentence, any_case=True)):
        count = -(-len(words) // SENTENCE_WORDS)
        for row in range(count):
            yield words[len(words) * row // count : len(words) * (row + 1) // count]


def read_sentences(lines: Callable[[], Iterator[str]]) -> Iterator[str]:
    """A file's sentences, with an empty one between documents. `lines` opens the file.

    A file with one sentence a line has blank lines between documents. Prose, which often ends
    a sentence inside a line, is one document.
    """
    opening = [line for line in itertools.islice(lines(), 500) if line]
    if sum(len(split_sentences(line)) - 1 for line in opening) <= 0.2 * len(opening):
        yield from lines()
        return
    pending = ""
    for line in itertools.chain(lines(), [""]):
        sentences = split_sentences(f"{pending} {line}")
        pending = sentences.pop() if line and sentences and len(sentences[-1]) < 10_000 else ""
        yield from filter(_word().search, sentences)


class Sentences(Source):
    """Documents whose words have been counted. Call `number` before reading."""

    frame, dtype = (SENTENCE_WORDS,), np.dtype(np.int32)
    counts: Counter[str]
    reading: Reading

    def sentences(self, owner: int) -> Iterable[list[str]]:
        """The rows of words of one file or document."""
        raise NotImplementedError

    def _as_rows(self, name: str, sentences: Iterable[str]) -> Iterator[list[str]]:
        if self.reading.version > 1:
            yield from itertools.chain.from_iterable(map(as_rows, sentences))
            return
        lost = total = 0
        for words in map(tokenise, sentences):
            lost, total = lost + len(words[SENTENCE_WORDS:]), total + len(words)
            yield words[:SENTENCE_WORDS]
        if lost:
            self.note(name, _CUT, f"{lost:,} of {total:,} words are lost")

    def vocabulary(self, size: int) -> tuple[str, ...]:
        """The commonest words, for ids from 2 to `size` − 1."""
        ranked = sorted(self.counts, key=lambda word: (-self.counts[word], word))
        return tuple(ranked[: size - 2])

    def number(self, words: Sequence[str]) -> None:
        ids = {word: index for index, word in enumerate(words, start=2)}
        unknown, total = np.zeros((2, len(self.names)), np.int64)
        with tempfile.TemporaryFile() as file:
            for owner in range(len(self.names)):
                for sentence in filter(None, self.sentences(owner)):
                    row = np.full(SENTENCE_WORDS, PADDING, np.int32)
                    row[: len(sentence)] = numbers = [ids.get(word, UNKNOWN) for word in sentence]
                    file.write(row.data)
                    unknown[owner] += numbers.count(UNKNOWN)
                    total[owner] += len(numbers)
            file.flush()
            self._rows = np.memmap(file, np.int32, "r").reshape(-1, SENTENCE_WORDS)
        self._starts = np.cumsum(self.sizes) - self.sizes
        # A few words can be unknown by chance, so short documents count only all together.
        telling = (total > SENTENCE_WORDS) | (unknown.sum() > total.sum() / 2)
        for owner in np.flatnonzero(telling & (unknown > total / 2)).tolist():
            detail = f"{unknown[owner]:,} of {total[owner]:,} words"
            self.note(self.names[owner], _MOSTLY_UNKNOWN, detail)

    def read(self, index: int, start: int, length: int) -> np.ndarray:
        first = self._starts[index]
        return np.array(self._rows[first : first + self.sizes[index]][start : start + length])


class TextFiles(FileSource, Sentences):
    what = "text"
    extensions = (".txt", ".txt.gz", ".text", ".md")
    unsupported = (".doc", ".docx", ".odt", ".rtf", ".pdf", ".epub")

    def __init__(self, path: str | os.PathLike, reading: Reading = DEFAULT_READING) -> None:
        self.counts = Counter()
        super().__init__(path, reading)

    def measure(self, file: Path) -> list[int]:
        if file.stat().st_size > MAX_BYTES:
            raise Damaged(f"it is larger than {MAX_BYTES:,} bytes; split it")
        sizes, counts = [0], Counter[str]()
        for sentence in self._rows_of(file):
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
        return self._rows_of(self.paths[owner])

    def _rows_of(self, file: Path) -> Iterator[list[str]]:
        def lines() -> Iterator[str]:
            read = 0
            for line in self.lines(file):
                if (read := read + len(line)) > MAX_BYTES:
                    raise Damaged(f"it unpacks to more than {MAX_BYTES:,} characters; split it")
                yield _INVISIBLE.sub("", line).strip()

        return self._as_rows(self.name_of(file), read_sentences(lines))


class Texts(Sentences):
    """Documents in memory: each a string of prose, or a list of sentences."""

    def __init__(
        self, documents: Sequence[str | Sequence[str]], reading: Reading = DEFAULT_READING
    ) -> None:
        super().__init__()
        self._documents, self.counts, self.reading = documents, Counter(), reading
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
        sentences = split_sentences(document) if isinstance(document, str) else document
        return self._as_rows(self.names[owner], sentences)
