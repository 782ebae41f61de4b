"""Stochastic depth: residual branches skipped at random (Huang et al. 2016, arXiv:1603.09382)."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from ..core.arguments import Share, checked, countable
from ..core.model.job import Job
from ..core.model.modules import extend, layers_by_path
from ..core.model.variables import StepCounter
from ..core.random import named_key
from ..core.step.method import Context, Method, Stage
from ..core.step.state import TrainState
from ..layers.residual import Residual
from ..layers.rewriting import in_call_order, trace_order
from ..layers.surgery import returns_copy
from ..utils.errors import ConfigError, at, require, warn
from ..utils.time import Time

__all__ = ["BranchDrop", "StochasticDepth", "StochasticResidual", "apply_stochastic_depth"]

DropMethod = Literal["block", "sample"]
Distribution = Literal["linear", "uniform"]

_COMPOSERS_BLOCK = "ResNetBottleneck"  # the only name that Composer takes
_MUTABLE = nnx.Not(nnx.Param)  # statistics and generators, which a forward pass may change


class BranchDrop(nnx.Module):
    """Draws whether one block's branch is kept."""

    def __init__(self, rate: float, per_sample: bool, warmup_steps: int = 0, *, rngs: nnx.RngStream) -> None:
        self.rate, self.per_sample, self.warmup_steps = rate, per_sample, warmup_steps
        self.deterministic = False
        self.step = StepCounter(jnp.int32(0))
        self.rngs = rngs
        self.branch_scale = 1 - rate  # in evaluation

    def current_rate(self) -> jax.Array:
        return _warmed_up(self.rate, self.step[...], self.warmup_steps)

    def kept(self, shape: tuple[int, ...] = ()) -> jax.Array:
        return jax.random.bernoulli(self.rngs(), 1 - self.current_rate(), shape)

    def set_view(self, deterministic: bool | None = None) -> None:
        if deterministic is not None:
            self.deterministic = deterministic


def _warmed_up(rate: float, step: jax.Array, warmup_steps: int) -> jax.Array:
    return rate * jnp.minimum(step / warmup_steps if warmup_steps else 1.0, 1.0)


class StochasticResidual(Residual):
    """Drops the branch of the block that it extends. Evaluation scales the branch by its chance to be kept."""

    stochastic_depth: BranchDrop

    def branch(self, x: jax.Array, *args: Any, **options: Any) -> jax.Array:
        def run(block: StochasticResidual) -> jax.Array:
            return block._undropped(x, *args, **options)

        drop = self.stochastic_depth
        if drop.deterministic or not drop.rate:
            return drop.branch_scale * run(self)
        if drop.per_sample:
            y = run(self)
            return jnp.where(drop.kept((len(y),) + (1,) * (y.ndim - 1)), y, 0)
        y = _run_if(drop.kept(), run, self)
        if not drop.warmup_steps:
            return y
        # Its mean stays what evaluation assumes, so a run may be scored or stopped within the warm-up.
        return y * (drop.branch_scale / jnp.maximum(1 - drop.current_rate(), 1e-6)).astype(y.dtype)

    def _undropped(self, *args: Any, **options: Any) -> jax.Array:
        return super().branch(*args, **options)


def _run_if(condition: jax.Array, run: Callable[[Any], jax.Array], block: nnx.Module) -> jax.Array:
    """`run(block)`, or else zeros, with nothing computed and the block's statistics as they were."""
    graphdef, params, state = nnx.graphdef(block), nnx.state(block, nnx.Param), nnx.state(block, _MUTABLE)

    @jax.jit  # so that one trace serves for the shapes and for the conditional
    def compute(state: Any) -> tuple[jax.Array, Any]:
        copy = nnx.merge(graphdef, params, state, copy=True)
        return run(copy), nnx.state(copy, _MUTABLE)

    like = compute.eval_shape(state)[0]
    y, state = jax.lax.cond(condition, compute, lambda state: (jnp.zeros(like.shape, like.dtype), state), state)
    nnx.update(block, state)
    return y


@returns_copy
@checked
def apply_stochastic_depth(
    model: nnx.Module,
    target_layer_name: str | None = None,
    stochastic_method: DropMethod = "block",
    drop_rate: float = 0.2,
    drop_distribution: Distribution = "linear",
    *,
    sample: Any = None,
    key: jax.Array | None = None,
) -> nnx.Module:
    """A copy of `model` whose `Residual` blocks drop their branches in training.

    Args:
        sample: The model's input, or a tuple of them, from which linear rates learn the blocks' order.
        key: Starts the blocks' generators.
    """
    method = StochasticDepth(target_layer_name, stochastic_method, drop_rate, drop_distribution)
    return method._applied(model, jax.random.key(0) if key is None else key, lambda: trace_order(model, sample))


def _targets(model: nnx.Module, name: str | None) -> tuple[nnx.Module, dict[str, Residual]]:
    """A copy of `model`, and its marked blocks that are of the class `name` or lie inside one."""
    model = nnx.clone(model)
    layers = layers_by_path(model)
    named = [layer for layer in layers.values() if any(cls.__name__ == name for cls in type(layer).__mro__)]
    if name is None or (name == _COMPOSERS_BLOCK and not named):
        named, name = [model], None
    inside = {id(layer) for outer in named for _, layer in nnx.iter_modules(outer)}
    blocks = {
        path: layer
        for path, layer in layers.items()
        if id(layer) in inside and isinstance(layer, Residual) and not isinstance(layer, StochasticResidual)
    }
    if not blocks:
        where = f" that is a {name} (target_layer_name) or lies inside one" if name else ""
        raise ConfigError(f"found nothing to change. The method looks for a jcomposer.layers.Residual{where}.")
    return model, blocks


@dataclass(frozen=True)
class StochasticDepth(Method):
    """Drops residual branches, for the whole batch or for single examples."""

    target_layer_name: str | None = None
    stochastic_method: DropMethod = "block"
    drop_rate: Share = 0.2
    drop_distribution: Distribution = "linear"
    drop_warmup: float | Time | str = 0.0
    use_same_gpu_seed: bool = True

    stage = Stage.REWRITE + 50
    by_hand = "flax.linen.cond around each residual branch"

    def __post_init__(self) -> None:
        with at("drop_warmup"):
            warmup = self._warmup
        require(warmup.unit != "dur" or warmup.value <= 1, "drop_warmup", "must not be longer than the run.")
        can_warm_up = self.stochastic_method == "block"
        require(can_warm_up or not warmup.value, "drop_warmup", "must be 0 when stochastic_method is sample.")

    @property
    def _warmup(self) -> Time:
        return Time(self.drop_warmup, "dur") if isinstance(self.drop_warmup, float) else Time.parse(self.drop_warmup)

    def _warmup_steps(self, job: Job) -> int:
        with at("drop_warmup"):
            return countable(job.timeline.steps_to_reach(self._warmup))

    def _applied(
        self, model: nnx.Module, key: jax.Array, order: Callable[[], Iterable[str]], warmup_steps: int = 0
    ) -> nnx.Module:
        model, blocks = _targets(model, self.target_layer_name)
        rises = self.drop_distribution == "linear" and len(blocks) > 1
        for depth, path in enumerate(in_call_order(blocks, order()) if rises else blocks, 1):
            rate = self.drop_rate * (depth / len(blocks) if rises else 1)
            rngs = nnx.Rngs(dropout=named_key(key, path)).dropout
            drop = BranchDrop(rate, self.stochastic_method == "sample", warmup_steps, rngs=rngs)
            extend(blocks[path], StochasticResidual).stochastic_depth = drop
        return model

    def rewrite(self, model: nnx.Module, key: jax.Array, job: Job) -> nnx.Module:
        return self._applied(model, key, lambda: job.layers, self._warmup_steps(job))

    def check(self, job: Job) -> None:
        if not self.drop_rate:
            warn("stochastic_depth drops nothing at drop_rate: 0. Try 0.2.")
        if self._warmup_steps(job) > (job.timeline.planned_steps or math.inf):
            warn(f"The run ends before stochastic_depth's drop_warmup of {self._warmup} does. Try 0.1dur.")
        if not self.use_same_gpu_seed and self.stochastic_method == "block":
            warn("use_same_gpu_seed: false is ignored. All devices must drop the same blocks to save time.")

    def update(self, context: Context, state: TrainState) -> TrainState:
        rate = _warmed_up(self.drop_rate, context.step, self._warmup_steps(context.job))
        context.log("stochastic_depth/drop_rate", rate)
        return state
