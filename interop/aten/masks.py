"""What an attention's mask is made of, told from the graph, so that a fused kernel needs no mask of every pair."""

from typing import Any, NamedTuple

import torch

__all__ = ["Mask", "mask_of"]

_SAME_VALUES = ("expand", "alias", "clone")


class Mask(NamedTuple):
    """A band that depends on positions alone, and the nodes whose values say which keys of each row are present."""

    causal: bool
    window: int | None
    padding: tuple[Any, ...]


def mask_of(attention: Any) -> Mask | None:
    """Of a node of attention, if its mask is such a band and such padding, as transformers' are."""
    if "mask" not in attention.meta:
        mask = attention.args[3] if attention.args[3:] else None
        is_boolean = mask is not None and mask.meta["val"].dtype == torch.bool
        attention.meta["mask"] = _parsed(mask, attention.args[1].meta["val"].shape[-2]) if is_boolean else None
    return attention.meta["mask"]


def _parsed(mask: Any, keys: int) -> Mask | None:
    band, padding, known = torch.ones((), dtype=torch.bool), [], dict[Any, Any]()
    for factor in _factors(mask):
        shape = (1, 1, 1, *factor.meta["val"].shape)[-4:]
        if (value := _constant(factor, known)) is not None:
            band = band & value
        elif shape[1:] == (1, 1, keys):
            padding.append(factor)
        else:
            return None
    if band.all():
        return Mask(False, None, tuple(padding))
    if band.shape[-2:] != (keys, keys):
        return None
    window, distances = int(band.reshape(-1, keys)[-1].sum()), torch.arange(keys)[:, None] - torch.arange(keys)
    is_causal = (band == (distances >= 0) & (distances < window)).all()
    return Mask(True, window if window < keys else None, tuple(padding)) if is_causal else None


def _factors(node: Any) -> list[Any]:
    name, operands = getattr(node.target, "_opname", None), node.all_input_nodes
    keeps_the_type = all(x.meta["val"].dtype == torch.bool for x in operands[:2]) if name else False
    if keeps_the_type and (
        name in (*_SAME_VALUES, "_to_copy") or (name in ("bitwise_and", "logical_and") and operands[1:])
    ):
        return [factor for operand in operands for factor in _factors(operand)]
    return [node]


def _constant(node: Any, known: dict[Any, Any]) -> Any:
    """Its value, if no input, weight or random number goes into it."""
    if node not in known:
        is_fixed = node.op == "call_function" and torch.Tag.nondeterministic_seeded not in getattr(
            node.target, "tags", ()
        )
        is_fixed = is_fixed and all(_constant(x, known) is not None for x in node.all_input_nodes)
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.get)
        known[node] = node.target(*args, **kwargs) if is_fixed else None
    return known[node]
