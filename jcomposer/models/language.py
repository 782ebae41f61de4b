"""Calling a model on a batch of tokens, and going through its logits a chunk at a time."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ..core.task.calling import arguments_by_name, call_model
from ..core.task.chunks import cut, map_chunks
from ..core.task.losses import IGNORE_INDEX
from ..core.task.task import widened
from ..layers import LanguageModel, Sharded
from ..layers.positions import Rotary, holds_positions

__all__ = [
    "context_length",
    "count_chunks",
    "cut_hidden",
    "details_for",
    "has_own_head",
    "hidden_states_at",
    "per_token",
    "platform_of",
]

_DETAILS = ("attention_mask", "segment_ids", "position_ids")
# Logits on a device at once. A GPU needs larger products to stay busy.
_LOGITS_ON_A_CPU, _LOGITS_ELSEWHERE = 2**24, 2**28


def details_for(model: Any, columns: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """What a model gets beside the tokens: the columns that it names, and those that it would be wrong without."""
    taken = inspect.signature(model.hidden_states if has_own_head(model) else type(model).__call__).parameters
    is_open = any(each.kind == each.VAR_KEYWORD for each in taken.values())
    named = {*(list(taken)[1:] if has_own_head(model) else arguments_by_name(model)), *_DETAILS}
    return {name: x for name, x in columns.items() if name in named or (is_open and name == "token_type_ids")}


def has_own_head(model: Any) -> bool:
    """Whether `model(...)` is surely `model.head(model.hidden_states(...))`."""
    return type(model).__call__ is LanguageModel.__call__


def hidden_states_at(model: Any, ids: jax.Array, columns: Mapping[str, jax.Array], needed: jax.Array) -> jax.Array:
    """Right where they are `needed`. The rest are made alike, so a CPU computes them once."""
    details = details_for(model, columns)
    if platform_of(model) != "cpu":
        return model.hidden_states(ids, **details)
    if "attention_mask" in details and type(model).hidden_states.__module__.startswith("jcomposer."):
        details["is_read"] = needed | (details["attention_mask"] != 0)
    return jnp.where(needed[..., None], model.hidden_states(ids, **details), 0)


def context_length(model: nnx.Module) -> int | None:
    """The most positions that a model takes or was trained for, if it says."""
    layers: list[Any] = [layer for _, layer in nnx.iter_modules(model)]
    limits = [x.num_embeddings for x in layers if holds_positions(x)]
    limits += [x.most_positions for x in layers if isinstance(x, Rotary)]
    limits += map(getattr(model, "settings", {}).get, ("max_position_embeddings", "n_positions"))
    return next(filter(None, limits), None)


def platform_of(model: Sharded) -> str:
    return model.layout.device.platform if model.layout else jax.default_backend()


def count_chunks(model: LanguageModel, hidden: jax.Array) -> int:
    layout, logits = model.layout, jax.eval_shape(model.head, hidden)
    shards = math.prod(map(layout.shards, ("batch", "length", "features"))) if layout else 1
    budget = _LOGITS_ON_A_CPU if platform_of(model) == "cpu" else _LOGITS_ELSEWHERE
    count, length = math.ceil(logits.size / shards / budget), hidden.shape[1]
    return next((even for even in range(count, 2 * count) if length % even == 0), min(count, length))


def cut_hidden(model: LanguageModel, hidden: jax.Array, count: int) -> jax.Array:
    return model.shard(cut(hidden, count), None, "batch", "length")


def per_token(model: Any, ids: jax.Array, places: jax.Array, function: Callable[[jax.Array, jax.Array], Any]) -> Any:
    """`function(logits, next ids)` at each row's `places`. A `LanguageModel` makes only those logits, in chunks."""
    picked = jax.vmap(lambda row, own: row[own])
    targets = picked(ids, places + 1)
    if not has_own_head(model):
        return function(widened(picked(call_model(model, ids, {}), places)), targets)
    hidden = picked(model.hidden_states(ids), places)
    count = count_chunks(model, hidden)
    chunks = cut_hidden(model, hidden, count), cut(targets, count, IGNORE_INDEX)
    return map_chunks(lambda x, own: function(widened(model.head(x)), own), *chunks, length=targets.shape[1])
