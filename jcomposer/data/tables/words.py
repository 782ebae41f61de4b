"""Aligns words with their sub-words."""

import bisect
import itertools
from collections.abc import Sequence

from ..language.tokenizer import Tokenizer

__all__ = ["encode_words"]


def encode_words(tokenizer: Tokenizer, words: Sequence[str], max_length: int) -> tuple[list[int], dict[int, int]]:
    """The ids, and by each word's index the place of its first sub-word, unless it is cut off or has none.

    Words are tokenised as one text with spaces between them, as they are when the model is in use.
    """
    before, after = tokenizer.frame
    ids, ends = tokenizer.offsets(" ".join(words))
    ids = ids[: max(max_length - len(before) - len(after), 1)]
    starts = itertools.accumulate((len(word) + 1 for word in words[:-1]), initial=0)
    owners = {bisect.bisect_right(ends, start): word for word, start in enumerate(starts)}
    return [*before, *ids, *after], {word: len(before) + token for token, word in owners.items() if token < len(ids)}
