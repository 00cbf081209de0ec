"""One chain of LDA on several cores, which sweep the cells of a `Partition` side by side.

XLA runs the loops of one program in turn, so the host starts a call for each cell on a thread. A
cell sees every count as it is, except that the topics' totals lack the other threads' moves.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbayes.core.compile import Program
from jaxbayes.core.noise import Stream
from jaxbayes.core.placement import in_background
from jaxbayes.core.trees import Array, PyTree, stack, take, to_host
from jaxbayes.kernels.program import ChainProgram, Job, Records
from jaxbayes.models.lda import tokens
from jaxbayes.models.lda.partition import Partition, Pieces, parts_for
from jaxbayes.models.lda.state import LEARN_EVERY, State, priors_at
from jaxbayes.models.lda.tokens import Corpus, Counts, Priors

Learn = Callable[[Corpus, Counts, Array, Array], tuple[Array, Array]]


def _redraw(cell: tuple[Corpus, Array, Counts, Priors], seed: Array) -> tuple[Array, Counts]:
    return tokens.in_turn(Stream(seed[0], seed[1]), *cell, exact=False, frozen=False)


class ThreadedSweeps(ChainProgram):
    """Runs one chain of `lda.gibbs`, with the states and records that stepping it would give."""

    capacity = 1

    def __init__(self, job: Job, learn: Learn | None) -> None:
        super().__init__(job)
        self._corpus, self._learn = to_host(job.data), learn and Program(learn)
        self._partition = Partition(self._corpus, parts_for(len(self._corpus.words)))
        self._cells = self.placement.share(self._partition.cells)
        self._latest: tuple[State, Pieces] | None = None

    def evaluate(self, position: PyTree) -> Array:
        raise TypeError("These sweeps follow no log-density.")

    def start(self, positions: PyTree) -> State:
        position, corpus = take(positions, 0), self._corpus
        width = tokens.padded_width(len(position["alpha"]))

        def tally(ids: np.ndarray, rows: int) -> Any:
            counts = np.bincount(ids * width + position["topics"], minlength=rows * width)
            return counts.astype(np.int32).reshape(rows, width)

        documents = tally(corpus.documents, len(corpus.document_lengths))
        words = tally(corpus.words, len(corpus.word_frequencies))
        counts = Counts(documents, words, documents.sum(0, np.int32))
        return stack([State(position, counts, np.int32(0))])

    def positions(self, states: State) -> PyTree:
        return states.position

    def prepare(self, states: State) -> Records:
        state = take(states, 0)
        cell = self._cell(self._pieces(states), 0, 0, self._priors(state))
        self.executable = self.placement.lower(_redraw, cell, np.zeros((1, 2), np.uint32))
        return self._record(state, 0.0)

    def _pieces(self, states: State) -> Pieces:
        """Cutting takes as long as a fair part of a sweep, so the latest pieces are kept."""
        if self._latest is None or self._latest[0] is not states:
            state = take(states, 0)
            self._latest = states, self._partition.split(state.position["topics"], state.counts)
        return self._latest[1]

    def _priors(self, state: State) -> Priors:
        return priors_at(self._corpus, state.position["alpha"], state.position["eta"], state.sweeps)

    def _cell(self, pieces: Pieces, row: int, column: int, priors: Priors) -> tuple:
        index = row * self._partition.parts + column
        counts = Counts(pieces.documents[row], pieces.words[column], pieces.totals)
        return self._cells[index], pieces.topics[index], counts, priors

    def _sweep(self, pieces: Pieces, priors: Priors, seed: list[int]) -> Pieces:
        parts = self._partition.parts
        seeds = np.random.SeedSequence(seed).generate_state(2 * parts**2).reshape(parts, parts, 2)
        topics, documents, words = map(list, pieces[:3])
        pieces = Pieces(topics, documents, words, pieces.totals)

        def redraw(row: int, column: int, before: Pieces) -> np.ndarray:
            cell = self._cell(before, row, column, priors)
            topics[row * parts + column], counts = self.executable(cell, seeds[row, column])
            documents[row], words[column] = counts[:2]
            return np.asarray(counts.totals) - before.totals

        for shift in range(parts):
            calls = [in_background(redraw, i, (i + shift) % parts, pieces) for i in range(parts)]
            pieces = pieces._replace(totals=sum((call.result() for call in calls), pieces.totals))
        return pieces

    def _with_learned_priors(self, state: State, pieces: Pieces) -> State:
        if self._learn is None or state.sweeps % LEARN_EVERY:
            return state
        given = self._partition.counts(pieces), state.position["alpha"], state.position["eta"]
        alpha, eta = to_host(self._learn(self.job.data, *given))
        return state._replace(position=state.position | {"alpha": alpha, "eta": eta})

    def _record(self, state: State, moved: float) -> Records:
        kept = self.job.keep_state(state) if self.job.keep_state else state.position
        return Records(kept, {"moved": np.asarray(moved, np.float32)}, [])

    def advance(
        self,
        states: State,
        seeds: np.ndarray,
        first: int,
        rows: int,
        thin: int,
        *,
        brief: bool = False,
        warming: bool = False,
    ) -> tuple[State, Records]:
        state, pieces, records = take(states, 0), self._pieces(states), []
        for row in range(rows):
            for step in range(first + row * thin, first + (row + 1) * thin):
                before = pieces.topics
                pieces = self._sweep(pieces, self._priors(state), [*seeds[0].tolist(), step])
                state = self._with_learned_priors(state._replace(sweeps=state.sweeps + 1), pieces)
            position = state.position | {"topics": self._partition.topics(pieces)}
            state = State(position, self._partition.counts(pieces), state.sweeps)
            moved = sum(map(np.count_nonzero, map(np.not_equal, before, pieces.topics)))
            records.append(self._record(state, moved / self._corpus.size))
        self._latest = jax.tree.map(lambda leaf: np.asarray(leaf)[None], state), pieces
        return self._latest[0], take(stack(records), None)
