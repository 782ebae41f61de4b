"""Continuing prompts, a token at a time, in one compiled loop."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..core.model.modes import set_mode
from ..core.task.calling import call_model
from ..layers import Attention, Stack
from ..layers.attention import KeyValueCache
from ..layers.positions import holds_positions
from ..utils.errors import ConfigError, JComposerError, require
from .language import has_own_head

__all__ = ["check_decoding", "generate"]

# From a state, the newest tokens and how many came before them, to the next logits and state.
Advance = Callable[[Any, jax.Array, jax.Array], tuple[jax.Array, Any]]


def generate(
    model: nnx.Module,
    input_ids: Any,
    attention_mask: Any = None,
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    pad_token_id: int | None = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """The new tokens alone, of shape (rows, `max_new_tokens`). Prompts may be padded on either side.

    Args:
        temperature: At 0 the likeliest token is taken. Above, one is drawn with `key`.
        top_k: Draws only among so many of the likeliest tokens.
        top_p: And then only among the fewest whose probabilities add up to this.
        eos_token_id: After one of these, a row holds `pad_token_id`, which is by default the first of them.
    """
    check_decoding(max_new_tokens, temperature, top_k, top_p)
    require(temperature or (top_k is None and top_p is None), "temperature", "must be above 0 for top_k and top_p.")
    require(not temperature or key is not None, "key", "is needed to draw tokens. Pass jax.random.key(seed).")
    try:
        input_ids = jnp.asarray(input_ids, jnp.int32)
    except (ValueError, TypeError):
        problem = "must be rows of ids of one length, with an attention_mask for their padding."
        raise ConfigError(f"{problem} For text, use jcomposer.prompting.complete.", ("input_ids",)) from None
    require(input_ids.ndim == 2 and input_ids.size, "input_ids", f"must be (rows, length), not {input_ids.shape}.")
    _check(model, input_ids.shape[1] + max_new_tokens)

    ends = () if eos_token_id is None else tuple(np.ravel(eos_token_id).tolist())
    pad = next(iter(ends), 0) if pad_token_id is None else pad_token_id
    attended = jnp.ones(input_ids.shape, bool) if attention_mask is None else jnp.asarray(attention_mask) != 0
    sampler = _Sampler(max_new_tokens, temperature, top_k, top_p, ends, pad)
    return _generate(*nnx.split(model), input_ids, attended, key, sampler)


def check_decoding(max_new_tokens: int, temperature: float, top_k: int | None, top_p: float | None) -> None:
    require(max_new_tokens >= 1, "max_new_tokens", "must be 1 or more.")
    require(temperature >= 0, "temperature", "must be 0 or more.")
    require(top_k is None or top_k >= 1, "top_k", "must be 1 or more.")
    require(top_p is None or 0 < top_p <= 1, "top_p", "must be above 0 and at most 1.")


def _check(model: nnx.Module, length: int) -> None:
    if not getattr(model, "can_continue_text", True):
        raise JComposerError("This model does not predict the next token, so it cannot continue a text.")
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, Attention) and not layer.causal:
            raise JComposerError("This model attends in both directions, so it cannot generate.")
        if holds_positions(layer) and length - 1 > (positions := layer.num_embeddings):  # type: ignore[attr-defined]
            raise JComposerError(
                f"The prompt and max_new_tokens come to {length} tokens, but the model has {positions} positions. "
                "Shorten the prompt, or lower max_new_tokens."
            )


@dataclass(frozen=True)
class _Sampler:
    count: int
    temperature: float
    top_k: int | None
    top_p: float | None
    ends: tuple[int, ...]
    pad: int

    def choose(self, logits: jax.Array, key: Any, index: jax.Array | int) -> jax.Array:
        if not self.temperature:
            return logits.argmax(-1)
        logits = logits.astype(jnp.float32) / self.temperature
        if self.top_k or self.top_p:
            best = jax.lax.top_k(logits, min(self.top_k or logits.shape[-1], logits.shape[-1]))[0]
            shares = jax.nn.softmax(best)
            is_kept = jnp.cumsum(shares, -1) - shares < (self.top_p or jnp.inf)
            logits = jnp.where(logits >= best.min(-1, keepdims=True, initial=jnp.inf, where=is_kept), logits, -jnp.inf)
        return jax.random.categorical(jax.random.fold_in(key, index), logits)

    def has_ended(self, tokens: jax.Array) -> jax.Array:
        return jnp.isin(tokens, jnp.array(self.ends, jnp.int32))


@functools.partial(jax.jit, static_argnums=(0, 5))
def _generate(
    graphdef: Any, variables: Any, input_ids: jax.Array, attended: jax.Array, key: Any, sampler: _Sampler
) -> jax.Array:
    model = nnx.merge(graphdef, variables, copy=True)
    set_mode(model, train=False)
    logits, state, advance = (_cached if _can_cache(model) else _uncached)(model, input_ids, attended, sampler.count)

    def more(carry: Any) -> Any:
        done, tokens, ended, state = carry
        logits, state = advance(state, tokens[:, done - 1], done - 1)
        token = jnp.where(ended, sampler.pad, sampler.choose(logits, key, done))
        return done + 1, tokens.at[:, done].set(token), ended | sampler.has_ended(token), state

    first = sampler.choose(logits, key, 0)
    start = 1, jnp.full((len(first), sampler.count), sampler.pad).at[:, 0].set(first), sampler.has_ended(first), state
    return jax.lax.while_loop(lambda carry: (carry[0] < sampler.count) & ~carry[2].all(), more, start)[1]


def _can_cache(model: Any) -> bool:
    if not has_own_head(model) or not any(isinstance(layer, Attention) for _, layer in nnx.iter_modules(model)):
        return False
    takes = inspect.signature(model.hidden_states).parameters.values()
    return any(argument.name == "position_ids" or argument.kind == argument.VAR_KEYWORD for argument in takes)


def _cached(model: Any, input_ids: jax.Array, attended: jax.Array, count: int) -> tuple[jax.Array, Any, Advance]:
    """Prompts move to the right, so that all rows write their new keys to the same place."""
    input_ids, attended = _sorted_by(attended, input_ids, attended)
    for _, layer in list(nnx.iter_modules(model)):
        if isinstance(layer, Attention):
            layer.cache = KeyValueCache(input_ids.shape[1] + count)
        if isinstance(layer, Stack):
            layer.scanned = False  # a scan would stack all weights anew for each token
    hidden = model.hidden_states(input_ids, attended, position_ids=jnp.maximum(attended.cumsum(1) - 1, 0))
    graphdef, caches, rest = nnx.split(model, nnx.Cache, ...)  # type: ignore[misc]
    lengths, attended = attended.sum(1, keepdims=True), jnp.pad(attended, ((0, 0), (0, count)), constant_values=True)

    def advance(caches: Any, tokens: jax.Array, before: jax.Array) -> tuple[jax.Array, Any]:
        model = nnx.merge(graphdef, caches, rest, copy=True)
        hidden = model.hidden_states(tokens[:, None], attended, position_ids=lengths + before)
        return model.head(hidden[:, 0]), nnx.state(model, nnx.Cache)

    return model.head(hidden[:, -1]), caches, advance


def _uncached(model: Any, input_ids: jax.Array, attended: jax.Array, count: int) -> tuple[jax.Array, Any, Advance]:
    """For any causal `model(input_ids)`, which reads all again for each token. Prompts move to the left."""
    rows, lengths = jnp.arange(len(input_ids)), attended.sum(1)
    text = jnp.pad(_sorted_by(~attended, input_ids)[0], ((0, 0), (0, count - 1)))

    def advance(text: jax.Array, tokens: jax.Array, before: jax.Array) -> tuple[jax.Array, Any]:
        text = text.at[rows, lengths + before].set(tokens)
        return call_model(nnx.clone(model), text, {})[rows, lengths + before], text

    return call_model(model, text, {})[rows, lengths - 1], text, advance


def _sorted_by(is_late: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
    return [jnp.take_along_axis(x, jnp.argsort(is_late, axis=1, stable=True), axis=1) for x in arrays]
