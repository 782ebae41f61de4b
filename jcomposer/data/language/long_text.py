"""Tokenises a text of any length in pieces, to the ids that it would have if tokenised at once."""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..io.limits import check_length
from .tokenizer import Tokenizer

__all__ = ["encode_all", "encode_long"]

Cut = tuple[int, int, int]  # where a context starts, where it stops, and its number of tokens

_PIECE = 1 << 15  # characters
_PIECES_AT_ONCE = 32  # which the library spreads over the cores
_CONTEXT = 256
_LONGEST_WORD = 1 << 12  # past this, a cut is looked for inside it
_TRIES = 16
_WORD_EDGE = re.compile(r"(?<=\S)\s|(?<=\n)\S")


def encode_all(tokenizer: Tokenizer, texts: Sequence[str]) -> Sequence[Sequence[int] | np.ndarray]:
    """Without the frame."""
    if tokenizer.name == "bytes":
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]
    longest = _PIECE * _PIECES_AT_ONCE
    short = iter(tokenizer.encode([text for text in texts if len(text) <= longest], special=False))
    return [next(short) if len(text) <= longest else _joined(tokenizer, text) for text in texts]


def encode_long(tokenizer: Tokenizer, text: Iterable[str]) -> Iterator[Sequence[int] | np.ndarray]:
    """Each piece is tokenised behind the end of the last, since some tokenizers treat a text's start apart."""
    if tokenizer.name == "bytes":
        yield from (encode_all(tokenizer, [piece])[0] for piece in text)
        return
    pieces = _cut(tokenizer, text)
    while batch := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
        for (_, known), ids in zip(batch, tokenizer.encode([x for x, _ in batch], special=False), strict=True):
            yield ids[known:]


def _joined(tokenizer: Tokenizer, text: str) -> np.ndarray:
    pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
    return np.concatenate([np.asarray(ids, np.int32) for ids in encode_long(tokenizer, pieces)])


def _cut(tokenizer: Tokenizer, text: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Pieces that begin with their context, each with the number of tokens in that.

    A cut is made between words if it can be, and only where the tokens before it do not depend on what follows.
    """
    rest, known, reach = "", 0, _PIECE
    for more in text:
        rest += more
        while len(rest) >= reach + _LONGEST_WORD + _CONTEXT:
            if found := _between_words(tokenizer, rest, reach) or _within_a_word(tokenizer, rest[: reach + _CONTEXT]):
                start, cut, count = found
                yield rest[:cut], known
                rest, known, reach = rest[start:], count, _PIECE
            else:
                check_length(reach := 2 * reach, f"The word that begins {rest[_PIECE:][:20]!r}")
    yield rest, known


def _between_words(tokenizer: Tokenizer, text: str, position: int) -> Cut | None:
    for edge in itertools.islice(_WORD_EDGE.finditer(text, position, position + _LONGEST_WORD), _TRIES):
        cut, start = edge.start(), edge.start() - _CONTEXT
        before, across = tokenizer.encode([text[start:cut], text[start : cut + _CONTEXT]], special=False)
        if across[: len(before)] == before:
            return start, cut, len(before)
    return None


def _within_a_word(tokenizer: Tokenizer, text: str) -> Cut | None:
    """Near the end of `text`. The context must start where a token does, or a run such as 0000 would pair up anew."""
    ids, ends = tokenizer.offsets(text)
    last = bisect.bisect_right(ends, len(text) - _CONTEXT)
    for count in range(last, max(last - _TRIES, 0), -1):
        if not (first := bisect.bisect_right(ends, (cut := ends[count - 1]) - _CONTEXT)):
            break
        for start in ends[first - 1], ends[first - 1] + 1:  # a tokenizer's own space may take a character's place
            head, across = tokenizer.encode([text[:cut], text[start:]], special=False)
            known = len(across) - len(ids) + count
            if head == ids[:count] and known > 0 and across[known:] == ids[count:]:
                return start, cut, known
    return None
