"""Leaves out the work on tokens that nothing reads.

A classifier takes one token of its last layer's output, so that layer's feed-forward part need run on no other.
"""

import operator
from typing import Any

import torch
from torch.utils import _pytree as pytree

__all__ = ["prune_tokens"]

aten = torch.ops.aten
_ON_EACH_TOKEN = (aten.linear.default, aten.native_layer_norm.default, aten.native_dropout.default, aten.clone.default)


def prune_tokens(graph: Any) -> None:
    """Moves each choice of one token from (rows, tokens, features) as far up as it can go, in place."""
    for choice in graph.find_nodes(op="call_function", target=aten.select.int):
        source, axis, index = choice.args
        if axis != 1 or len(shape := _shape(source)) != 3 or shape[1] == 1:
            continue
        narrowed = {choice}
        for node in reversed(graph.nodes):
            if _is_on_each_token(node) and _shape(node)[:-1] == shape[:-1] and node.users.keys() <= narrowed:
                narrowed.add(node)
        if source in narrowed:
            choice.update_arg(2, 0)
            for node in [node for node in graph.nodes if node in narrowed - {choice}]:
                _narrow(node, index % shape[1], narrowed)


def _is_on_each_token(node: Any) -> bool:
    if node.target is operator.getitem:
        return node.args[1] == 0 and _is_on_each_token(node.args[0]) and len(node.args[0].users) == 1
    if node.target is aten.native_layer_norm.default:
        return len(node.args[1]) == 1
    return node.target in _ON_EACH_TOKEN or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _narrow(node: Any, index: int, narrowed: set[Any]) -> None:
    has_weights = node.target in (aten.linear.default, aten.native_layer_norm.default)
    for operand in node.all_input_nodes[: 1 if has_weights else None]:
        if operand not in narrowed and _shape(operand)[-2:-1] not in ((), (1,)):
            with node.graph.inserting_before(node):
                token = node.graph.call_function(aten.slice.Tensor, (operand, -2, index, index + 1))
            token.meta = node.meta | {"val": operand.meta["val"].narrow(-2, index, 1)}
            node.replace_input_with(operand, token)
    node.meta["val"] = pytree.tree_map_only(torch.Tensor, lambda x: x.narrow(-2, index, 1), node.meta["val"])


def _shape(node: Any) -> tuple[int, ...]:
    """Of its first result."""
    return tuple(getattr(next(iter(pytree.tree_leaves(node.meta.get("val"))), None), "shape", ()))
