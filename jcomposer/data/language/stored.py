"""Ids that are read where they lie, as one run of tokens, with no copy in the cache of tokens."""

import abc
from collections.abc import Sequence
from typing import Literal

import numpy as np

from ...utils.errors import JComposerError, printable, warn
from ..mds.samples import Samples
from .tokenizer import Tokenizer

__all__ = ["Stored", "TokenType", "guess_type"]

TokenType = Literal["uint8", "uint16", "int16", "uint32", "int32", "int64"]

_MOST_IDS = 2**20  # four times the largest vocabulary in use


class Stored(abc.ABC):
    """Pieces, end to end: files, or the samples of shards.

    Attributes:
        width: The length of the rows that they were stored in, or 0.
        digest: Of the content, or in a large set of a sample of it.
        origins: Each file's name, by what tells it from any other.
        guessed: The type that the bytes are read as, if nothing states it.
        samples: Those that hold the rows, if they come from shards.
    """

    name: str
    size: int
    width: int
    digest: str
    origins: dict[str, str]
    guessed: str | None = None
    samples: Samples | None = None
    _tokenizer: Tokenizer | None = None

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> np.ndarray:
        return self.read(np.array([span.start]), span.stop - span.start)[0]

    def made_by(self, tokenizer: Tokenizer | None) -> "Stored":
        """Any bytes pass for `uint16`, so only a vocabulary that leaves some ids out can confirm that guess."""
        if self.guessed == "uint16" and (not tokenizer or tokenizer.vocab_size >= 2**16):
            warn(printable(f"The ids in {self.name} are read as uint16. Set token_dtype to confirm or change that."))
        self._tokenizer = tokenizer
        return self

    def read(self, starts: np.ndarray, length: int) -> np.ndarray:
        """A row of `length` tokens from each of the `starts`."""
        ids = self._read(starts, length).reshape(len(starts), length)
        limit = self._tokenizer.vocab_size if self._tokenizer else 2**31
        if ids.size and not 0 <= ids.min() <= ids.max() < limit:
            row, column = np.argwhere((ids < 0) | (ids >= limit))[0]
            owner = f"the tokenizer {self._tokenizer.name}" if self._tokenizer else "any tokenizer"
            fix = f"It was read as {self.guessed}. Set token_dtype, or name" if self.guessed else "Name"
            problem = f"{self._place(int(starts[row] + column))}: {ids[row, column]} is not an id of {owner}."
            raise JComposerError(printable(f"{problem} {fix} the tokenizer that made it."))
        return ids.astype(np.int32, copy=False)

    @abc.abstractmethod
    def _read(self, starts: np.ndarray, length: int) -> np.ndarray:
        """The same, in one axis and in their own type."""

    @abc.abstractmethod
    def _place(self, token: int) -> str: ...


def guess_type(pieces: Sequence[bytes]) -> TokenType:
    """The widest that gives only likely ids. Read too wide, two ids make a huge one; too narrow would go unseen."""
    wide: tuple[TokenType, ...] = ("int64", "int32")
    for name in wide:
        size = np.dtype(name).itemsize
        ids = np.concatenate([np.frombuffer(piece, name, len(piece) // size) for piece in pieces])
        if len(ids) and -_MOST_IDS < ids.min() <= ids.max() < _MOST_IDS:
            return name
    return "uint16"
