"""A mixture of experts that drops no token, under transformers' names (Jiang et al. 2024, arXiv:2401.04088)."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from ..core.model.layout import Layout, Shape, Sharded
from ..core.model.variables import Penalty
from ..utils.errors import require
from .feed_forward import SwiGLU
from .grouped import Blocks, grouped_product, has_kernel

__all__ = ["ExpertLinear", "Experts", "MixtureOfExperts", "holds_experts"]

_TOKENS = ("expert_copies", "length")
_UNITS = dict.fromkeys(("gate_proj", "up_proj"), (None, None, "expert_units")) | {"down_proj": (None, "expert_units")}


def holds_experts(name: str, shape: Shape) -> bool:
    """Whether a variable is a stack of matrices, one an expert."""
    return len(shape) == 3 and "experts" in name.split(".")


class ExpertLinear(nnx.Module):
    """One matrix an expert."""

    def __init__(self, experts: int, inputs: int, outputs: int, std: float, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(std * jax.random.normal(rngs.params(), (experts, inputs, outputs)))
        self.dtype: Any = None


class Experts(nnx.Module):
    """The weights of a `SwiGLU` for each expert."""

    tensor_plan: ClassVar[dict[str, str]] = SwiGLU.tensor_plan

    def __init__(self, count: int, width: int, inner: int, std: float, rngs: nnx.Rngs) -> None:
        self.gate_proj, self.up_proj = (ExpertLinear(count, width, inner, std, rngs) for _ in range(2))
        self.down_proj = ExpertLinear(count, inner, width, std, rngs)


class MixtureOfExperts(Sharded):
    """Sends each token to its `top_k` experts, and mixes their outputs by the router's probabilities.

    No token is dropped, and the work is the same however the tokens choose.

    Attributes:
        balancing_loss: In training, `balance` times the Switch Transformer's loss, which is `top_k` at an even load.
    """

    def __init__(
        self, width: int, inner: int, count: int, top_k: int, *, balance: float, std: float = 0.02, rngs: nnx.Rngs
    ) -> None:
        require(1 <= top_k <= count, "num_experts_per_tok", f"must lie between 1 and the {count} experts.")
        self.top_k, self.balance, self.deterministic = top_k, balance, False
        # In 16 bits, close scores would tie.
        self.gate = nnx.Linear(
            width, count, use_bias=False, dtype=jnp.float32, kernel_init=nnx.initializers.normal(std), rngs=rngs
        )
        self.experts = Experts(count, width, inner, std, rngs)
        self.balancing_loss = Penalty(jnp.zeros((), jnp.float32))

    def __call__(self, x: jax.Array, attention_mask: jax.Array | None = None) -> jax.Array:
        probabilities = jax.nn.softmax(self.gate(x))
        shares, chosen = jax.lax.top_k(probabilities, self.top_k)
        if not self.deterministic:
            self.balancing_loss[...] = self.balance * _imbalance(probabilities, chosen, attention_mask)
        kernels = {name: getattr(self.experts, name) for name in _UNITS}
        kernels = {name: layer.kernel[...].astype(layer.dtype or x.dtype) for name, layer in kernels.items()}
        return self._mix(x.astype(kernels["up_proj"].dtype), chosen, shares / shares.sum(-1, keepdims=True), kernels)

    def _mix(self, x: jax.Array, chosen: jax.Array, shares: jax.Array, kernels: dict[str, jax.Array]) -> jax.Array:
        """Each device has a part of every expert's hidden units, so that none waits for a popular expert."""
        layout = self.layout or Layout.single()

        def partial_sum(x: jax.Array, chosen: jax.Array, shares: jax.Array, kernels: Any) -> jax.Array:
            count, width, inner = kernels["up_proj"].shape
            fused = self.gpu_kernels and has_kernel(width, inner, x.dtype, layout)
            blocks = Blocks.of(chosen.ravel(), count, fused=fused)
            linear = {name: functools.partial(grouped_product, blocks.owners, fused, w) for name, w in kernels.items()}
            rows = x.reshape(-1, width).at[blocks.rows // self.top_k].get(mode="fill", fill_value=0)
            outputs = SwiGLU(**linear)(rows).reshape(-1, width).at[blocks.places].get(unique_indices=True)
            return jnp.sum(outputs.reshape(*shares.shape, width) * shares[..., None], -2).astype(x.dtype)[None]

        tokens = _TOKENS[: x.ndim - 1]
        mix = layout.per_device(partial_sum, [tokens, tokens, tokens, _UNITS], ("expert_units", *tokens))
        mixed = jax.lax.reduce_sum(mix(x, chosen, shares, kernels), (0,))  # `jnp.sum` would widen what travels
        return self.shard(mixed[tuple(map(slice, x.shape))], *("batch", "length")[: x.ndim - 1])


def _imbalance(probabilities: jax.Array, chosen: jax.Array, attention_mask: jax.Array | None) -> jax.Array:
    count = probabilities.shape[-1]
    counted = jnp.ones(chosen.shape[:-1]) if attention_mask is None else attention_mask != 0
    weights = (counted / jnp.maximum(counted.sum(), 1))[..., None]
    load, favour = (jnp.sum(x * weights, (0, 1)) for x in (jax.nn.one_hot(chosen, count).sum(-2), probabilities))
    return count * jnp.sum(load * favour)
