"""A mixture of experts that drops no token, under transformers' names (Jiang et al. 2024, arXiv:2401.04088)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ..core.model.layout import Shape, Sharded
from ..core.model.variables import Penalty
from ..utils.errors import require
from .feed_forward import SwiGLU

__all__ = ["ExpertLinear", "Experts", "MixtureOfExperts", "holds_experts"]

_SLACK = 1.25  # an expert's seats in one round, over its even share of the tokens


def holds_experts(name: str, shape: Shape) -> bool:
    """Whether a variable is a stack of matrices, one an expert."""
    return len(shape) == 3 and "experts" in name.split(".")


class ExpertLinear(nnx.Module):
    """One matrix an expert, for inputs of shape (groups, experts, seats, features)."""

    def __init__(self, experts: int, inputs: int, outputs: int, std: float, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(std * jax.random.normal(rngs.params(), (experts, inputs, outputs)))
        self.dtype: Any = None

    def __call__(self, x: jax.Array) -> jax.Array:
        dtype = self.dtype or x.dtype
        return jnp.einsum("gesi,eio->geso", x.astype(dtype), self.kernel[...].astype(dtype))


class Experts(SwiGLU):
    def __init__(self, count: int, width: int, inner: int, std: float, rngs: nnx.Rngs) -> None:
        sizes = (width, inner), (width, inner), (inner, width)
        super().__init__(*(ExpertLinear(count, *size, std, rngs) for size in sizes))


class MixtureOfExperts(Sharded):
    """Sends each token to its `top_k` experts, and mixes their outputs by the router's probabilities.

    Experts take a fixed number of tokens a round, and rounds go on until all are served. So the result never
    depends on the rest of the batch, and only the time does.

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

        # Each device seats its own tokens, so that only the seats travel.
        groups = math.gcd(len(x), self.layout.batch_shards if self.layout else 1)
        tokens, chosen = x.reshape(groups, -1, x.shape[-1]), chosen.reshape(groups, -1, self.top_k)
        outputs = self._serve(tokens, chosen, probabilities.shape[-1]).reshape(*shares.shape, -1)
        return jnp.sum(outputs * (shares / shares.sum(-1, keepdims=True))[..., None], axis=-2)

    def _serve(self, tokens: jax.Array, chosen: jax.Array, count: int) -> jax.Array:
        """For each token and each of its choices, that expert's output: (groups, tokens * top_k, width)."""
        (groups, length, width), wishes = tokens.shape, chosen.reshape(len(chosen), -1)
        seats = min(length, math.ceil(_SLACK * length * self.top_k / count))
        queues = jnp.cumsum(jax.nn.one_hot(wishes, count, dtype=jnp.int32), axis=1)
        turn, seat = jnp.divmod(jnp.take_along_axis(queues, wishes[..., None], axis=2)[..., 0] - 1, seats)
        owners = jnp.arange(wishes.shape[1]) // self.top_k

        def rows_of(x: jax.Array, indices: jax.Array) -> jax.Array:
            return jax.vmap(lambda x, own: x.at[own].get(mode="fill", fill_value=0))(x, indices)

        def one_round(number: jax.Array | int) -> jax.Array:
            places = jnp.where(turn == number, wishes * seats + seat, count * seats)  # the rest sit nowhere
            sitters = jax.vmap(lambda own: jnp.full(count * seats, length).at[own].set(owners, mode="drop"))(places)
            seated = self.shard(rows_of(tokens, sitters).reshape(groups, count, seats, width), "batch")
            served = self.experts(self.shard(seated, "expert_copies", "experts"))
            served = self.shard(self.shard(served, "expert_copies", "experts"), "batch")
            return rows_of(served.reshape(groups, -1, width), places)

        @jax.checkpoint  # so that rounds that are not needed hold no memory either
        def further_round(outputs: jax.Array, number: jax.Array) -> tuple[jax.Array, None]:
            return jax.lax.cond(number <= turn.max(), lambda: outputs + one_round(number), lambda: outputs), None

        later = jnp.arange(1, math.ceil(length / seats))
        return jax.lax.scan(further_round, one_round(0), later)[0] if len(later) else one_round(0)


def _imbalance(probabilities: jax.Array, chosen: jax.Array, attention_mask: jax.Array | None) -> jax.Array:
    count = probabilities.shape[-1]
    counted = jnp.ones(chosen.shape[:-1]) if attention_mask is None else attention_mask != 0
    weights = (counted / jnp.maximum(counted.sum(), 1))[..., None]
    load, favour = (jnp.sum(x * weights, (0, 1)) for x in (jax.nn.one_hot(chosen, count).sum(-2), probabilities))
    return count * jnp.sum(load * favour)
