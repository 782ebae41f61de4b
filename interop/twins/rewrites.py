"""Gives a stock PyTorch module the rewrites that methods made in its Flax counterpart, place for place."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from flax import nnx
from torch import nn

from jcomposer.core.model.modules import layers_by_path
from jcomposer.layers import Attention
from jcomposer.methods import alibi, blurpool, factorize, gated_linear_units, squeeze_excite
from jcomposer.utils.errors import JComposerError, suggest

from . import layers
from .building import build_twin

__all__ = ["rewrite_in_place"]

_REPLACEMENTS = (
    alibi.NoPositions,
    blurpool.BlurConv,
    blurpool.BlurMaxPool,
    factorize.Factorized,
    gated_linear_units.GatedFeedForward,
    squeeze_excite.SqueezeExciteConv2d,
)


def rewrite_in_place(module: nn.Module, model: nnx.Module, name_of: Callable[[str], str]) -> None:
    """`name_of` gives the PyTorch name for a layer's path. New layers hold NaN until weights are loaded."""
    like, replaced = next(module.parameters()), list[str]()
    for path, layer in sorted(layers_by_path(model).items()):
        if isinstance(layer, _REPLACEMENTS) and not path.startswith(tuple(replaced)):
            _find(module, name_of(path), layer)
            new = build_twin(layer).to_empty(device=like.device).to(like.dtype).train(module.training)
            for tensor in new.state_dict().values():
                tensor.fill_(torch.nan)
            module.set_submodule(name_of(path), new)
            replaced.append(f"{path}.")
            if path.endswith(".intermediate"):  # BERT's gated block also does the work of this layer
                module.set_submodule(name_of(path.removesuffix("intermediate") + "output.dense"), nn.Identity())
        elif getattr(layer, "has_alibi", False):
            # Our `Attention` lies inside the module that holds the projections, which is what PyTorch calls.
            holder = path.rpartition(".")[0] if isinstance(layer, Attention) else path
            _add_alibi(_find(module, name_of(holder), layer), name_of(holder), getattr(layer, "causal", False))


def _find(module: nn.Module, name: str, layer: nnx.Module) -> nn.Module:
    if name not in (modules := dict(module.named_modules(remove_duplicate=False))):
        raise JComposerError(
            f"The PyTorch module has no '{name}', where the Flax model has a {type(layer).__name__}. "
            f"{suggest(name, list(modules)[:200])} Use rename= where their names differ."
        )
    return modules[name]


def _add_alibi(attention: Any, name: str, causal: bool) -> None:
    if isinstance(own := getattr(attention, "attention", None), layers.Attention):
        own.alibi = True
    elif not getattr(attention, "has_alibi", False):
        takes = inspect.signature(attention.forward).parameters
        if not isinstance(attention, nn.MultiheadAttention) and not {"attention_mask", "hidden_states"} <= set(takes):
            raise JComposerError(
                f"ALiBi cannot be added to '{name}', a {type(attention).__name__}. It can only be added to a "
                "torch.nn.MultiheadAttention, or to the attention of Hugging Face's GPT-2."
            )
        attention.register_forward_pre_hook(functools.partial(_with_penalty, causal=causal), with_kwargs=True)
        attention.has_alibi = True


def _with_penalty(attention: Any, args: Any, options: Any, *, causal: bool) -> tuple[Any, Any]:
    """Adds the penalty to the mask that the module is called with."""
    call = inspect.signature(attention.forward).bind(*args, **options)
    given, heads = call.arguments, attention.num_heads
    if isinstance(attention, nn.MultiheadAttention):
        query, mask = given["query"], given.get("attn_mask")
        rows, length = (query if attention.batch_first else query.transpose(0, 1)).shape[:2]
        bias = layers.distance_bias(heads, length, length, query).expand(rows, -1, -1, -1).flatten(0, 1)
        if mask is not None:
            bias = bias.masked_fill(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
        given |= {"attn_mask": bias, "is_causal": False}
    else:
        x, mask, cache = given["hidden_states"], given.get("attention_mask"), given.get("past_key_values")
        cache = given.get("cache", cache)
        queries, hidden = x.shape[1], torch.finfo(x.dtype).min
        keys = queries + (0 if cache is None else cache.get_seq_length(attention.layer_idx))
        bias = layers.distance_bias(heads, queries, keys, x)
        if causal:
            bias = bias.masked_fill(bias.new_ones(queries, keys).triu(1 + keys - queries).bool(), hidden)
        if mask is not None:
            bias = torch.where(mask if mask.dtype == torch.bool else mask == 0, bias, hidden)
        given["attention_mask"] = bias
    return call.args, call.kwargs
