"""ATen's attention and recurrent layers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jcomposer.layers import Attention

from .masks import Mask, mask_of
from .operators import Call, Rule, dropout

__all__ = ["RULES"]

State = tuple[jax.Array, ...]
Cell = Callable[[jax.Array, jax.Array, State], State]  # the input's part of the gates, the state's, and the state


def _attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    attn_mask: jax.Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    call: Call,
) -> jax.Array:
    size, model, form = query.shape[-1], call.model, mask_of(call.node) or Mask(is_causal, None, ())
    is_regular = (
        query.ndim == 4 and len(query) == len(key) and key.shape[2:] == value.shape[2:] and size == key.shape[3]
    )
    is_regular = is_regular and query.shape[1] >= key.shape[1] and (query.shape[2] == key.shape[2] or not form.causal)
    if is_regular and (attn_mask is None or mask_of(call.node)):
        rate = 0.0 if call.key is None else dropout_p
        layer = Attention(causal=form.causal, dropout=rate, window=form.window, rngs=nnx.Rngs(call.key if rate else 0))
        layer.layout, layer.gpu_kernels = model.layout, model.gpu_kernels
        query = query if scale is None else query * (scale * size**0.5)
        present = [jnp.broadcast_to(x, (len(key), 1, 1, key.shape[2]))[:, 0, 0] for x in call.padding]
        query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
        out = layer(query, key, value, functools.reduce(jnp.logical_and, present) if present else None).swapaxes(1, 2)
        if present and attn_mask is not None:  # a query that sees no key gives zeros
            out = jnp.where(attn_mask.any(-1, keepdims=True), out, 0)
        return out if rate else dropout(out, dropout_p, None)

    if enable_gqa:
        key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    with jax.named_scope("plain_attention"):
        scores = (query @ key.mT).astype(jnp.float32) * (size**-0.5 if scale is None else scale)
        mask = jnp.tri(scores.shape[-2], scores.shape[-1], dtype=bool) if is_causal else attn_mask
        if mask is not None:
            scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
        sees_a_key = scores.max(-1, keepdims=True) > -jnp.inf  # or else its output is zero
        weights = jax.nn.softmax(jnp.where(sees_a_key, scores, 0)) * sees_a_key
        return dropout(weights.astype(value.dtype), dropout_p, call.key) @ value


def _lstm(given: jax.Array, own: jax.Array, state: State) -> State:
    enter, forget, new, out = jnp.split(given + own, 4, -1)
    cell = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
    return jax.nn.sigmoid(out) * jnp.tanh(cell), cell


def _gru(given: jax.Array, own: jax.Array, state: State) -> State:
    size = state[0].shape[-1]
    reset, update = jnp.split(jax.nn.sigmoid(given[..., : 2 * size] + own[..., : 2 * size]), 2, -1)
    return ((1 - update) * jnp.tanh(given[..., 2 * size :] + reset * own[..., 2 * size :]) + update * state[0],)


def _direction(cell: Cell, x: jax.Array, state: State, weights: list[Any], has_biases: bool, reverse: bool) -> Any:
    """`weights` end in a projection of the output, if the layer has one."""
    of_input, of_state, input_bias, state_bias, *projection = (
        weights if has_biases else [*weights[:2], 0, 0, *weights[2:]]
    )

    def advance(state: State, given: jax.Array) -> tuple[State, jax.Array]:
        out, *rest = cell(given, jnp.inner(state[0], of_state) + state_bias, state)
        out = jnp.inner(out, *projection) if projection else out
        return (out, *rest), out

    return jax.lax.scan(advance, state, jnp.inner(x, of_input) + input_bias, reverse=reverse)


def _recurrent(cell: Cell, x: jax.Array, first: Any, weights: list[jax.Array], *settings: Any, call: Call) -> Any:
    has_biases, layers, rate, train, bidirectional, batch_first = settings
    first, directions = first if isinstance(first, list) else [first], 1 + bidirectional
    x, last, each = x.swapaxes(0, 1) if batch_first else x, [], len(weights) // layers // directions
    for layer in range(layers):
        if layer and train:
            x = dropout(x, rate, None if call.key is None else jax.random.fold_in(call.key, layer))
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            state, own = tuple(part[index].astype(jnp.float32) for part in first), weights[index * each :][:each]
            state, out = _direction(cell, x, state, own, has_biases, reverse=index % directions == 1)
            last.append(state)
            outputs.append(out)
        x = jnp.concatenate(outputs, -1)
    return x.swapaxes(0, 1) if batch_first else x, *map(jnp.stack, zip(*last, strict=True))


RULES: dict[str, Rule] = {
    "gru": functools.partial(_recurrent, _gru),
    "lstm": functools.partial(_recurrent, _lstm),
    "rnn_relu": functools.partial(_recurrent, lambda given, own, _: (jax.nn.relu(given + own),)),
    "rnn_tanh": functools.partial(_recurrent, lambda given, own, _: (jnp.tanh(given + own),)),
    "scaled_dot_product_attention": _attention,
}
