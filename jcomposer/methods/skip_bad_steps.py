"""Skipping the few steps whose gradient is not finite, or spikes (as in Chowdhery et al. 2022, section 5.1)."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ..core.arguments import Range, Steps, checked
from ..core.model.variables import Arrays, Variables
from ..core.step.health import Verdict
from ..core.step.method import Context, Method

__all__ = ["NormHistory", "SkipBadSteps", "detect_gradient_spike"]

_MEMORY = 50  # steps


class NormHistory(NamedTuple):
    """The recent mean of the gradient norm's logarithm, and how many norms went into it."""

    mean: jax.typing.ArrayLike = 0.0
    seen: jax.typing.ArrayLike = 0


@checked
def detect_gradient_spike(
    grads: Any, history: NormHistory | None = None, spike_factor: float = 10.0, warmup_steps: int = 20
) -> tuple[jax.Array, NormHistory]:
    """Whether the norm is over `spike_factor` times its recent geometric mean; and the history, which spikes skip."""
    history = history or NormHistory()
    size = jnp.log(optax.tree.norm(optax.tree.cast(grads, jnp.float32)))
    is_spike = (jnp.asarray(history.seen) >= warmup_steps) & (size > history.mean + jnp.log(spike_factor))
    counts = jnp.isfinite(size) & ~is_spike  # a batch without labels has the norm 0
    seen = history.seen + counts.astype(jnp.int32)
    mean = history.mean + jnp.where(counts, (size - history.mean) / jnp.clip(seen, 1, _MEMORY), 0)
    return is_spike, NormHistory(mean, seen)


@dataclass(frozen=True)
class SkipBadSteps(Method):
    """Leaves out the update of a bad step, where the run would otherwise stop, up to `max_skips` times."""

    max_skips: Steps = 10
    spike_factor: Annotated[float, Range(1, ends="(]")] | None = None
    warmup_steps: Steps = 20

    def init(self, variables: Variables) -> tuple[jax.Array, NormHistory]:
        return jnp.int32(0), NormHistory(jnp.float32(0), jnp.int32(0))

    def judge(self, context: Context, verdict: Verdict, grads: Arrays) -> tuple[Verdict, Any]:
        (skipped, history), is_bad = context.state, verdict.is_bad
        if self.spike_factor:
            is_spike, history = detect_gradient_spike(grads, history, self.spike_factor, self.warmup_steps)
            is_bad |= is_spike & verdict.is_finite
        is_excused = is_bad & (skipped < self.max_skips)
        context.log("skip_bad_steps/skipped", skipped := skipped + is_excused)
        return verdict._replace(is_bad=is_bad, is_excused=is_excused), (skipped, history)
