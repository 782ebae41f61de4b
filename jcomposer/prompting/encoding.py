"""Texts as the ids that a given model can take."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..core.task.calling import call_model
from ..data.language.tokenizer import Tokenizer
from ..models.language import context_length
from ..utils.errors import JComposerError, printable, warn

__all__ = ["Encoder", "Limits"]

_TEXTS_AT_ONCE = 1024  # as lists, tokens take many times their size


@dataclass(frozen=True)
class Limits:
    """A model's vocabulary, and the most positions that it takes."""

    vocab_size: int
    length: int | None

    @classmethod
    def of(cls, model: Any) -> "Limits":
        """From shapes alone."""
        try:
            logits = jax.eval_shape(lambda model, ids: call_model(model, ids, {}), model, np.zeros((1, 2), np.int32))
        except (TypeError, ValueError, IndexError) as error:
            raise JComposerError(f"Prompts need a language model, but this one takes no token ids: {error}") from error
        if getattr(logits, "shape", ())[:-1] != (1, 2):
            raise JComposerError(
                "Prompts need a language model, which gives logits for every token. This one does not."
            )
        return cls(logits.shape[-1], context_length(model))


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    limits: Limits

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Without special tokens."""
        unique = list(dict.fromkeys(texts))
        found: dict[str, np.ndarray] = {}
        for start in range(0, len(unique), _TEXTS_AT_ONCE):
            some = unique[start : start + _TEXTS_AT_ONCE]
            found |= dict(zip(some, map(self._checked, self.tokenizer.encode(some, special=False)), strict=True))
        return [found[text] for text in texts]

    def continuations(self, texts: Sequence[str]) -> list[np.ndarray]:
        """As they follow another word. SentencePiece's tokenizers supply the space themselves."""
        return self.encode([text if self.tokenizer.adds_space else f" {text}" for text in texts])

    def after(self, prompts: Sequence[str], texts: Sequence[str]) -> list[np.ndarray]:
        """As they follow their prompts, with no space between."""
        return list(map(self._checked, self.tokenizer.encode_after(prompts, texts)))

    def prompts(self, texts: Sequence[str], reserved: Sequence[int], *, framed: bool = True) -> list[np.ndarray]:
        """Each cut from the left until `reserved` more tokens fit. If `framed`, after the tokenizer's opening ones."""
        opening = self._checked(self.tokenizer.frame[0] if framed else [])
        rows, cut = [], 0
        for ids, more in zip(self.encode(texts), reserved, strict=True):
            excess = max(0, len(opening) + len(ids) + more - self.limits.length) if self.limits.length else 0
            cut += excess > 0
            row = np.concatenate([opening, ids[excess:]])
            rows.append(row if len(row) else self._start)
        if cut:
            warn(f"{cut} of {len(rows)} prompts lose their beginning, so that they fit in {self.limits.length} tokens.")
        return rows

    def room(self) -> float:
        """The most tokens that can follow a prompt."""
        return self.limits.length - len(self.tokenizer.frame[0]) - 1 if self.limits.length else np.inf

    @functools.cached_property
    def _start(self) -> np.ndarray:
        """What the first token of a text is predicted from."""
        ids = [id for id in (self.tokenizer.bos_id, self.tokenizer.eos_id) if id is not None]
        if not ids:
            raise JComposerError(
                "A prompt is empty, and the tokenizer has no token to start a text. Put some text in the prompt."
            )
        return self._checked(ids[:1])

    def _checked(self, ids: Sequence[int]) -> np.ndarray:
        if (largest := max(ids, default=0)) >= self.limits.vocab_size:
            problem = f"The tokenizer {self.tokenizer.name} gave the id {largest}, but the model has"
            raise JComposerError(printable(f"{problem} {self.limits.vocab_size} tokens. Name the model's tokenizer."))
        return np.array(ids, np.int32)
