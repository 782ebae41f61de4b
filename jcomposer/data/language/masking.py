"""Hides tokens for a masked language model to fill in."""

from dataclasses import dataclass

import numpy as np

from ...core.task.losses import IGNORE_INDEX
from ...utils.errors import require
from .tokenizer import Tokenizer

__all__ = ["Masking"]


@dataclass(frozen=True, eq=False)
class Masking:
    """BERT's recipe: of the chosen tokens 80% become the mask, 10% a random token, and 10% stay."""

    probability: float
    mask_id: int
    is_ordinary: np.ndarray  # by id
    ordinary: np.ndarray

    @classmethod
    def of(cls, tokenizer: Tokenizer, probability: float) -> "Masking":
        problem = f"{tokenizer.name} has no mask token, which a masked language model needs. Use BERT's, or bytes."
        require(tokenizer.mask_id is not None, "tokenizer", problem)
        is_ordinary = ~np.isin(np.arange(tokenizer.vocab_size), list(tokenizer.special_ids))
        return cls(probability, tokenizer.mask_id or 0, is_ordinary, np.flatnonzero(is_ordinary))

    def __call__(self, ids: np.ndarray, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and the labels. Special tokens are neither chosen nor put in."""
        choice, fate, other = random.random_sample((3, len(ids)))
        chosen = (choice < self.probability) & self.is_ordinary[ids]
        replaced = np.where(fate < 0.8, self.mask_id, self.ordinary[(other * len(self.ordinary)).astype(int)])
        return np.where(chosen & (fate < 0.9), replaced, ids), np.where(chosen, ids, IGNORE_INDEX)
