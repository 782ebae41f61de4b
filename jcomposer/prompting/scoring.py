"""How likely a model finds given continuations of prompts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core.task.batch import Batch
from ..models.language import per_token
from .buckets import Buckets

__all__ = ["Scores", "Scoring"]


class Scores(NamedTuple):
    """One number a row, over the tokens of its continuation."""

    tokens: Any
    loss: Any  # their sum
    mean_probability: Any
    is_greedy: Any  # whether each is the likeliest token
    confidence: Any  # the least probability of a likeliest token


class Scoring:
    """Prompts and their continuations as `buckets`, and the function that scores a batch of them."""

    def __init__(self, prompts: Sequence[np.ndarray], continuations: Sequence[np.ndarray], limit: int | None) -> None:
        rows = [np.concatenate(pair) for pair in zip(prompts, continuations, strict=True)]
        sizes = np.array([len(continuation) for continuation in continuations])
        self.buckets = Buckets(rows, limit, left=False, start=[len(prompt) for prompt in prompts], size=sizes)
        self._widths = {length: sizes[members].max() for length, members in self.buckets.members.items()}

    def __call__(self, model: Any, batch: Batch, key: jax.Array) -> Scores:
        ids, sizes = batch["input_ids"], batch["size"][:, None]
        offsets = jnp.arange(self._widths[ids.shape[1]])
        counts, places = offsets < sizes, batch["start"][:, None] - 1 + jnp.minimum(offsets, sizes - 1)
        # A causal model never sees the padding on its right, and without a mask it may use faster kernels.
        own, best, is_best = per_token(model, ids, places, _of_tokens)
        return Scores(
            tokens=counts.sum(1),
            loss=-own.sum(1, where=counts),
            mean_probability=jnp.exp(own).mean(1, where=counts),
            is_greedy=is_best.all(1, where=counts),
            confidence=jnp.exp(best.min(1, where=counts, initial=0)),
        )


def _of_tokens(logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The log-probabilities of the target and of the likeliest token, and whether they are one."""
    logits = logits.astype(jnp.float32)
    total = jax.nn.logsumexp(logits, -1)
    own = jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
    return own - total, logits.max(-1) - total, logits.argmax(-1) == targets
