"""Gated linear units in the feed-forward blocks (Shazeer 2020, arXiv:2002.05202)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from ..core.arguments import UpToOne, checked
from ..core.model.job import Job
from ..core.random import named_key
from ..core.step.method import Method, Stage
from ..layers.feed_forward import Activation, FeedForward, Intermediate, activation
from ..layers.surgery import replace_layers, returns_copy
from ..utils.errors import ConfigError

__all__ = ["GatedFeedForward", "GatedLinearUnits", "apply_gated_linear_units"]


class GatedFeedForward(nnx.Module):
    """`wo(dropout(act_fn(gated_layer(x)) * non_gated_layer(x)))`. The norm and the residual stay outside."""

    tensor_plan: ClassVar[dict[str, str]] = {"gated_layer": "colwise", "non_gated_layer": "colwise", "wo": "rowwise"}

    def __init__(
        self,
        gated_layer: nnx.Linear,
        non_gated_layer: nnx.Linear,
        wo: nnx.Linear,
        act_fn: Activation | str = "gelu",
        dropout: nnx.Module | None = None,
    ) -> None:
        self.gated_layer, self.non_gated_layer, self.wo = gated_layer, non_gated_layer, wo
        self.act_fn, self.dropout = activation(act_fn), dropout

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = self.act_fn(self.gated_layer(x)) * self.non_gated_layer(x)
        return self.wo(hidden if self.dropout is None else self.dropout(hidden))


@returns_copy
@checked
def apply_gated_linear_units(
    model: nnx.Module,
    act_fn: Activation | str | None = None,
    gated_layer_bias: bool = False,
    non_gated_layer_bias: bool = False,
    width_scale: UpToOne = 2 / 3,
    *,
    key: jax.Array | None = None,
) -> nnx.Module:
    """A copy of `model` with each `FeedForward` gated, at `width_scale` of its hidden width.

    The gate and `wo` keep the weights of the units that remain. `non_gated_layer` is drawn from `key`.
    """
    root = jax.random.key(0) if key is None else key

    def gated(path: str, block: Any) -> nnx.Module | None:
        if isinstance(half := getattr(block, "intermediate", None), Intermediate):
            block.intermediate = gated(path, FeedForward(half.dense, block.output.dense, half.act_fn))
            block.output.dense = None
            return block
        if not isinstance(block, FeedForward):
            return None
        up, down = block.c_fc, block.c_proj
        if not (isinstance(up, nnx.Linear) and isinstance(down, nnx.Linear)):
            held = f"a {type(up).__name__} and a {type(down).__name__}"
            raise ConfigError(f"needs two nnx.Linear layers in '{path or 'model'}', which holds {held}.")
        width = _scaled_width(up.out_features, width_scale)
        gate, zeros = up.kernel[:, :width], jnp.zeros(width, up.param_dtype)
        gate_bias = zeros if up.bias is None else up.bias[:width]
        # At the gate's scale, which carries over the model's own choice of initializer.
        fresh = gate.std() * jax.random.normal(named_key(root, path), gate.shape, gate.dtype)
        return GatedFeedForward(
            _linear(up, gate, gate_bias if gated_layer_bias else None),
            _linear(up, fresh, zeros if non_gated_layer_bias else None),
            _linear(down, down.kernel[:width], None if down.bias is None else down.bias[...]),
            block.act_fn if act_fn is None else act_fn,
            block.dropout,
        )

    return replace_layers(model, gated, looking_for="a jcomposer.layers.FeedForward. Llama's are gated already")


def _linear(like: nnx.Linear, kernel: jax.Array, bias: jax.Array | None) -> nnx.Linear:
    return nnx.Linear(
        *kernel.shape,
        use_bias=bias is not None,
        kernel_init=lambda *_: kernel,
        bias_init=lambda *_: bias,
        dtype=like.dtype,
        param_dtype=like.param_dtype,
        precision=like.precision,
        rngs=nnx.Rngs(0),
    )


def _scaled_width(width: int, scale: float) -> int:
    """In multiples of 8, which matrix units and shards divide."""
    return width if scale == 1 else min(width, 8 * max(1, round(width * scale / 8)))


@dataclass(frozen=True)
class GatedLinearUnits(Method):
    """Multiplies each feed-forward block's activations by a second projection of its input."""

    act_fn: Activation | str | None = None
    gated_layer_bias: bool = False
    non_gated_layer_bias: bool = False
    width_scale: UpToOne = 2 / 3  # three matrices then hold as many weights as the two did

    stage = Stage.REWRITE + 15
    by_hand = "a feed-forward block of the form wo(act(gate(x)) * up(x))"

    def __post_init__(self) -> None:
        if self.act_fn is not None:
            activation(self.act_fn)

    def rewrite(self, model: nnx.Module, key: jax.Array, job: Job) -> nnx.Module:
        biases = self.gated_layer_bias, self.non_gated_layer_bias
        return apply_gated_linear_units(model, self.act_fn, *biases, self.width_scale, key=key)
