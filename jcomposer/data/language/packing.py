"""The index that says which pieces of a corpus make each row."""

import bisect
import collections
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...utils.errors import JComposerError, require, warn
from ..io.cache import Cache
from .arrays import Append, cached_arrays
from .corpus import Corpus
from .stored import Stored

__all__ = ["Packing", "Rows", "RunningRows"]

Piece = tuple[int, int]  # its start in the corpus, and its length

_WINDOW = 8192  # of examples that are fitted together


@dataclass(frozen=True, eq=False)
class Rows:
    """Row r is `pieces[firsts[r] : firsts[r + 1]]`, and has `lengths[r]` tokens. All lie within the `span`."""

    corpus: Corpus
    span: tuple[int, int]
    pieces: np.ndarray
    firsts: np.ndarray
    lengths: np.ndarray
    digest: str

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> list[Piece]:
        return self.pieces[self.firsts[row] : self.firsts[row + 1]].tolist()

    def count_tokens(self, rows: np.ndarray) -> np.ndarray:
        return self.lengths[rows]

    @property
    def shortest(self) -> int:
        return int(self.lengths.min())

    @property
    def shares_rows(self) -> bool:
        return bool(self.firsts[len(self)] > len(self))

    @property
    def is_whole(self) -> bool:
        return self.span == (0, len(self.corpus.tokens))

    def overlaps(self, other: "Rows") -> bool:
        (start, stop), (other_start, other_stop) = self.span, other.span
        return self.corpus.digest == other.corpus.digest and max(start, other_start) < min(stop, other_stop)


@dataclass(frozen=True, eq=False)
class RunningRows(Rows):
    """`count` rows that each take the next `step` tokens and a `frame`. That is arithmetic, so the arrays are empty."""

    count: int
    step: int
    frame: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> list[Piece]:
        return [(start := int(self.starts(row)), min(self.step, self.span[1] - start))]

    def starts(self, rows: Any) -> np.ndarray:
        return self.span[0] + self.step * np.asarray(rows, np.int64)

    def count_tokens(self, rows: np.ndarray) -> np.ndarray:
        return np.minimum(self.step, self.span[1] - self.starts(rows)) + self.frame

    @property
    def shortest(self) -> int:
        return self[self.count - 1][0][1] + self.frame

    @property
    def shares_rows(self) -> bool:
        return False


@dataclass(frozen=True)
class Packing:
    """How documents become rows.

    Attributes:
        shared: Whether a row may hold several documents.
        frame: How many tokens will be put around each piece.
    """

    seq_len: int
    shared: bool
    frame: int

    def rows(self, corpus: Corpus, split: tuple[int, int], cache: Cache, *, keep_tail: bool) -> Rows:
        """Without `keep_tail`, running text loses its last row if that is short, so that no row needs a mask."""

        def write(append: Append) -> dict[str, Any]:
            counts, first = collections.Counter[str](), 0
            append("firsts", first)
            for row in self._pack(corpus, corpus.documents(*split), counts):
                append("pieces", row)
                append("firsts", first := first + len(row))
                append("lengths", sum(length + self.frame for _, length in row))
            return {"counts": counts}

        require(self.seq_len > self.frame, "seq_len", f"leaves no room beside the {self.frame} special tokens.")
        if isinstance(corpus.tokens, Stored):
            whole, tail = divmod(split[1] - split[0], step := self.seq_len - self.frame)
            if not (count := whole + (keep_tail and tail > 0)):
                raise _too_few(corpus, split)
            none, digest = np.empty(0, np.int64), f"{corpus.digest} {split} {step}"
            return RunningRows(corpus, split, none, none, none, digest, count, step, self.frame)
        key = [corpus.digest, split, self.seq_len, self.shared, self.frame]
        arrays, notes = cached_arrays(cache, key, {"pieces": "<i8", "firsts": "<i8", "lengths": "<i4"}, write)
        lengths, counts = arrays["lengths"], collections.Counter(notes["counts"])
        is_running = self.shared and not corpus.has_responses
        if is_running and not keep_tail and len(lengths) and lengths[-1] + self.frame < self.seq_len:
            lengths = lengths[:-1]
        if not len(lengths) and corpus.has_responses:
            raise JComposerError(f"No response in {corpus.name} starts within {self.seq_len} tokens. Raise seq_len.")
        if not len(lengths):
            raise _too_few(corpus, split)
        if counts["cut"] or counts["dropped"]:
            warn(
                f"Of {counts['all']:,} examples in {corpus.name}, {counts['cut']:,} lose their end at {self.seq_len} "
                f"tokens, and {counts['dropped']:,} are left out, as no response starts within that. "
                f"A seq_len of {counts['longest']} would hold each whole."
            )
        digest = corpus.digest + notes["digest"]
        return Rows(corpus, split, arrays["pieces"].reshape(-1, 2), arrays["firsts"], lengths, digest)

    def _pack(self, corpus: Corpus, documents: Iterable[Piece], counts: dict[str, int]) -> Iterable[list[Piece]]:
        if corpus.has_responses:
            examples = self._shortened(corpus, documents, counts)
            return self._fitted(examples) if self.shared else ([example] for example in examples)
        return self._filled(documents) if self.shared else (row for each in documents for row in self._filled([each]))

    def _filled(self, documents: Iterable[Piece]) -> Iterator[list[Piece]]:
        """What does not fit a row goes on in the next."""
        row, room = [], self.seq_len
        for start, length in documents:
            while length:
                taken = min(length, room - self.frame)
                row.append((start, taken))
                start, length, room = start + taken, length - taken, room - taken - self.frame
                if room <= self.frame:
                    yield row
                    row, room = [], self.seq_len
        if row:
            yield row

    def _shortened(self, corpus: Corpus, examples: Iterable[Piece], counts: dict[str, int]) -> Iterator[Piece]:
        for start, length in examples:
            counts["all"] += 1
            counts["longest"] = max(counts["longest"], length)
            kept = min(length, self.seq_len)
            if corpus.learnt[start + 1 : start + kept].any():  # nothing predicts the first token
                counts["cut"] += kept < length
                yield start, kept
            else:
                counts["dropped"] += 1

    def _fitted(self, examples: Iterator[Piece]) -> Iterator[list[Piece]]:
        """Whole examples: the longest first, each into the fullest row that has room for it."""
        while window := list(itertools.islice(examples, _WINDOW)):
            rows: list[list[Piece]] = []
            rooms: list[tuple[int, int]] = []
            for start, length in sorted(window, key=lambda piece: -piece[1]):
                place = bisect.bisect_left(rooms, (length, 0))
                room, index = rooms.pop(place) if place < len(rooms) else (self.seq_len, len(rows))
                if index == len(rows):
                    rows.append([])
                rows[index].append((start, length))
                bisect.insort(rooms, (room - length, index))
            yield from sorted(map(sorted, rows))  # near the files' order, and not by length


def _too_few(corpus: Corpus, split: tuple[int, int]) -> JComposerError:
    fix = "Lower seq_len." if split[1] > split[0] else "Change val_fraction."
    return JComposerError(f"There are {split[1] - split[0]} tokens in {corpus.name}, too few for a row. {fix}")
