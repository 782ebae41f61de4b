"""All the tokens of an input, which are made once and kept in the cache."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...storage.progress import showing_progress
from ...utils.errors import JComposerError, printable, warn
from ..io.cache import Cache
from .arrays import Append, cached_arrays
from .documents import Encoder
from .inputs import Input, Texts
from .stored import Stored

__all__ = ["Corpus"]

_QUIET_SIZE = 1 << 18  # less is done before a bar could be read
_CHUNK = 1 << 16
_PROBES = 16


@dataclass(frozen=True, eq=False)
class Corpus:
    """Documents, end to end.

    Attributes:
        ends: Where each document stops in `tokens`.
        learnt: Whether the loss is on each token. It is empty if the loss is on all.
        digest: Of these arrays, and so the same wherever and however the text was stored.
        origins: Each file's name, by its content and the columns that are read.
        is_prose: Whether it came from plain text, which may be split anywhere.
        largest: The largest id, where no tokenizer bounds them.
        place_of: Where the input has an id.
    """

    name: str
    tokens: np.ndarray | Stored
    ends: np.ndarray
    learnt: np.ndarray
    digest: str
    origins: Mapping[str, str]
    is_prose: bool
    largest: int | None
    place_of: Callable[[int], str]

    @classmethod
    def of(cls, input: Input, encoder: Encoder, cache: Cache) -> "Corpus":
        def write(append: Append) -> dict[str, Any]:
            shown = input.size > _QUIET_SIZE
            bar = showing_progress(f"Tokenising {input.name}", input.size)
            with bar if shown else contextlib.nullcontext(lambda count: None) as advance:
                count, last, largest, is_partial, is_taught = 0, 0, 0, False, False
                for span in encoder.spans(input, advance):
                    append("tokens", span.ids)
                    count += len(span.ids)
                    largest = largest if encoder.named else int(np.max(span.ids, initial=largest))
                    if span.learnt is not None:
                        append("learnt", span.learnt)
                        is_partial = is_partial or not span.learnt.all()
                        is_taught = is_taught or bool(span.learnt.any())
                    if span.is_last and count > last:
                        append("ends", last := count)
            if not count:
                raise JComposerError(f"There is no text in {input.name}.")
            if is_partial and not is_taught:
                raise JComposerError(f"The labels or masks in {input.name} leave no token to learn. Check them.")
            unread = encoder.unread(input)
            return {"is_partial": is_partial, "largest": None if encoder.named else largest, "unread": unread}

        limit = encoder.id_limit
        dtypes = {"tokens": "u1" if limit <= 2**8 else "<u2" if limit <= 2**16 else "<i4", "ends": "<i8", "learnt": "?"}
        content, columns, tokenizer = input.content(), encoder.columns and dict(encoder.columns), encoder.tokenizer
        key = [content, tokenizer.fingerprint, tokenizer.stop_ids, columns, encoder.bare]
        arrays, notes = cached_arrays(cache, key, dtypes, write)
        _tell_of_unread(notes["unread"], input.name, masked=encoder.bare)
        learnt = arrays["learnt"][: None if notes["is_partial"] else 0]
        return cls(
            input.name,
            arrays["tokens"],
            arrays["ends"],
            learnt,
            notes["digest"],
            origins={f"{each} {columns}": name for each, name in zip(content, input.names, strict=True)},
            is_prose=isinstance(input, Texts),
            largest=notes["largest"],
            place_of=functools.partial(encoder.place_of, input=input),
        )

    @classmethod
    def in_place(cls, ids: Stored) -> "Corpus":
        """One document. Its ids are checked as they are read."""
        ends, learnt = np.array([len(ids)]), np.empty(0, bool)
        return cls(ids.name, ids, ends, learnt, ids.digest, ids.origins, True, None, lambda id: ids.name)

    @property
    def width(self) -> int:
        """The length of the longest row that was stored, or 0 if there were no rows."""
        return self.tokens.width if isinstance(self.tokens, Stored) else int(np.diff(self.ends, prepend=0).max())

    @property
    def has_responses(self) -> bool:
        return len(self.learnt) > 0

    def split(self, held_out: float | None, train: bool) -> tuple[int, int]:
        """Where a split starts and stops. No row of a table is in both."""
        size = len(self.tokens)
        if not held_out:
            return 0, size
        boundary = size - round(size * held_out)
        if isinstance(self.tokens, Stored):
            boundary -= boundary % (self.tokens.width or 1)
        if not self.is_prose:
            if len(self.ends) == 1:
                raise JComposerError(f"There is one row in {self.name}, so none can be held out. Add more.")
            after = min(int(np.searchsorted(self.ends, boundary)), len(self.ends) - 2)
            boundary = min(self.ends[max(after - 1, 0) : after + 1].tolist(), key=lambda end: abs(end - boundary))
        return (0, boundary) if train else (boundary, size)

    def documents(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The start and length of each, as far as it lies between those two tokens."""
        inner = self.ends[np.searchsorted(self.ends, start, "right") : np.searchsorted(self.ends, stop)]
        ends = (end for first in range(0, len(inner), _CHUNK) for end in inner[first : first + _CHUNK].tolist())
        return ((left, right - left) for left, right in itertools.pairwise(itertools.chain([start], ends, [stop])))

    def repeats(self, span: tuple[int, int], other: "Corpus", others: tuple[int, int]) -> bool:
        """Whether the first documents of the `other`'s split all stand in this split too."""
        own, theirs = self.tokens, other.tokens
        if isinstance(own, Stored) or isinstance(theirs, Stored):
            return False
        starts, lengths = np.r_[0, self.ends[:-1]], np.diff(self.ends, prepend=0)

        def holds(start: int, length: int) -> bool:
            found = starts[(lengths == length) & (starts >= span[0]) & (starts < span[1])]
            for offset in np.linspace(0, length - 1, _PROBES, dtype=int):
                found = found[own[found + offset] == theirs[start + offset]]
            return any(np.array_equal(own[at : at + length], theirs[start:][:length]) for at in found)

        return all(itertools.starmap(holds, itertools.islice(other.documents(*others), _PROBES)))


def _tell_of_unread(columns: list[str], name: str, *, masked: bool) -> None:
    """BERT with a table of labels is most likely meant to classify."""
    for column in columns:
        problem = f"{name} has the column {column!r}, which a language model does not learn from."
        fix = "To go without it, name the columns to read, as in columns: {text: text}."
        if masked and column.lower() in ("label", "labels"):
            raise JComposerError(printable(f"{problem} {fix} To classify, use the data set glue, or pass arrays."))
        warn(printable(f"{problem} {fix}"))
