"""MixUp: training on blends of two examples (Zhang et al. 2018, arXiv:1710.09412)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ..core.arguments import NonNegative, TracedShare, checked
from ..core.model.job import Job
from ..core.random import needs_key
from ..core.step.method import Context, Method, SearchSpace, Stage
from ..core.task.batch import Batch, Key, with_entry
from ..utils.errors import ConfigError
from .keys import input_key_of, target_key_of
from .mixing import check_mixable_targets, mix_targets, partners, with_weights

__all__ = ["MixUp", "mixup_batch"]


@checked
def mixup_batch(
    input: Any,
    target: Any,
    mixing: TracedShare | None = None,
    alpha: NonNegative = 0.2,
    indices: jax.Array | None = None,
    *,
    key: jax.Array | None = None,
) -> tuple[Any, Any, jax.Array]:
    """The mixed input, the partners' targets, and `mixing`: the partners' share, at most a half.

    Train on `(1 - mixing) * loss(target) + mixing * loss(partners' targets)`.
    """
    mixing_key, partner_key = (None, None) if key is None else jax.random.split(key)
    if mixing is None:
        drawn = jax.random.beta(needs_key(mixing_key), alpha, alpha) if alpha else 0.0
        mixing = jnp.minimum(drawn, 1 - drawn)
    share = jnp.asarray(mixing, jnp.float32)
    other_input, other_target = partners((input, target), partner_key, indices)

    def blend(own: jax.Array, other: jax.Array) -> jax.Array:
        return ((1 - share) * own + share * other).astype(jnp.result_type(own, float))

    return jax.tree.map(blend, input, other_input), other_target, share


@dataclass(frozen=True)
class MixUp(Method):
    """Blends each example, and its target, with another."""

    alpha: NonNegative = 0.2
    interpolate_loss: bool = False
    input_key: Key | None = None
    target_key: Key | None = None
    num_classes: int | None = None  # old configs give it; the logits tell

    name = "mixup"
    stage = Stage.MIX

    @classmethod
    def search_space(cls, job: Job) -> SearchSpace | None:
        return {"alpha": (0.2, 0.5)} if job.timeline.planned_epochs >= 20 else None

    def check(self, job: Job) -> None:
        input_key, target_key = input_key_of(job, self.input_key), target_key_of(job, self.target_key)
        if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(job.batch[input_key])):
            raise ConfigError(f"blends inputs, so {input_key!r} must hold floats, not integers such as token ids.")
        check_mixable_targets(job, target_key, self.interpolate_loss)

    def batch(self, context: Context, batch: Batch) -> Batch:
        input_key, target_key = input_key_of(context.job, self.input_key), target_key_of(context.job, self.target_key)
        targets = with_weights(context.job, batch, target_key)
        mixed, partner, share = mixup_batch(batch[input_key], targets, alpha=self.alpha, key=context.key)
        targets = mix_targets(context.job, targets, partner, share, self.interpolate_loss)
        return with_entry(with_entry(batch, input_key, mixed), target_key, targets)
